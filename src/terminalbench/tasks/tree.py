"""A tree is an immutable set of files, for a sandbox or an image build."""

import hashlib
import io
import shutil
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path


@dataclass(frozen=True)
class Link:
    """This is the content of an entry that is a symbolic link."""

    target: str


@dataclass(frozen=True)
class Entry:
    """An entry is one file, folder or link of a tree."""

    path: str
    """Relative, with forward slashes and no `..`."""
    content: bytes | Path | Link | None
    """The bytes, a file on this machine that holds them, a symbolic link, or None for a folder."""
    mode: int = 0o644
    version: tuple[int, int] | None = field(default=None, compare=False, repr=False)
    """The size and time of a task's file on this machine, when the task was read."""

    def read(self, limit: int) -> bytes | None:
        """This gives None for a folder, a link, or a file on this machine of over `limit` bytes."""
        if isinstance(self.content, Path) and self.content.stat().st_size <= limit:
            return self.content.read_bytes()
        return self.content if isinstance(self.content, bytes) else None


@dataclass(frozen=True)
class Tree:
    """A tree lists files, folders and links by their relative paths."""

    entries: tuple[Entry, ...] = ()
    """No entry lies below a link. Parent folders need not be listed."""

    def __bool__(self) -> bool:
        return bool(self.entries)

    @cached_property
    def digest(self) -> str:
        """Covers names, content and the execute bit: what survives a git checkout."""
        whole = hashlib.sha256()
        for entry in sorted(self.entries, key=lambda entry: entry.path):
            match entry.content:
                case None:
                    identity = "folder"
                case Link(target):
                    identity = f"link {target}"
                case content:
                    with _open(content) as stream:
                        checksum = hashlib.file_digest(stream, "sha256").hexdigest()
                    identity = f"{'program' if entry.mode & 0o100 else 'file'} {checksum}"
            whole.update(f"{entry.path}\0{identity}\0".encode(errors="surrogateescape"))
        return whole.hexdigest()

    def write_to(self, directory: Path) -> None:
        """Write the files below `directory`, which must be the caller's own and empty."""
        directory.mkdir(parents=True, exist_ok=True)
        for entry in self.entries:
            target = directory / entry.path
            target.parent.mkdir(parents=True, exist_ok=True)
            match entry.content:
                case None:
                    target.mkdir(exist_ok=True)
                    target.chmod(entry.mode | 0o700)
                case Link(destination):
                    target.symlink_to(destination)
                case content:
                    with _open(content) as source, target.open("xb") as sink:
                        shutil.copyfileobj(source, sink)
                    target.chmod(entry.mode)


def _open(content: bytes | Path) -> io.BytesIO | io.BufferedReader:
    return io.BytesIO(content) if isinstance(content, bytes) else content.open("rb")
