"""The supervisor copies files into an image's root from outside, by BuildKit's rules.

No process runs in either root meanwhile. So a path that `resolve` gave stays free of links, and
below it no link is ever followed.
"""

import errno
import os
import re
import shutil
import stat
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from terminalbench.sandbox.native.build.steps import Copy, matches
from terminalbench.tasks.dockerfile_words import is_pattern

Owner = tuple[int, int]

_MAX_LINKS = 255
_CLASSES = {"u": 0o4700, "g": 0o2070, "o": 0o0007, "a": 0o6777}
_RIGHTS = {"r": 0o444, "w": 0o222, "x": 0o111}


@dataclass
class Room:
    """A step may copy this many more bytes. The storage guard could not stop it halfway."""

    left: int
    complaint: str

    def take(self, size: int) -> None:
        self.left -= size
        if self.left < 0:
            raise OverflowError(self.complaint)


def resolve(root: str, path: str) -> str:
    """Where `path` leads for a process whose root is `root`. Its end need not exist."""
    reached: list[str] = []
    ahead, links = path.split("/")[::-1], 0
    while ahead:
        if (name := ahead.pop()) == "..":
            del reached[-1:]
        elif name in ("", "."):
            continue
        elif not os.path.islink(place := "/".join((root, *reached, name))):
            reached.append(name)
        elif (links := links + 1) > _MAX_LINKS:
            raise _error(errno.ELOOP, place)
        else:
            target = os.readlink(place)
            reached = [] if target.startswith("/") else reached
            ahead += target.split("/")[::-1]
    return "/".join((root, *reached))


def make_folders(place: str, owner: Owner | None, mode: int = 0o755) -> None:
    """`place` is resolved. Only the folders that are new get the owner and the mode."""
    if os.path.lexists(place):
        if not _is_folder(place):
            raise _error(errno.ENOTDIR, place)
        return
    make_folders(os.path.dirname(place), owner, mode)
    os.mkdir(place)
    os.chmod(place, mode)
    if owner:
        os.chown(place, *owner)


def copy(step: Copy, source_root: str, root: str, owner: Owner | None, room: Room) -> None:
    folder_mode = int(step.mode, 8) & 0o777 if step.mode.isdigit() else 0o755
    for path in _matching(source_root, step.pattern):
        source = resolve(source_root, path)
        status, copier = os.lstat(source), _Copier(owner, step.mode, room)
        make_folders(resolve(root, os.path.dirname(step.destination)), owner, folder_mode)
        target = resolve(root, step.destination)
        if stat.S_ISDIR(status.st_mode):  # Only its content is copied.
            make_folders(target, owner, folder_mode)
            copier.copy_content(source, target)
            os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))
            continue
        if _is_folder(target):
            target = f"{target}/{os.path.basename(path)}"
        make_folders(os.path.dirname(target), owner, folder_mode)
        copier.copy(source, target)


def changed_mode(mode: int, change: str) -> int:
    """The permissions of a file whose `st_mode` is `mode`, after `--chmod=change`."""
    if change.isdigit():
        return int(change, 8)
    rights = _RIGHTS | {"X": 0o111 if stat.S_ISDIR(mode) or mode & 0o111 else 0}
    mode = stat.S_IMODE(mode)
    for classes, sign, letters in re.findall(r"([ugoa]*)([-+=])(\w*)", change):
        whose = _CLASSES["a"] if "a" in classes else sum(map(_CLASSES.__getitem__, {*classes}))
        whose, bits = whose or _CLASSES["a"], 0
        for letter in letters:
            bits |= rights[letter] & whose
        mode = mode & ~bits if sign == "-" else (mode & ~whose if sign == "=" else mode) | bits
    return mode


class _Copier:
    """This copies one source, and keeps the hard links within it."""

    def __init__(self, owner: Owner | None, mode: str, room: Room) -> None:
        self._owner, self._mode, self._room = owner, mode, room
        self._first_names: dict[tuple[int, int], str] = {}

    def copy_content(self, source: str, target: str) -> None:
        for name in sorted(os.listdir(source)):
            self.copy(f"{source}/{name}", f"{target}/{name}")

    def copy(self, source: str, target: str) -> None:
        status = os.lstat(source)
        if stat.S_ISDIR(status.st_mode):
            make_folders(target, None)
            self.copy_content(source, target)
        else:
            with suppress(FileNotFoundError):
                os.unlink(target)
            self._make_file(source, target, status)
        os.lchown(target, *(self._owner or (status.st_uid, status.st_gid)))
        if not stat.S_ISLNK(status.st_mode):
            os.chmod(target, changed_mode(status.st_mode, self._mode))
        os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns), follow_symlinks=False)
        for name in os.listxattr(source, follow_symlinks=False):
            with suppress(OSError):  # Docker goes on too.
                value = os.getxattr(source, name, follow_symlinks=False)
                os.setxattr(target, name, value, follow_symlinks=False)

    def _make_file(self, source: str, target: str, status: os.stat_result) -> None:
        if stat.S_ISLNK(status.st_mode):
            os.symlink(os.readlink(source), target)
        elif stat.S_ISSOCK(status.st_mode):
            os.mknod(target)
        elif not stat.S_ISREG(status.st_mode):
            os.mknod(target, status.st_mode, status.st_rdev)
        elif (first := self._first_names.get((status.st_dev, status.st_ino))) is not None:
            os.link(first, target, follow_symlinks=False)
        else:
            self._room.take(status.st_size)
            shutil.copyfile(source, target)
            if status.st_nlink > 1:
                self._first_names[status.st_dev, status.st_ino] = target


def _matching(root: str, pattern: str) -> list[str]:
    """Links are followed up to the first part that has a wildcard, and not from there on."""

    def below(folder: str, part: str, *rest: str) -> Iterator[str]:
        for name in sorted(os.listdir(folder)):
            if matches(name, part) and not rest:
                yield f"{folder}/{name}".removeprefix(root)
            elif matches(name, part) and _is_folder(f"{folder}/{name}"):
                yield from below(f"{folder}/{name}", *rest)

    parts = pattern.split("/")
    first = next((number for number, part in enumerate(parts) if is_pattern(part)), None)
    if first is None:
        return [pattern]
    return [*below(resolve(root, "/".join(parts[:first])), *parts[first:])]


def _is_folder(place: str) -> bool:
    return not os.path.islink(place) and os.path.isdir(place)


def _error(code: int, place: str) -> OSError:
    return OSError(code, os.strerror(code), place)
