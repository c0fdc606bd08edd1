"""This walks the topmost layers of an overlay as if they were one upper folder."""

import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace

from terminalbench.sandbox import files
from terminalbench.sandbox.files import FOLDER, MAX_DEPTH, FoundFile, closing
from terminalbench.sandbox.native import linux

_OPAQUE, _REDIRECT = "trusted.overlay.opaque", "trusted.overlay.redirect"


def walk_layers(layers: Sequence[str], overlay: str) -> Iterator[FoundFile]:
    """`layers` is topmost first. Each path is found once, in the topmost layer that has it."""
    with ExitStack() as stack:
        root, *folders = (
            stack.enter_context(closing(os.open(p, FOLDER))) for p in (overlay, *layers)
        )
        yield from _walk(folders, root, "", 0)


def _walk(folders: Sequence[int], root: int, prefix: str, depth: int) -> Iterator[FoundFile]:
    holders: dict[str, list[int]] = {}
    for folder in folders:
        for name in os.listdir(folder):
            holders.setdefault(name, []).append(folder)
    for name, having in sorted(holders.items()):
        try:
            found = FoundFile(prefix + name, having[0], name, os.lstat(name, dir_fd=having[0]))
        except FileNotFoundError:
            continue
        if stat.S_ISDIR(found.status.st_mode) and depth < MAX_DEPTH:
            yield from _folder(found, having, root, depth)
        else:
            yield found


def _folder(found: FoundFile, having: Sequence[int], root: int, depth: int) -> Iterator[FoundFile]:
    with ExitStack() as stack:
        below: list[int] = []
        marks: set[str] = set()
        for folder in having:
            try:
                below.append(
                    stack.enter_context(closing(os.open(found.name, FOLDER, dir_fd=folder)))
                )
                marks = {_OPAQUE, _REDIRECT}.intersection(os.listxattr(below[-1]))
            except (NotADirectoryError, FileNotFoundError):
                marks = {_OPAQUE}
            if marks:
                break
        yield replace(found, hides_below=bool(marks))
        if _REDIRECT not in marks:
            yield from _walk(below, root, f"{found.path}/", depth + 1)
            return
        # It was renamed, so all that it holds is new at this path, whichever layer has it.
        try:
            moved = linux.open_in_root(root, found.path, FOLDER)
        except (NotADirectoryError, FileNotFoundError):
            return
        with closing(moved):
            yield from files.walk(moved, f"{found.path}/", depth + 1)
