"""This reads and checks the user's files that a run shows, read-only, in every sandbox."""

import hashlib
import json
import os
import posixpath
import stat
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from terminalbench.core.errors import UsageError
from terminalbench.core.paths import absolute_path

_FORMS = (
    'SOURCE:TARGET, or JSON such as \'[{"type": "bind", "source": "/data", "target": "/data", '
    '"read_only": true}]\''
)
_KEYS = {"type", "source", "target", "read_only", "bind"}
_OURS = ("/tests", "/solution", "/logs", "/proc", "/sys", "/dev")
_MAX_HASHED = 256 * 2**20


def mount_list(value: Any) -> dict[str, str]:
    """The check of `--mounts`. It gives each source by its target, and takes that form too."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise ValueError(_FORMS) from None
    if isinstance(value, Mapping) and all(str(key).startswith("/") for key in value):
        value = [{"source": str(v), "target": key, "read_only": True} for key, v in value.items()]
    return dict(map(_mount, value if isinstance(value, list | tuple) else [value]))


def refuse_bad_mounts(mounts: Mapping[str, str], private: Iterable[Path]) -> None:
    """`private` are the folders that hold tests, solutions or earlier attempts."""
    sources = {target: Path(os.path.realpath(source)) for target, source in mounts.items()}
    hidden = [Path(os.path.realpath(path)) for path in private]
    for target, source in sources.items():
        where = f"--mounts: {mounts[target]}"
        if not (os.path.isdir(source) or os.path.isfile(source)):
            raise UsageError(f"{where} is not a file or a folder. Correct the path.")
        for path in hidden:
            if path.is_relative_to(source):
                raise UsageError(
                    f"{where} holds {path}, so the agent could read tests, solutions or results. "
                    "Mount a folder that has none."
                )
        if outer := next((t for t in sources if target.startswith(f"{t}/")), None):
            raise UsageError(f"--mounts: {target} lies within the mount {outer}. Move one of them.")


def mount_digest(source: str) -> str:
    """Hash a mount's content, or its files' times if it is too large to read for each run."""
    top = os.path.realpath(source)
    entries = sorted(_entries(top))
    is_read = (
        sum(found.st_size for _, found in entries if stat.S_ISREG(found.st_mode)) <= _MAX_HASHED
    )
    whole = hashlib.sha256()
    for path, found in entries:
        content: object = stat.S_IFMT(found.st_mode)
        if stat.S_ISLNK(found.st_mode):
            content = os.readlink(path)
        elif stat.S_ISREG(found.st_mode):
            content = (is_read and _sha256(path)) or (found.st_size, int(found.st_mtime))
        whole.update(ascii((path.removeprefix(top), found.st_mode & 0o100, content)).encode())
    return f"sha256:{whole.hexdigest()}"


def _entries(top: str) -> Iterator[tuple[str, os.stat_result]]:
    below = (
        os.path.join(at, name) for at, folders, files in os.walk(top) for name in folders + files
    )
    for path in (top, *below):
        with suppress(OSError):
            yield path, os.lstat(path)


def _sha256(path: str) -> str | None:
    with suppress(OSError), open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
    return None


def _mount(entry: Any) -> tuple[str, str]:
    if isinstance(entry, str):
        source, _, rest = entry.partition(":")
        target, _, mode = rest.partition(":")
        if mode not in ("", "ro", "rw"):
            raise ValueError(_FORMS)
        entry = {"source": source, "target": target, "read_only": mode != "rw"}
    if not isinstance(entry, Mapping):
        raise ValueError(_FORMS)
    if entry.get("type", "bind") != "bind":
        raise ValueError('of the type "bind": a file or folder of this machine')
    paths = [entry.get("source"), entry.get("target")]
    if set(entry) - _KEYS or not all(isinstance(p, str) and p and p.isprintable() for p in paths):
        raise ValueError(_FORMS)
    if entry.get("read_only") is not True:
        raise ValueError(
            'read-only ("read_only": true), since attempts could reach each other through it'
        )
    target = posixpath.normpath("/" + entry["target"].lstrip("/"))
    is_ours = target.startswith("/.tb") or any(map(PurePosixPath(target).is_relative_to, _OURS))
    if not entry["target"].startswith("/") or target == "/" or is_ours:
        raise ValueError(f"at an absolute target, other than / and outside {', '.join(_OURS)}")
    return target, absolute_path(entry["source"])
