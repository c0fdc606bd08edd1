"""This module lists a folder as a tree, within limits, and lays one tree over another."""

import os
import stat
from collections.abc import Callable, Iterator
from pathlib import Path

from terminalbench.core.errors import UsageError
from terminalbench.tasks.ignore import Filter
from terminalbench.tasks.tree import Entry, Link, Tree

MAX_FILES = 200_000
MAX_TREE_BYTES = 20 << 30
MAX_FOLDER_DEPTH = 100


def walk(
    top: Path,
    *,
    warn: Callable[[str], None],
    ignore: Filter | None = None,
    follow: Callable[[Path], Path | None] | None = None,
) -> list[Entry]:
    """`follow` may return what to copy in a link's place. Otherwise links stay links."""
    files = size = 0

    def below(directory: Path, prefix: str, depth: int) -> Iterator[Entry]:
        nonlocal files, size
        if depth > MAX_FOLDER_DEPTH:
            raise UsageError(
                f"{top}: has folders deeper than the limit of {MAX_FOLDER_DEPTH} levels, "
                "or a link that leads in a circle. Remove them."
            )
        for name in sorted(os.listdir(directory)):
            source, path = directory / name, prefix + name
            status = source.lstat()
            decision = ignore(path, stat.S_ISDIR(status.st_mode)) if ignore else "keep"
            if decision == "drop":
                continue
            if stat.S_ISLNK(status.st_mode) and follow and (target := follow(source)):
                source, status = target, target.lstat()
            files, size = files + 1, size + status.st_size
            if files > MAX_FILES or size > MAX_TREE_BYTES:
                raise UsageError(
                    f"{top}: holds more than the limit of {MAX_FILES:,} files or "
                    f"{MAX_TREE_BYTES >> 30} GB. Put large data in the task's image."
                )
            if stat.S_ISDIR(status.st_mode):
                if decision == "keep":
                    yield Entry(path, None, 0o755)
                yield from below(source, path + "/", depth + 1)
            elif stat.S_ISLNK(status.st_mode):
                yield Entry(path, Link(os.readlink(source)), 0o777)
            elif stat.S_ISREG(status.st_mode):
                yield Entry(path, source, portable_mode(status.st_mode))
            else:
                warn(f"{source}: is a pipe, socket or device, and is left out.")

    return list(below(top, "", 0))


def portable_mode(mode: int) -> int:
    """Keep only a mode's execute bit, since the rest depends on the umask of whoever unpacked."""
    return 0o755 if mode & 0o100 else 0o644


def overlay(lower: Tree, upper: Tree) -> Tree:
    """Both trees in one. Where they disagree about a path, `upper` wins."""
    replaced = {entry.path for entry in upper.entries}
    replaced.update(parent for entry in upper.entries for parent in _parents(entry.path))
    leaves = {entry.path for entry in upper.entries if entry.content is not None}
    kept = [
        entry
        for entry in lower.entries
        if entry.path not in replaced and leaves.isdisjoint(_parents(entry.path))
    ]
    return Tree(tuple(sorted([*kept, *upper.entries], key=lambda entry: entry.path.split("/"))))


def _parents(path: str) -> Iterator[str]:
    while path := path.rpartition("/")[0]:
        yield path
