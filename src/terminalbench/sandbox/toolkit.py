"""The programs that we bring into a sandbox, so that we need nothing from its image.

The kit is a folder with tmux, bash, tar, find and touch, their libraries, their loader and our
scripts. It is mounted read-only at `MOUNT`.
"""

import asyncio
import hashlib
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path

from terminalbench.core import programs
from terminalbench.core.aio import locked
from terminalbench.core.errors import UsageError
from terminalbench.core.paths import cache_dir
from terminalbench.sandbox.protocol import Tools

MOUNT = "/.tbench"
TOOLS = Tools.at(MOUNT)
SCRIPTS = Path(__file__).with_name("scripts")
PROGRAMS = (programs.TMUX, programs.BASH, programs.TAR, programs.FIND, programs.TOUCH)

_LOCALES = ("/usr/lib/locale/C.utf8", "/usr/lib/locale/C.UTF-8")


async def local_toolkit(wanted: Iterable[programs.Program] = PROGRAMS) -> Path:
    """A kit made of this machine's programs. Being a copy, it outlives their upgrades."""
    wanted = tuple(wanted)
    identity = hashlib.sha256(repr(wanted).encode())
    for script in sorted(SCRIPTS.iterdir()):
        identity.update(script.read_bytes())
    kit = cache_dir() / "toolkits" / identity.hexdigest()[:16]
    if not kit.exists():
        async with locked(kit.with_suffix(".lock")):
            if not kit.exists():
                found = {program.name: await programs.locate(program) for program in wanted}
                await asyncio.to_thread(_assemble_local, kit, found)
    return kit


def _assemble_local(kit: Path, found: dict[str, Path]) -> None:
    libraries: dict[str, Path] = {}
    for program in found.values():
        listing = subprocess.run(["ldd", program], capture_output=True, text=True).stdout
        for name, path in re.findall(r"^\s*(?:(\S+) => )?(/.+) \(0x", listing, re.MULTILINE):
            is_loader = Path(path).name.startswith("ld-")
            libraries.setdefault("ld.so" if is_loader else name, Path(path))
    if "ld.so" not in libraries:
        raise UsageError(
            f"ldd cannot list the libraries of {', '.join(map(str, found.values()))}. "
            "Install your distribution's dynamically linked builds of them."
        )
    locale = next((Path(path) for path in _LOCALES if os.path.isdir(path)), None)
    assemble(kit, found, libraries, locale)


def assemble(
    kit: Path, found: dict[str, Path], libraries: dict[str, Path], locale: Path | None
) -> None:
    """Publish a kit. `libraries` is by the name that programs ask for, the loader as `ld.so`."""
    draft = Path(tempfile.mkdtemp(dir=kit.parent))
    shutil.copytree(SCRIPTS, draft / "scripts")
    for folder, files in (("bin", found), ("lib", libraries)):
        (draft / folder).mkdir()
        for name, source in files.items():
            shutil.copyfile(source, draft / folder / name)
    # The loader would obey the sandbox's /etc/ld.so.preload, which the agent can write.
    loader = draft / "lib" / "ld.so"
    preload = b"/etc/ld.so.preload"
    loader.write_bytes(loader.read_bytes().replace(preload, b"/.tbench/nopreload"))
    if locale:  # tmux refuses to start without a UTF-8 locale.
        (draft / "locale" / "C.UTF-8").mkdir(parents=True)
        shutil.copyfile(locale / "LC_CTYPE", draft / "locale" / "C.UTF-8" / "LC_CTYPE")
    for path in (draft, *draft.rglob("*")):
        path.chmod(0o755)
    draft.rename(kit)
