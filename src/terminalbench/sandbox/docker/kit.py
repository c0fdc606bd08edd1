"""Our programs in a volume of the daemon's, since it may not see this machine's files.

Labels cannot be changed, and a volume cannot be renamed. So a kit is filled under a name of its
own, and then published by an empty volume whose label points to it. Making that is atomic, and the
first to do so wins: no run can mount a kit that is half filled.
"""

import asyncio
import hashlib
import os
import platform
import re
import sys
import tarfile
import tempfile
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from pathlib import Path
from typing import IO

from terminalbench import programs
from terminalbench.aio import locked, uninterrupted
from terminalbench.errors import UsageError
from terminalbench.paths import cache_dir
from terminalbench.programs import Program
from terminalbench.sandbox import toolkit
from terminalbench.sandbox.docker.engine import Engine
from terminalbench.sandbox.docker.owner import LABEL, Owner, remove_container

_POINTER = "terminalbench.kit"
_COREUTILS = ("cat", "chmod", "chown", "env", "head", "mkdir", "rm")
PROGRAMS = (
    programs.TMUX,
    Program("bash", programs.BASH.packages, (5, 0)),
    programs.TAR,
    Program("find", ("findutils==4.10.0",), (4, 6)),
    *(Program(name, ("coreutils==9.11",), (8, 30)) for name in _COREUTILS),
    *(Program(name, ("util-linux==2.42.2",), (2, 33)) for name in ("mount", "nsenter", "unshare")),
    Program("capsh", ("libcap==2.78",), (), "--license"),
)
_SUBDIRS = {"x86_64": "linux-64", "aarch64": "linux-aarch64"}


async def kit_volume(engine: Engine, owner: Owner, image: str) -> str:
    """The name of a volume with the kit. Filling one needs some `image`, but does not run it."""
    identity = hashlib.sha256(repr((PROGRAMS, engine.machine)).encode())
    for script in sorted(toolkit.SCRIPTS.iterdir()):
        identity.update(script.read_bytes())
    marker = f"terminalbench-kit-{identity.hexdigest()[:16]}"
    if published := await engine.find(f"volumes/{marker}"):
        name = str(published["Labels"][_POINTER])
        if (found := await engine.find(f"volumes/{name}")) and found["Labels"]:
            return name
        await engine.remove(f"volumes/{marker}")  # Its kit was pruned.

    if sys.platform == "linux" and platform.machine() == engine.machine:
        folder = await toolkit.local_toolkit(PROGRAMS)
    else:
        folder = await fetched_kit(engine.machine, identity.hexdigest()[:16])
    name = f"{marker}-{os.urandom(4).hex()}"
    await engine.call("POST", "volumes/create", {"Name": name, "Labels": owner.labels("kit")})
    with tempfile.TemporaryFile() as archive:
        await asyncio.to_thread(_pack, folder, archive)
        async with mounted(engine, owner, image, {name: toolkit.MOUNT}) as container:
            await engine.call("PUT", f"containers/{container}/archive", archive, path=toolkit.MOUNT)
    labels = {LABEL: "kit-marker", _POINTER: name}
    published = await engine.call("POST", "volumes/create", {"Name": marker, "Labels": labels})
    return str(published["Labels"][_POINTER])


@asynccontextmanager
async def mounted(
    engine: Engine, owner: Owner, image: str, volumes: Mapping[str, str]
) -> AsyncIterator[str]:
    """A container that never runs, through which the archive API can write to `volumes`."""
    mounts = [
        {"Type": "volume", "Source": name, "Target": path, "VolumeOptions": {"NoCopy": True}}
        for name, path in volumes.items()
    ]
    config = {
        "Image": image,
        "Entrypoint": ["/never-run"],
        "Labels": owner.labels("filler"),
        "HostConfig": {"Mounts": mounts, "NetworkMode": "none"},
    }
    name = owner.new_name()
    try:
        await uninterrupted(engine.call("POST", "containers/create", config, name=name))
        yield name
    finally:
        await uninterrupted(remove_container(engine, name))


async def fetched_kit(machine: str, identity: str) -> Path:
    """A kit for Linux on `machine`, put together on any system without running any of it."""
    if machine not in _SUBDIRS:
        raise UsageError(
            f"The Docker daemon runs on {machine}. Run terminalbench on such a Linux machine, "
            f"or use a daemon on {' or '.join(_SUBDIRS)}."
        )
    kit = cache_dir() / "toolkits" / f"{machine}-{identity}"
    async with locked(kit.with_suffix(".lock")):
        if not kit.exists():
            packages = [*dict.fromkeys(name for program in PROGRAMS for name in program.packages)]
            subdir = _SUBDIRS[machine]
            prefix = await programs.fetch([*packages, f"sysroot_{subdir}==2.28"], subdir)
            await asyncio.to_thread(_assemble, kit, prefix)
    return kit


def _assemble(kit: Path, prefix: Path) -> None:
    [sysroot] = prefix.glob("*-conda-linux-gnu/sysroot")
    available = {
        path.name: path
        for folder in (sysroot / "lib64", prefix / "lib")
        for path in folder.glob("lib*.so.*")
    }
    found = {program.name: programs.in_prefix(prefix, program) for program in PROGRAMS}
    libraries = {"ld.so": next(sysroot.glob("lib*/ld-linux-*.so.*"))}
    waiting = list(found.values())
    for path in waiting:
        # A file names each library that it needs. Taking one more that it mentions does no harm.
        for name in map(bytes.decode, re.findall(rb"lib[\w.+-]+\.so\.\d+", path.read_bytes())):
            if name in available and name not in libraries:
                libraries[name] = available[name]
                waiting.append(available[name])
    toolkit.assemble(kit, found, libraries, sysroot / "usr/lib/locale/C.utf8")


def _pack(folder: Path, archive: IO[bytes]) -> None:
    def as_root(info: tarfile.TarInfo) -> tarfile.TarInfo:
        info.uid = info.gid = 0
        return info

    with tarfile.open(fileobj=archive, mode="w") as tar:
        tar.add(folder, ".", filter=as_root)
