"""This finds outside programs: the machine's own if recent enough, else a pinned build."""

import asyncio
import hashlib
import logging
import os
import platform
import re
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from terminalbench.core.aio import locked
from terminalbench.core.errors import UsageError
from terminalbench.core.paths import cache_dir

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Program:
    """This describes a program that we need, and where a build of it can be fetched."""

    name: str
    packages: tuple[str, ...]
    """On conda-forge."""
    minimum: tuple[int, ...] = ()
    version_flag: str = "--version"


CRUN = Program("crun", ("crun==1.27",), (1, 14))
# For builds: with control groups version 1, crun would put them outside our own groups.
# `COPY --link` needs 1.41, and here-documents were mended until 1.40. It needs netavark to start.
BUILDAH = Program("buildah", ("buildah==1.43.0", "netavark==1.17.2"), (1, 41))
TMUX = Program("tmux", ("tmux==3.6a",), (3, 2), "-V")
BASH = Program("bash", ("bash==5.2.37",), (4, 4))
TAR = Program("tar", ("tar==1.35",), (1, 28))
FIND = Program("find", ("findutils==4.10.0",), (4, 6))
TOUCH = Program("touch", ("coreutils==9.11",), (8, 30))


async def locate(program: Program) -> Path:
    return installed(program) or in_prefix(await fetch(program.packages), program)


def in_prefix(prefix: Path, program: Program) -> Path:
    administrative = prefix / "sbin" / program.name
    return administrative if administrative.exists() else prefix / "bin" / program.name


def installed(program: Program) -> Path | None:
    """The machine's own copy, unless it is too old."""
    search = os.pathsep.join([*os.get_exec_path(), "/usr/sbin"])
    found = shutil.which(program.name, path=search)
    if found is None:
        return None
    asked = subprocess.run([found, program.version_flag], capture_output=True)
    if not program.minimum:  # It tells no version, and is recent enough if it knows the flag.
        return None if asked.returncode else Path(found)
    version = re.search(rb"(\d+)\.(\d+)", asked.stdout)
    recent = version is not None and tuple(map(int, version.groups())) >= program.minimum
    return Path(found) if recent else None


async def fetch(packages: Sequence[str], subdir: str | None = None) -> Path:
    """The prefix that holds `packages`. `subdir` names another platform, such as `linux-64`."""
    identity = " ".join([*packages, subdir or platform.machine()])
    name = packages[0].replace("==", "-")
    prefix = (
        cache_dir() / "programs" / f"{name}-{hashlib.sha256(identity.encode()).hexdigest()[:8]}"
    )
    complete = prefix / ".complete"
    if not complete.exists():
        async with locked(prefix.with_name(prefix.name + ".lock")):
            if not complete.exists():
                # Packages have their prefix written into them, so they cannot be moved into place.
                await asyncio.to_thread(shutil.rmtree, prefix, ignore_errors=True)
                await _install(packages, subdir, prefix)
                complete.touch()
    return prefix


async def _install(packages: Sequence[str], subdir: str | None, prefix: Path) -> None:
    import rattler

    names = ", ".join(packages)
    log.info("Fetching %s from conda-forge; this happens once", names)
    downloads = cache_dir() / "programs" / "downloads"
    target = rattler.Subdir(subdir) if subdir else rattler.Subdir.current()
    linux = [
        rattler.GenericVirtualPackage(
            rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0")
        )
        for name, version in [("__unix", "0"), ("__linux", "5.12"), ("__glibc", "2.28")]
    ]
    try:
        records = await rattler.solve(
            ["conda-forge"],
            packages,
            gateway=rattler.Gateway(cache_dir=downloads / "index"),
            platforms=[target, "noarch"],
            virtual_packages=linux if subdir else rattler.VirtualPackage.detect(),
        )
        megabytes = sum(record.size or 0 for record in records) / 1e6
        log.info("Downloading %d packages (%.0f MB)", len(records), megabytes)
        await rattler.install(
            records, prefix, cache_dir=downloads, platform=target, show_progress=False
        )
    except Exception as error:  # rattler's errors share no base class.
        raise UsageError(
            f"This machine lacks {names}, and fetching from conda-forge failed: {error}\n"
            "Check the network, or install it with your package manager."
        ) from error
