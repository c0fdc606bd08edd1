"""These functions read and write a sandbox's files from outside, while it may be changing them.

Every step goes through a folder's descriptor and follows no link, so nothing leads outside.
"""

import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from typing import IO

from terminalbench.sandbox.protocol import Download, Stamp
from terminalbench.tasks.tree import Entry, Link, Tree

MAX_DEPTH = 400
MAX_ENTRIES = 20_000
"""One download holds at most this many."""

FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


@dataclass(slots=True)
class FoundFile:
    """This is a file, folder or link that `walk` found."""

    path: str
    folder: int
    """The descriptor of its folder, open until the walk moves on."""
    name: str
    status: os.stat_result
    hides_below: bool = False
    """It is a folder of an overlay that is known to show nothing of the layers below."""

    @property
    def place(self) -> str:
        """A path to it that leads through no link."""
        return f"/proc/self/fd/{self.folder}/{self.name}"

    def open(self) -> IO[bytes]:
        return open(self.descriptor(), "rb")

    def descriptor(self, flags: int = 0) -> int:
        flags |= os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        descriptor = os.open(self.name, flags, dir_fd=self.folder)
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            os.close(descriptor)
            raise FileNotFoundError(f"{self.path} is no longer a file")
        return descriptor

    def link(self) -> str:
        return os.readlink(self.name, dir_fd=self.folder)


@contextmanager
def closing(descriptor: int) -> Iterator[int]:
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def walk(folder: int, prefix: str = "", depth: int = 0) -> Iterator[FoundFile]:
    """Everything below `folder`, parents first. What vanishes meanwhile is passed over."""
    for name in sorted(os.listdir(folder)):
        try:
            found = FoundFile(prefix + name, folder, name, os.lstat(name, dir_fd=folder))
        except OSError:
            continue
        yield found
        if stat.S_ISDIR(found.status.st_mode) and depth < MAX_DEPTH:
            with suppress(OSError), closing(os.open(name, FOLDER, dir_fd=folder)) as below:
                yield from walk(below, found.path + "/", depth + 1)


def walk_path(path: str, prefix: str = "") -> Iterator[FoundFile]:
    with closing(os.open(path, os.O_RDONLY | os.O_DIRECTORY)) as folder:
        yield from walk(folder, prefix)


def stamp(folder: int, name: str, *, read: bool) -> Stamp:
    found = FoundFile(name, folder, name, os.lstat(name, dir_fd=folder))
    if read and stat.S_ISLNK(found.status.st_mode):
        found.link()
    elif read and _is_file(found):
        with found.open() as file:
            os.read(file.fileno(), 1)
    status = os.lstat(name, dir_fd=folder) if read else found.status
    return Stamp(status.st_mode, status.st_atime_ns, status.st_ctime_ns)


def read_folder(folder: int, limit: int, *, smallest_first: bool = False) -> Download:
    if smallest_first:  # So that a large log cannot crowd out a reward file.
        everything = islice(walk(folder), MAX_ENTRIES)
        sizes = sorted(found.status.st_size for found in everything if _is_file(found))
        largest, room = 0, limit
        for size in sizes:
            if (room := room - size) >= 0:
                largest = size
    else:
        largest = limit
    entries: list[Entry] = []
    complete = True
    for count, found in enumerate(islice(walk(folder), MAX_ENTRIES), 1):
        mode, size = found.status.st_mode, found.status.st_size
        try:
            if stat.S_ISDIR(mode):
                entries.append(Entry(found.path, None, mode & 0o777))
            elif stat.S_ISLNK(mode):
                entries.append(Entry(found.path, Link(found.link())))
            elif _is_file(found) and size <= min(limit, largest):
                with found.open() as file:
                    entries.append(Entry(found.path, file.read(size), mode & 0o777))
                limit -= size
        except OSError:
            pass
        complete = len(entries) == count < MAX_ENTRIES
    return Download(Tree(tuple(entries)), is_folder=True, complete=complete)


def read_file(file: IO[bytes], name: str, limit: int) -> Download:
    status = os.fstat(file.fileno())
    # No more than its stated size: a file of /proc says 0, and may never end.
    entry = Entry(name, file.read(min(status.st_size, limit)), status.st_mode & 0o777)
    return Download(Tree((entry,)), is_folder=False, complete=status.st_size <= limit)


def read_private(directory: str, limit: int) -> Tree:
    """A folder of ours that a sandboxed process has written to."""
    with closing(os.open(directory, FOLDER)) as folder:
        return read_folder(folder, limit, smallest_first=True).files


def write_tree(folder: int, files: Tree, owner: tuple[int, int] | None) -> None:
    for entry in files.entries:
        *parents, name = entry.path.split("/")
        parent = os.dup(folder)
        try:
            for part in parents:
                parent, above = enter(parent, part, owner), parent
                os.close(above)
            _write_entry(parent, name, entry, owner)
        finally:
            os.close(parent)


def enter(folder: int, name: str, owner: tuple[int, int] | None, mode: int = 0o755) -> int:
    """Open the folder `name`, making it in place of anything else."""
    with suppress(OSError):
        return os.open(name, FOLDER, dir_fd=folder)
    _remove(folder, name)
    os.mkdir(name, dir_fd=folder)
    made = os.open(name, FOLDER, dir_fd=folder)
    _set_access(made, owner, mode | 0o700)
    return made


def _write_entry(folder: int, name: str, entry: Entry, owner: tuple[int, int] | None) -> None:
    if entry.content is None:
        os.close(enter(folder, name, owner, entry.mode))
        return
    _remove(folder, name)
    if isinstance(entry.content, Link):
        os.symlink(entry.content.target, name, dir_fd=folder)
        return
    created = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
    with open(created, "wb") as file:
        if isinstance(entry.content, bytes):
            file.write(entry.content)
        else:
            with entry.content.open("rb") as source:
                shutil.copyfileobj(source, file)
        _set_access(created, owner, entry.mode)


def _set_access(descriptor: int, owner: tuple[int, int] | None, mode: int) -> None:
    if owner:
        os.fchown(descriptor, *owner)
    os.fchmod(descriptor, mode)


def _remove(folder: int, name: str) -> None:
    with suppress(FileNotFoundError):
        if stat.S_ISDIR(os.lstat(name, dir_fd=folder).st_mode):
            shutil.rmtree(name, dir_fd=folder)
        else:
            os.unlink(name, dir_fd=folder)


def _is_file(found: FoundFile) -> bool:
    return stat.S_ISREG(found.status.st_mode)
