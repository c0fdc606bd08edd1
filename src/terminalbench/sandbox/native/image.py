"""A native sandbox starts from an image in this form."""

import glob
import hashlib
import os
import platform
import shutil
import stat
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import terminalbench
from terminalbench.core.paths import cache_dir
from terminalbench.core.publish import publish
from terminalbench.sandbox.launch import DEFAULT_PATH


@dataclass(frozen=True)
class Image:
    """This image is ready to run: its layers are folders on this machine."""

    identity: str
    layers: tuple[str, ...]
    """Folders, topmost first."""
    config: Mapping[str, Any]
    """The `config` object of an OCI image."""
    borrowed: tuple[str, ...] = ()
    """This machine's folders that appear read-only, at the same path."""
    hidden: tuple[str, ...] = ()
    """Folders within those that appear empty."""
    listing: str | None = None
    """Digests of its files' names, sizes, modes and times when they were stored, with spaces
    between. Each is of one layer, but for the last, which is of all the rest."""


_PROGRAM_FOLDERS = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32")
_PRIVATE_FOLDERS = ("/usr/src", "/usr/local/etc", "/usr/local/src", "/usr/local/var", "/usr/home")
_FROM_ETC = """
    alternatives ca-certificates/extracted crypto-policies fonts inputrc java-* ld.so.cache
    ld.so.conf ld.so.conf.d localtime magic mime.types os-release perl pki/ca-trust/extracted
    pki/tls/cert.pem protocols python3* services ssl/cert.pem ssl/certs/ca-certificates.crt
    ssl/openssl.cnf terminfo vim
"""
_INSTALLED = """
    /usr/bin /usr/sbin /usr/lib /usr/lib64 /usr/lib/*-linux-gnu /usr/lib/python3*/*-packages
    /usr/local/bin /usr/local/sbin /usr/local/lib /usr/local/lib/python3*/*-packages
"""
"""What these folders hold gives the image its identity."""
_WRITTEN = {
    "etc/passwd": "root:x:0:0:root:/root:/bin/bash\n"
    "agent:x:1000:1000::/home/agent:/bin/bash\n"
    "nobody:x:65534:65534::/nonexistent:/bin/false\n",
    "etc/group": "root:x:0:\nagent:x:1000:\nnogroup:x:65534:\n",
    "etc/nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\n",
    "etc/profile": "PS1='\\u@\\h:\\w\\$ '\n",
}
_FOLDERS = {
    **dict.fromkeys([".tb", "app", "dev", "opt", "proc", "run", "sys", "var/log"], 0o755),
    "root": 0o700,
    "home/agent": 0o777,
    "tmp": 0o1777,
    "var/tmp": 0o1777,
}


def host_image(private: Sequence[Path] = ()) -> Image:
    """The image, with the paths in `private` hidden."""
    sources = sorted(path for name in _FROM_ETC.split() for path in glob.glob(f"/etc/{name}"))
    folders = sorted(path for pattern in _INSTALLED.split() for path in glob.glob(pattern))
    versions = [(path, os.lstat(path).st_mtime_ns) for path in (*sources, *folders)]
    digest = hashlib.sha256(repr((versions, _WRITTEN, _FOLDERS)).encode()).hexdigest()
    skeleton = cache_dir() / "host-image" / digest[:16]
    if not skeleton.exists():
        _assemble(skeleton, sources)
    if not (identity := skeleton.with_suffix(".identity")).exists():
        publish(identity, f"host:{platform.machine()}:{_installed_digest(folders)}")
    borrowed = [
        path for path in _PROGRAM_FOLDERS if os.path.isdir(path) and not os.path.islink(path)
    ]
    # The package holds the demo's tests and solutions.
    ours = (Path.home(), Path.cwd(), cache_dir(), Path(terminalbench.__file__).parent)
    hidden = {
        path
        for path in [os.path.realpath(str(path)) for path in (*_PRIVATE_FOLDERS, *ours, *private)]
        if path.startswith(tuple(f"{folder}/" for folder in borrowed))
        and os.path.exists(path)
        and not _holds_programs(path)
    }
    hidden = {path for path in hidden if hidden.isdisjoint(map(str, Path(path).parents))}
    return Image(
        identity=identity.read_text(),
        layers=(str(skeleton),),
        config={"Env": [f"PATH={DEFAULT_PATH}", "LANG=C.UTF-8"], "WorkingDir": "/app"},
        borrowed=tuple(borrowed),
        hidden=tuple(sorted(hidden)),
    )


def _installed_digest(folders: Sequence[str]) -> str:
    """From names and sizes, and no times, so that machines which were set up alike agree."""
    listed = []
    for folder in folders:
        with suppress(OSError), os.scandir(folder) as entries:
            listed += [
                (entry.path, entry.stat().st_size if entry.is_file(follow_symlinks=False) else None)
                for entry in entries
                if entry.name != "__pycache__"
            ]
    return hashlib.sha256(repr((sorted(listed), _WRITTEN, _FOLDERS)).encode()).hexdigest()


def _holds_programs(path: str) -> bool:
    is_near_top = Path(path).parent in (Path("/usr"), Path("/usr/local"))
    return is_near_top and Path(path).name in ("bin", "sbin", "lib", "lib64", "local", "share")


def _assemble(skeleton: Path, sources: list[str]) -> None:
    skeleton.parent.mkdir(parents=True, exist_ok=True)
    draft = Path(tempfile.mkdtemp(dir=skeleton.parent))
    for path in _PROGRAM_FOLDERS:
        if os.path.islink(path):
            (draft / path[1:]).symlink_to(os.readlink(path))
        elif os.path.isdir(path):
            (draft / path[1:]).mkdir()
    for source in sources:
        _copy_public(Path(source), draft / source[1:])
    for name, text in _WRITTEN.items():
        (draft / name).write_text(text)
    for name in _FOLDERS:
        (draft / name).mkdir(parents=True)
    for entry in (draft, *draft.rglob("*")):  # Whatever the user's umask is.
        if not entry.is_symlink():
            usual = 0o755 if entry.is_dir() else 0o644
            entry.chmod(_FOLDERS.get(str(entry.relative_to(draft)), usual))
    try:
        draft.rename(skeleton)
    except OSError:
        shutil.rmtree(draft)
        if not skeleton.exists():  # Otherwise another process got there first.
            raise


def _copy_public(source: Path, target: Path) -> None:
    """Copy what every user of this machine may read, and nothing else."""
    mode = source.lstat().st_mode
    target.parent.mkdir(parents=True, exist_ok=True)
    if stat.S_ISLNK(mode):
        target.symlink_to(source.readlink())
    elif stat.S_ISREG(mode) and mode & stat.S_IROTH:
        shutil.copyfile(source, target)
    elif stat.S_ISDIR(mode) and mode & stat.S_IROTH:
        for child in source.iterdir():
            _copy_public(child, target / child.name)
