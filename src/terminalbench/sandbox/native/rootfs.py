"""The supervisor makes, reads and removes a sandbox's folder and root file system here.

root/           the overlay: the image's layers below, any of `sharing` next, and `upper/` above
shm/            /dev/shm, shared by the agent and the verifier
image-tests/    what the image itself has in the tests' folder
<container>/    crun's bundle for one container; a verifier's also holds its private folders
"""

import glob
import hashlib
import os
import posixpath
import shutil
import stat
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Literal

from terminalbench.sandbox import changes, files
from terminalbench.sandbox.files import closing
from terminalbench.sandbox.native import children, linux, views
from terminalbench.sandbox.native.cgroups import remove_groups
from terminalbench.sandbox.native.layer_walk import walk_layers
from terminalbench.sandbox.protocol import (
    SHARED_MEMORY,
    Changes,
    Download,
    Load,
    Stamp,
)
from terminalbench.sandbox.usage import FILE_BYTES, FIND_FORMAT, MAX_FILE, DiskUsage, parse_load
from terminalbench.tasks.tree import Entry, Tree

_MAX_ACCOUNT_FILE = 2**20
_SHM_SIZE = "64m"  # Docker's default.
_ARCHIVE_BUFFER = 2**18
_TMPFS_FLAGS = {
    linux.MS_RDONLY: ("ro", "rw", False),
    linux.MS_NOEXEC: ("noexec", "exec", True),
    linux.MS_NOSUID: ("nosuid", "suid", True),
}
"""The options that turn each on and off, and whether Docker has it on unless told."""
_holders: Counter[str] = Counter()
_holding = threading.Lock()

Moment = Literal["start", "mark"]
"""Changes are counted from one of these. Only a sandbox with an entrypoint has the first."""


@dataclass
class OwnFiles:
    """This is what the supervisor knows of the files that a sandbox has beyond its image."""

    baselines: dict[Moment, changes.Baseline] = field(default_factory=lambda: {"mark": {}})
    frozen: tuple[str, ...] = ()
    """The layers that it shares with its forks, topmost first."""
    held: set[str] = field(default_factory=set)
    """Each of these folders is removed with the last sandbox that holds it."""

    def baseline(self, moment: Moment) -> changes.Baseline:
        return self.baselines.get(moment, self.baselines["mark"])

    def hold(self, folders: Iterable[str]) -> None:
        with _holding:
            _holders.update(new := set(folders) - self.held)
            self.held |= new

    def release(self) -> list[str]:
        with _holding:
            _holders.subtract(self.held)
            unheld = [folder for folder in self.held if not _holders[folder]]
            for folder in unheld:
                del _holders[folder]
        return unheld


_own_files: dict[str, OwnFiles] = {}


def own_files(directory: str) -> OwnFiles:
    return _own_files.setdefault(directory, OwnFiles())


def mount(
    directory: str,
    layers: Sequence[str],
    read_only: Mapping[str, str],
    borrowed: Sequence[str],
    rootless: bool,
) -> dict[str, str]:
    """`layers` is topmost first. Returns `read_only` with a stand-in for each of its sources."""
    mount_overlay(directory, layers, "userxattr" if rootless else "redirect_dir=off")
    mount_tmpfs(f"{directory}/shm", [f"size={_SHM_SIZE}"])
    return views.read_only_views(read_only, borrowed, rootless)


def mount_overlay(directory: str, layers: Sequence[str], option: str) -> None:
    for name in ("", "/upper", "/work", "/root"):
        os.mkdir(directory + name)
    # The options fit one page and have no quoting, so folders are named by descriptor.
    folders = [
        os.open(path, os.O_PATH) for path in (f"{directory}/upper", f"{directory}/work", *layers)
    ]
    try:
        upper, work, *lower = (f"/proc/1/fd/{folder}" for folder in folders)
        # Without `volatile`, unmounting would flush the whole disk.
        options = f"lowerdir={':'.join(lower)},upperdir={upper},workdir={work},volatile"
        options += f",{option}" + ",metacopy=off,index=off" * (option != "userxattr")
        linux.mount("overlay", f"{directory}/root", linux.MS_NODEV, options)
    finally:
        for folder in folders:
            os.close(folder)


def mount_tmpfs(path: str, options: Sequence[str]) -> None:
    """Made here and not by crun, so that the agent and the verifier get the same one."""
    os.mkdir(path)
    flags = linux.MS_NODEV
    for flag, (on, off, is_usual) in _TMPFS_FLAGS.items():
        said = [option == on for option in options if option in (on, off)]
        flags |= flag if [is_usual, *said][-1] else 0
    linux.mount("tmpfs", path, flags, ",".join(option for option in options if "=" in option))


def mount_tmpfs_for(root: str, target: str, path: str, options: Sequence[str]) -> None:
    """As in Docker, it has the mode of a folder that the image has at `target`, unless told."""
    how = os.O_PATH | os.O_DIRECTORY
    with (
        _opened(root) as top,
        suppress(OSError),
        closing(linux.open_in_root(top, target, how)) as folder,
    ):
        options = [f"mode={stat.S_IMODE(os.fstat(folder).st_mode):o}", *options]
    mount_tmpfs(path, options)


def populate(
    directory: str,
    pinned: Sequence[str],
    scratch: Sequence[str],
    volumes: Sequence[str],
    system_files: Tree,
    task_files: Mapping[str, Tree],
    owner: tuple[int, int],
) -> None:
    """Put in place all that must be there before the first process starts."""
    root = f"{directory}/root"
    with _opened(root) as top:
        # Real folders, since crun will follow these paths from outside.
        files.write_tree(top, Tree(tuple(Entry(path[1:], None, 0o777) for path in pinned)), None)
        files.write_tree(top, system_files, None)
        for path in volumes:  # One that the image lacks is root's, as in Docker.
            os.close(_make_folder(top, path, None))
        for path in scratch:
            with closing(_make_folder(top, path, None)) as folder:
                os.fchmod(folder, stat.S_IMODE(os.fstat(folder).st_mode) | 0o777)
    for path, tree in task_files.items():
        upload(root, tree, path, owner)
    if pinned and os.listdir(root + pinned[0]):
        shutil.copytree(root + pinned[0], f"{directory}/image-tests", symlinks=True)


def make_volume(folder: str, tree: Tree, mode: int) -> None:
    os.mkdir(folder)
    os.chmod(folder, mode)
    with _opened(folder) as top:
        files.write_tree(top, tree, None)


def fill_volume(folder: str, root: str, path: str) -> None:
    """As in Docker, an empty volume gets the image's files at its mount point, and their owners."""
    with _opened(root) as top:
        try:
            source = linux.open_in_root(top, path, os.O_PATH | os.O_DIRECTORY)
        except (FileNotFoundError, NotADirectoryError):
            return
    with closing(source):
        argv = ["cp", "-a", "--", f"/proc/1/fd/{source}/.", folder]
        if not os.listdir(folder) and children.wait(children.spawn(argv, os.environ)):
            raise OSError(f"the image's {path} cannot be copied to its volume")


def mount_part(volume: str, path: str, target: str) -> None:
    """Mount a path of a volume before any service runs, and could put a link in its place."""
    with _opened(volume) as top:
        try:
            part = linux.open_in_root(top, path, os.O_PATH)
        except FileNotFoundError:
            part = _make_folder(top, f"/{path}", None)
    with closing(part):
        views.make_mount_point(source := f"/proc/1/fd/{part}", target)
        linux.bind(source, target)


def make_private_folders(directory: str, bundle: str, tests: Tree, owner: tuple[int, int]) -> None:
    os.makedirs(f"{bundle}/rewards")
    os.chmod(f"{bundle}/rewards", 0o777)
    if os.path.exists(f"{directory}/image-tests"):
        shutil.copytree(f"{directory}/image-tests", f"{bundle}/tests", symlinks=True)
    with _opened(bundle) as top, closing(files.enter(top, "tests", owner)) as folder:
        files.write_tree(folder, tests, owner)


def upload(root: str, tree: Tree, path: str, owner: tuple[int, int]) -> None:
    with _opened(root) as top, closing(_make_folder(top, path, owner)) as folder:
        files.write_tree(folder, tree, owner)


def download(root: str, path: str, limit: int) -> Download | None:
    with _opened(root) as top:
        try:
            # O_PATH names the thing without opening it, which a FIFO or a device would notice.
            target = linux.open_in_root(top, path, os.O_PATH)
        except OSError:
            return None
    with closing(target), suppress(PermissionError):
        mode, itself = os.fstat(target).st_mode, f"/proc/1/fd/{target}"
        if stat.S_ISDIR(mode):
            with _opened(itself) as folder:
                return files.read_folder(folder, limit)
        if stat.S_ISREG(mode):
            with open(itself, "rb") as file:
                return files.read_file(file, posixpath.basename(path), limit)
    return None


def account_files(root: str) -> list[str]:
    found = (download(root, path, _MAX_ACCOUNT_FILE) for path in ("/etc/passwd", "/etc/group"))
    return [file.text() if file else "" for file in found]


def original(layers: Sequence[str], path: str, limit: int) -> bytes | None:
    found = next(filter(None, (download(layer, path, limit) for layer in layers)), None)
    return found.whole_file() if found else None


def load(root: str, usage_files: Sequence[str]) -> Load:
    texts = {}
    threads = _of_each_process(root, "task")
    inside = [f"{thread}/{name}" for thread in threads for name in ("stat", "schedstat")]
    for prefix, paths in ((root, inside), ("", ("/proc/stat", *usage_files))):
        for path in paths:
            with suppress(OSError), closing(os.open(prefix + path, os.O_RDONLY)) as file:
                texts[path] = os.read(file, MAX_FILE).decode(errors="replace")
    return parse_load(texts)


def take_baseline(directory: str, mounts: Mapping[str, str], moment: Moment) -> None:
    own_files(directory).baselines[moment] = changes.take_baseline(_written(directory), mounts)


def find_changes(
    directory: str,
    mounts: Mapping[str, str],
    layers: Sequence[str],
    since: Moment,
    limit: int,
    sink: int,
) -> Changes:
    with open(sink, "wb", _ARCHIVE_BUFFER, closefd=False) as archive:
        baseline = own_files(directory).baseline(since)
        return changes.find_changes(_written(directory), mounts, baseline, layers, archive, limit)


def stamps(directory: str, paths: Sequence[str], read: bool) -> dict[str, Stamp]:
    """The tests' view is made from this mount later. The agent's was made before, and is left."""
    linux.record_every_access(f"{directory}/root")
    found = {}
    with _opened(f"{directory}/root") as top:
        for path in paths:
            above, name = posixpath.split(path)
            with suppress(OSError), closing(linux.open_in_root(top, above, os.O_PATH)) as folder:
                found[path] = files.stamp(folder, name, read=read)
    return found


def stored_bytes(directory: str, root: str, find: Sequence[str]) -> int:
    """`root` is the running sandbox's. Unlike `walk`, `find` copes with any depth."""
    usage = DiskUsage()
    children.stream([*find, directory, "-xdev", "-printf", FIND_FORMAT], usage)
    deleted = {}
    for path in _of_each_process(root, "fd"):
        with suppress(OSError):
            status = os.stat(link := root + path)
            in_memory = os.readlink(link).startswith(("/memfd:", f"{SHARED_MEMORY}/"))
            if stat.S_ISREG(status.st_mode) and not status.st_nlink and not in_memory:
                deleted[status.st_dev, status.st_ino] = status.st_blocks * 512
    stored = usage.bytes
    if own_files(directory).frozen:  # Of those layers, only what it can still see counts.
        sizes = (found.status.st_blocks * 512 for found in _written(directory))
        stored = max(stored, sum(max(size, FILE_BYTES) for size in sizes))
    return stored + sum(deleted.values())


def listing_digest(layers: Sequence[str], find: Sequence[str]) -> str:
    """It stays the same when a cache is copied with its times."""
    digest = hashlib.sha256()
    for layer in layers:
        listing = bytearray()
        shapes = ("-type", "f", "-printf", "%P %m %s %Ts\\0", "-o", "-printf", "%P %y %l\\0")
        children.stream([*find, f"{layer}/", *shapes], listing.extend)
        digest.update(b"\0".join(sorted(listing.split(b"\0"))))
    return digest.hexdigest()


def remove(directory: str, cgroup_folders: list[str], containers: list[str]) -> None:
    shared = _own_files.pop(directory, OwnFiles()).release()
    for path in glob.glob(f"{glob.escape(directory)}/*"):
        with suppress(OSError):  # Most are no mount points.
            linux.unmount(path)
    remove_groups(cgroup_folders, containers)
    states = [f"{os.path.dirname(directory)}/crun/{name}" for name in containers]
    children.wait(children.spawn(["rm", "-rf", "--", directory, *states, *shared], os.environ))


def _of_each_process(root: str, folder: str) -> Iterator[str]:
    """These are the paths /proc/PID/`folder`/*, as the sandbox names them."""
    with suppress(OSError):  # The sandbox, or one process, may have ended.
        for pid in filter(str.isdigit, os.listdir(f"{root}/proc")):
            with suppress(OSError):
                inside = f"/proc/{pid}/{folder}"
                yield from (f"{inside}/{name}" for name in os.listdir(root + inside))


def _written(directory: str) -> Iterator[files.FoundFile]:
    upper, frozen = f"{directory}/upper", own_files(directory).frozen
    return walk_layers([upper, *frozen], f"{directory}/root") if frozen else files.walk_path(upper)


@contextmanager
def _opened(path: str) -> Iterator[int]:
    with closing(os.open(path, os.O_RDONLY | os.O_DIRECTORY)) as folder:
        yield folder


def _make_folder(top: int, path: str, owner: tuple[int, int] | None) -> int:
    """Open `path`, following the image's links, and make whatever part of it is missing."""
    path = posixpath.normpath(path)
    with suppress(OSError):
        return linux.open_in_root(top, path, os.O_RDONLY | os.O_DIRECTORY)
    above, name = posixpath.split(path)
    if not name:
        raise FileNotFoundError("The sandbox's root is gone")
    with closing(_make_folder(top, above, None)) as parent:
        return files.enter(parent, name, owner)
