"""These functions find what changed in an overlay's upper layer, or in a plain directory."""

import os
import stat
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice, starmap
from operator import itemgetter
from typing import IO

from terminalbench.sandbox.files import MAX_DEPTH, FoundFile, closing, walk_path
from terminalbench.sandbox.protocol import (
    AGENT_HOME,
    MAX_CHANGES,
    SCRATCH_PREFIX,
    SHARED_MEMORY,
    Change,
    ChangeKind,
    Changes,
)
from terminalbench.sandbox.tar_writer import TarWriter

Baseline = dict[str, tuple[int, int, int]]


def take_baseline(root: Iterator[FoundFile], mounts: Mapping[str, str]) -> Baseline:
    return {found.path: signature(found.status) for found in _everything(root, mounts)}


def any_changed(mounts: Mapping[str, str], baseline: Baseline) -> bool:
    return take_baseline(iter(()), mounts) != _within(baseline, mounts)


def merged(of_root: Baseline, of_mounts: Baseline, mounts: Mapping[str, str]) -> Baseline:
    """A baseline that has what lies in `mounts` from the second, and the rest from the first."""
    stale = _within(of_root, mounts)
    return {p: s for p, s in of_root.items() if p not in stale} | _within(of_mounts, mounts)


def find_changes(
    root: Iterator[FoundFile],
    mounts: Mapping[str, str],
    baseline: Baseline,
    layers: Sequence[str],
    archive: IO[bytes],
    limit: int,
) -> Changes:
    """List the changes since `baseline`, and write up to `limit` bytes of them to `archive`.

    `root` walks an upper folder above `layers`, or a plain one. `mounts` has the other folders
    and files that the sandbox sees, by their paths in it.
    """
    changes: list[tuple[str, ChangeKind]] = []
    unseen = set(baseline)
    holders = {"": layers}  # For each folder that was there before, the layers that have it.
    archived = complete = True
    everything, tar = _everything(root, mounts), TarWriter(archive, limit)
    holders |= {path[1:]: () for path in mounts}
    for found in islice(everything, MAX_CHANGES + len(baseline)):
        path, status, name = found.path, found.status, f"/{found.path}"
        unseen.discard(path)
        above = holders.get(path.rpartition("/")[0])
        is_folder, existed = stat.S_ISDIR(status.st_mode), False
        complete &= not is_folder or path.count("/") < MAX_DEPTH
        if above is not None or name in mounts:
            below, before = _showing(above or (), path), baseline.get(path)
            existed, is_same = bool(below or before), before == signature(status)
            hides = is_folder and bool(below) and (found.hides_below or is_opaque(found.place))
            if hides and not is_same:
                changes.append((name, "deleted"))
                existed = False
            if is_folder and existed:
                holders[path] = () if hides else below
            if is_same:
                continue
        if is_whiteout(status):
            changes += [(name, "deleted")] * existed
            continue
        if not (existed and is_folder):
            changes.append((name, "modified" if existed else "added"))
        try:
            archived = archived and tar.add(found)
        except OSError:  # A running process removed or shortened it, or the disk is full.
            archived = False
    try:
        tar.end()
    except OSError:
        archived = False
    complete &= next(everything, None) is None
    if complete:
        changes += ((f"/{path}", "deleted") for path in unseen)
    changes.sort(key=itemgetter(0))
    return Changes(tuple(starmap(Change, changes)), complete, archived and complete)


def _everything(root: Iterator[FoundFile], mounts: Mapping[str, str]) -> Iterator[FoundFile]:
    ours = (f"{AGENT_HOME[1:]}/", f"{SHARED_MEMORY[1:]}/{SCRATCH_PREFIX}")
    single = {path[1:]: source for path, source in mounts.items() if os.path.isfile(source)}
    for path, source in {"": "", **mounts}.items():
        if path[1:] in single:
            above, name = os.path.split(source)
            with closing(os.open(above, os.O_RDONLY | os.O_DIRECTORY)) as folder:
                yield FoundFile(path=path[1:], folder=folder, name=name, status=os.stat(source))
            continue
        for found in walk_path(source, f"{path[1:]}/") if path else root:
            if not f"{found.path}/".startswith(ours) and found.path not in single:
                yield found


def _within(baseline: Baseline, mounts: Mapping[str, str]) -> Baseline:
    folders = tuple(f"{path[1:]}/" for path in mounts)
    return {path: stamp for path, stamp in baseline.items() if path.startswith(folders)}


def signature(status: os.stat_result) -> tuple[int, int, int]:
    # Unlike the modification time, the change time cannot be set back.
    return status.st_ino, status.st_size, status.st_ctime_ns


def _showing(layers: Sequence[str], path: str) -> list[str]:
    """The layers that have `path`, down to the first that hides it in the rest."""
    showing = []
    for layer in layers:
        try:
            status = os.lstat(f"{layer}/{path}")
        except OSError:
            continue
        if is_whiteout(status):
            break
        showing.append(layer)
        if not stat.S_ISDIR(status.st_mode) or is_opaque(f"{layer}/{path}"):
            break
    return showing


def is_whiteout(status: os.stat_result) -> bool:
    return stat.S_ISCHR(status.st_mode) and status.st_rdev == 0


def is_opaque(path: str) -> bool:
    """Whether an overlay's folder was removed and made anew, which hides the layers below."""
    for attribute in ("trusted.overlay.opaque", "user.overlay.opaque"):
        with suppress(OSError):
            return os.getxattr(path, attribute, follow_symlinks=False) == b"y"
    return False
