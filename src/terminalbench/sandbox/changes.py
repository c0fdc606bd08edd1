"""These functions find what changed in an overlay's upper layer, or in a plain directory."""

import os
import stat
import tarfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from itertools import islice
from typing import IO

from terminalbench.sandbox.files import MAX_DEPTH, FoundFile, closing, walk_path
from terminalbench.sandbox.protocol import (
    AGENT_HOME,
    MAX_CHANGES,
    SCRATCH_PREFIX,
    SHARED_MEMORY,
    Change,
    Changes,
)

Baseline = dict[str, tuple[int, int, int]]

_TAR_BLOCK = 512
_TYPES = {
    stat.S_IFREG: tarfile.REGTYPE,
    stat.S_IFDIR: tarfile.DIRTYPE,
    stat.S_IFLNK: tarfile.SYMTYPE,
    stat.S_IFIFO: tarfile.FIFOTYPE,
    stat.S_IFCHR: tarfile.CHRTYPE,
    stat.S_IFBLK: tarfile.BLKTYPE,
}
_NOT_THE_FILES_OWN = ("trusted.", "user.overlay.", "security.selinux")
_KEEP_ATIME = getattr(os, "O_NOATIME", 0)  # The tests may look at a file's access time.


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
    changes: list[Change] = []
    unseen = set(baseline)
    holders = {"": layers}  # For each folder, the layers that have it.
    renewed: set[str] = set()  # These folders, and all in them, count as added.
    first_names: dict[tuple[int, int], str] = {}
    archived = complete = True
    everything = _everything(root, mounts)
    with tarfile.TarFile(fileobj=archive, mode="w", copybufsize=2**20) as tar:
        for found in islice(everything, MAX_CHANGES + len(baseline)):
            unseen.discard(found.path)
            mode, parent = found.status.st_mode, found.path.rpartition("/")[0]
            below = _showing(holders.get(parent, ()), found.path)
            before = None if parent in renewed else baseline.get(found.path)
            existed = bool(below or before)
            if stat.S_ISDIR(mode):
                complete &= found.path.count("/") < MAX_DEPTH
                hides = bool(below) and (found.hides_below or _is_opaque(_place(found)))
                holders[found.path] = () if hides else below
                if hides and before != signature(found.status):
                    changes.append(Change("/" + found.path, "deleted"))
                    existed, before = False, None
                if not existed:
                    renewed.add(found.path)
            if before == signature(found.status):
                continue
            if is_whiteout(found.status):
                changes += [Change("/" + found.path, "deleted")] * existed
                continue
            if not (existed and stat.S_ISDIR(mode)):
                changes.append(Change("/" + found.path, "modified" if existed else "added"))
            try:
                archived = archived and _archive(found, tar, first_names, limit)
            except OSError:  # A running process removed or shortened it, or the disk is full.
                archived = False
    complete &= next(everything, None) is None
    if complete:
        changes += (Change("/" + path, "deleted") for path in unseen)
    changes.sort(key=lambda change: change.path)
    return Changes(tuple(changes), complete, archived and complete)


def _archive(
    found: FoundFile, tar: tarfile.TarFile, first_names: dict[tuple[int, int], str], limit: int
) -> bool:
    """Add the file unless it is over the limit. A socket is left out: it ends with its process."""
    status = found.status
    if (kind := _TYPES.get(stat.S_IFMT(status.st_mode))) is None:
        return True
    info = tarfile.TarInfo(found.path)
    info.type, info.mode = kind, stat.S_IMODE(status.st_mode)
    info.uid, info.gid = status.st_uid, status.st_gid
    info.pax_headers = {"mtime": _decimal(status.st_mtime_ns), **_attributes(found)}
    if status.st_nlink > 1 and not info.isdir():
        first = first_names.setdefault((status.st_dev, status.st_ino), found.path)
        if first != found.path:
            info.type, info.linkname = tarfile.LNKTYPE, first
    if info.issym():
        info.linkname = found.link()
    elif info.ischr() or info.isblk():
        info.devmajor, info.devminor = os.major(status.st_rdev), os.minor(status.st_rdev)
    elif info.isreg():
        info.size = status.st_size
    if tar.offset + _TAR_BLOCK + info.size > limit:
        return False
    with found.open(_KEEP_ATIME) if info.isreg() else nullcontext() as content:
        tar.addfile(info, content)
    return True


def _decimal(nanoseconds: int) -> str:
    whole, fraction = divmod(abs(nanoseconds), 10**9)
    return f"{'-' * (nanoseconds < 0)}{whole}.{fraction:09}"


def _attributes(found: FoundFile) -> dict[str, str]:
    """Its extended attributes, which hold its ACLs and capabilities too, as tar's headers."""
    headers = {}
    with suppress(OSError, AttributeError):  # Not every file system has them, nor has macOS.
        for name in os.listxattr(place := _place(found), follow_symlinks=False):
            if not name.startswith(_NOT_THE_FILES_OWN):
                key = name.replace("%", "%25").replace("=", "%3D")
                value = os.getxattr(place, name, follow_symlinks=False)
                headers[f"SCHILY.xattr.{key}"] = os.fsdecode(value)
    return headers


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
        if not stat.S_ISDIR(status.st_mode) or _is_opaque(f"{layer}/{path}"):
            break
    return showing


def is_whiteout(status: os.stat_result) -> bool:
    return stat.S_ISCHR(status.st_mode) and status.st_rdev == 0


def _place(found: FoundFile) -> str:
    return f"/proc/self/fd/{found.folder}/{found.name}"


def _is_opaque(path: str) -> bool:
    """Whether an overlay's folder was removed and made anew, which hides the layers below."""
    for attribute in ("trusted.overlay.opaque", "user.overlay.opaque"):
        with suppress(OSError):
            return os.getxattr(path, attribute, follow_symlinks=False) == b"y"
    return False
