"""Read-only stand-ins for the folders of this machine that sandboxes see. Runs in the keeper."""

import os
import stat
import threading
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor

from terminalbench.sandbox.native import linux

_NOBODY = 65534
_views: dict[str, str] = {}
_lock = threading.Lock()


def read_only_views(sources: Mapping[str, str], public: Collection[str]) -> dict[str, str]:
    """Each folder's stand-in, which is read-only throughout. Not every crun can make that.

    Of the folders in `public`, it shows only what any user of the machine may read.
    """
    with _lock:
        for source in set(sources.values()) - set(_views):
            view = _new_folder()
            if source in public:
                _mount_public(source, view)
            else:
                linux.bind_read_only(source, view)
            _views[source] = view
    return {path: _views[source] for path, source in sources.items()}


def _mount_public(source: str, view: str) -> None:
    """An overlay reads its layers with the rights of whoever mounted it, so nobody does."""
    with open("/proc/self/mounts") as table:
        has_mounts = any(line.split()[1].startswith(f"{source}/") for line in table)
    if not has_mounts:  # An overlay would leave them out.
        try:
            with ThreadPoolExecutor(1) as thread:
                thread.submit(_mount_as_nobody, source, _new_folder(), view).result()
        except OSError:  # This namespace has no other user, or the file system takes no overlay.
            pass
        else:
            return
    linux.bind_read_only(source, view)
    _cover_private(view, _new_folder())


def _mount_as_nobody(source: str, empty: str, view: str) -> None:
    """The calling thread keeps those rights, so it must be one that then ends."""
    # By descriptor, since nobody may enter the cache.
    folders = [os.open(path, os.O_PATH) for path in (source, empty, view)]
    try:
        top, below, target = (f"/proc/thread-self/fd/{folder}" for folder in folders)
        linux.access_files_as(_NOBODY)
        flags = linux.MS_RDONLY | linux.MS_NOSUID | linux.MS_NODEV
        linux.mount("overlay", target, flags, f"lowerdir={top}:{below}")
    finally:
        for folder in folders:
            os.close(folder)


def _cover_private(folder: str, empty: str) -> None:
    """This reads the whole tree, which takes a second or so."""
    try:
        entries = list(os.scandir(folder))
    except OSError:
        return
    for entry in entries:
        try:
            mode = entry.stat(follow_symlinks=False).st_mode
        except OSError:
            continue
        needed = stat.S_IROTH | (stat.S_IXOTH if stat.S_ISDIR(mode) else 0)
        if mode & needed != needed:
            linux.bind_read_only(empty if stat.S_ISDIR(mode) else os.devnull, entry.path)
        elif stat.S_ISDIR(mode):
            _cover_private(entry.path, empty)


def _new_folder() -> str:
    os.mkdir(path := os.path.abspath(f"view-{os.urandom(4).hex()}"))
    return path
