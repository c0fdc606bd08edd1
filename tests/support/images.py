"""A small image for tests, made of this machine's programs. It has no tmux and no Python."""

import io
import re
import subprocess
import tarfile
from pathlib import Path

from support.programs import require
from terminalbench.aio import locked
from terminalbench.paths import cache_dir

BASE = "terminalbench-test/base:2"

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


async def ensure_base(backend):
    """Import `BASE` unless the back end has it."""
    folder = cache_dir() / "test-images"
    async with locked(folder / f"{backend.name}.lock"):
        if not any(BASE in image.name for image in await backend.images.listing()):
            await backend.images.import_archive(write_rootfs(folder / f"{backend.name}.tar"), BASE)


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
