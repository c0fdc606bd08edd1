"""A small image for tests, made of this machine's programs. It has no tmux and no Python.

A second one adds Python and pytest.
"""

import importlib.metadata
import importlib.util
import io
import re
import subprocess
import tarfile
from pathlib import Path

from support.programs import missing, require
from terminalbench.core.aio import locked
from terminalbench.core.paths import cache_dir

BASE = "terminalbench-test/base:2"
PYTHON = "terminalbench-test/python:2"

_PROGRAMS = """
    awk basename bash cat chmod chown cmp cp cut dd diff dirname env false find grep gzip head id
    ln ls mkdir mkfifo mktemp mv nohup perl printf pwd readlink rm rmdir sed seq setsid sh
    sha256sum sleep sort stat tail tar tee test timeout touch tr true uniq wc xargs yes
"""
_FILES = {
    "etc/passwd": "root:x:0:0::/root:/bin/bash\nann:x:1000:1000::/home/ann:/bin/bash\n",
    "etc/group": "root:x:0:\nann:x:1000:\nstaff:x:50:ann\n",
    # As Debian's does, it discards the PATH that it is given.
    "etc/profile": "PATH=/usr/local/bin:/usr/bin:/bin\nPS1='\\u:\\w\\$ '\n",
}


def write_rootfs(path, extra=None, programs=_PROGRAMS):
    """`extra` maps more paths to their text."""
    found = {f"usr/bin/{name}": Path(require(name)) for name in programs.split()}
    listing = subprocess.run(["ldd", *found.values()], capture_output=True, text=True).stdout
    found |= {name[1:]: Path(name) for name in re.findall(r"(/\S+) \(0x", listing)}
    # The rest of the C library, which every real image has and installed agents need.
    libc = next(path for path in found.values() if path.name == "libc.so.6")
    parts = (
        part
        for name in ("dl", "pthread", "rt", "util")
        for part in libc.parent.glob(f"lib{name}.so.?")
    )
    found |= {str(part)[1:]: part for part in parts}

    def add(name, kind, mode, data=b"", owner=0, target=""):
        info = tarfile.TarInfo(name)
        info.type, info.mode, info.size, info.linkname = kind, mode, len(data), target
        info.uid = info.gid = owner
        tar.addfile(info, io.BytesIO(data))

    with tarfile.open(path, "w") as tar:
        for name, mode in {"tmp": 0o1777, "root": 0o700, "usr/local/bin": 0o755}.items():
            add(name, tarfile.DIRTYPE, mode)
        add("home/ann", tarfile.DIRTYPE, 0o755, owner=1000)
        add("bin", tarfile.SYMTYPE, 0o777, target="usr/bin")
        for name, source in found.items():
            add(name, tarfile.REGTYPE, 0o755, source.read_bytes())
        for name, text in (_FILES | (extra or {})).items():
            add(name, tarfile.REGTYPE, 0o644, text.encode())
    return path


def cache_without_images(folder):
    """A value for TBENCH_CACHE_DIR that has what was fetched, but no native image or dataset."""
    folder.mkdir()
    for shared in ("programs", "toolkits", "docker", "agents"):
        (cache_dir() / shared).mkdir(exist_ok=True)
        (folder / shared).symlink_to(cache_dir() / shared)
    return str(folder)


def write_python_rootfs(path):
    """With the system's Python, which unlike ours is known to work from /usr."""
    python = Path("/usr/bin/python3").resolve()
    if not (library := Path("/usr/lib", python.name)).is_dir():
        missing("the system has no Python in /usr")
    modules = [python, *library.glob("lib-dynload/*.so")]
    listing = subprocess.run(["ldd", *modules], capture_output=True, text=True).stdout
    launcher = "#!/usr/bin/python3\nimport sys, pytest\nsys.exit(pytest.console_main())\n"

    def is_needed(info):
        return None if info.name.endswith(("/test", ".a", "/sitecustomize.py")) else info

    with tarfile.open(write_rootfs(path), "a", dereference=True) as tar:
        present = set(tar.getnames())
        for name in {*re.findall(r"(/\S+) \(0x", listing)}:
            if name[1:] not in present:
                tar.add(name, name[1:])
        tar.add(python, "usr/bin/python3")
        tar.add(library, str(library)[1:], filter=is_needed)
        for name in ("pytest", "_pytest", "pluggy", "iniconfig", "packaging", "pygments", "py"):
            source = Path(importlib.util.find_spec(name).origin)
            source = source.parent if source.name == "__init__.py" else source
            tar.add(source, f"usr/lib/python3/dist-packages/{source.name}")
        record = next(f for f in importlib.metadata.files("pluggy") if f.name == "METADATA")
        tar.add(record.locate(), f"usr/lib/python3/dist-packages/{record}")
        info = tarfile.TarInfo("usr/bin/pytest")
        info.mode, info.size = 0o755, len(launcher)
        tar.addfile(info, io.BytesIO(launcher.encode()))
    return path


async def ensure_base(backend, name=BASE):
    """Import `BASE` or `PYTHON`, unless the back end has it."""
    write = {BASE: write_rootfs, PYTHON: write_python_rootfs}[name]
    folder = cache_dir() / "test-images"
    async with locked(folder / f"{backend.name}.lock"):
        if not any(name in image.name for image in await backend.images.listing()):
            await backend.images.import_archive(write(folder / f"{backend.name}.tar"), name)


def server(port, text="served"):
    """A command that answers each connection with `text`, and logs it as real servers do."""
    return (
        "perl -e 'socket(S,2,1,0); setsockopt(S,1,2,1); "
        f'bind(S,pack("SnNx8",2,{port},0)) or die $!; listen(S,9); '
        f'while(accept(C,S)){{print STDERR "request\\n" or die; print C "{text}\\n"; close C}}\''
    )


def fetch(port, host="127.0.0.1"):
    """A bash command that prints the server's answer, waiting up to 3 s for it to listen."""
    once = f"cat 2>/dev/null </dev/tcp/{host}/{port}"
    return f"(for _ in $(seq 60); do {once} && exit; sleep 0.05; done; exit 1) 2>/dev/null"
