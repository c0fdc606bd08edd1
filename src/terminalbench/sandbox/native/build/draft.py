"""The supervisor makes a layer as the upper folder of an overlay, which it then moves to the store.

A draft has the folder of a sandbox (see `rootfs`). Beside it lie the files that no layer may keep:

mount-points/   the overlay's topmost lower layer, so that crun has none to make in the upper one
etc/            /etc/hosts and /etc/resolv.conf, as commands see them
pipes/          a here-document that is a program
"""

import errno
import os
import stat
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from terminalbench.sandbox import files
from terminalbench.sandbox.native import children, crun, linux, rootfs
from terminalbench.sandbox.native.build import copying
from terminalbench.sandbox.native.build.steps import Copy, FileSystem, Layers, MakeFolder, Run, Step
from terminalbench.sandbox.native.children import Child
from terminalbench.sandbox.users import User, resolve_user
from terminalbench.tasks.tree import Entry, Tree

_NETWORK_FILES = ("etc/hosts", "etc/resolv.conf")
_MOUNT_POINTS = Tree(
    (
        *(Entry(path, None, 0o755) for path in ("dev", "proc", "sys")),
        *(Entry(path, b"") for path in _NETWORK_FILES),
    )
)
_OF_THE_MACHINE = (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.ENOMEM, errno.EMFILE, errno.ENFILE)


class StepError(Exception):
    """The Dockerfile asks for what cannot be done."""


class Layer(NamedTuple):
    """This is a finished layer in the store."""

    name: str
    listing: str
    """The digest of its files' names, sizes, modes and times."""
    size: int


@dataclass(frozen=True)
class Draft:
    """This is a layer in the making. Its methods run in the supervisor."""

    directory: str
    rootless: bool

    def mount(self, below: Layers) -> None:
        rootfs.own_files(self.directory).hold([self._beside])
        _MOUNT_POINTS.write_to(Path(points := f"{self._beside}/mount-points"))
        # An overlay takes a folder's owner and mode from the topmost layer that has it.
        real = next((f"{layer}/etc" for layer in below if os.path.lexists(f"{layer}/etc")), None)
        if real and stat.S_ISDIR((status := os.lstat(real)).st_mode):
            os.chown(f"{points}/etc", status.st_uid, status.st_gid)
            os.chmod(f"{points}/etc", stat.S_IMODE(status.st_mode))
        rootfs.mount(self.directory, (points, *below), {}, (), self.rootless)

    def apply(self, step: Step, room: copying.Room) -> None:
        """Carry out a step that runs nothing. A source that is a stage has no steps left."""
        if isinstance(step, MakeFolder):
            with _explained(self._root):
                place = copying.resolve(self._root, step.path)
                copying.make_folders(place, self._owner(step.owner))
        elif isinstance(step, Copy):
            owner = self._owner(step.owner) or ((0, 0) if isinstance(step.source, Tree) else None)
            with self._opened(step.source) as source, _explained(self._root, source):
                copying.copy(step, source, self._root, owner, room)

    def prepare(self, step: Run, system_files: Tree) -> tuple[User, str, dict[str, str]]:
        """Gives the command's user, its working directory, and its mounts by where it sees them."""
        try:
            user = resolve_user(step.user, *rootfs.account_files(self._root))
        except LookupError as error:
            raise StepError(str(error)) from None
        with _explained(self._root):
            workdir = copying.resolve(self._root, step.workdir)
            copying.make_folders(workdir, (user.uid, user.gid))
        given = [entry for entry in system_files.entries if entry.path in _NETWORK_FILES]
        mounts = {f"/{entry.path}": f"{self._beside}/{entry.path}" for entry in given}
        if step.script is not None:
            text = step.script.encode(errors="surrogateescape")
            given.append(Entry(step.argv[-1].removeprefix("/dev/"), text, 0o755))
            mounts["/dev/pipes"] = f"{self._beside}/pipes"
        Tree(tuple(given)).write_to(Path(self._beside))
        return user, workdir.removeprefix(self._root) or "/", mounts

    def start(
        self, runtime: list[str], config: dict[str, Any], closes_devices: bool, *stdio: int
    ) -> Child | None:
        """Start its command. `closes_devices` if the control group admits only harmless ones."""
        if closes_devices and not self.rootless:
            linux.allow_devices(self._root)
        bundle = f"{self.directory}/{os.path.basename(self.directory)}"
        if child := crun.start(runtime, bundle, config, *stdio):
            os.symlink(f"/proc/{child.pid}/root", self._running)
        return child

    def stored_bytes(self, find: Sequence[str]) -> int:
        return rootfs.stored_bytes(self.directory, self._running, find)

    def commit(self, store: str, find: Sequence[str]) -> Layer | None:
        """Move what was written into a new folder of `store`. None if nothing was."""
        linux.unmount(self._root)
        if not (names := os.listdir(upper := f"{self.directory}/upper")):
            return None
        # The upper folder itself would not do: the kernel may not have let go of it yet.
        os.mkdir(made := f"{self.directory}/layer")
        for name in names:
            os.rename(f"{upper}/{name}", f"{made}/{name}")
        place = f"{store}/{os.urandom(12).hex()}"
        try:
            os.rename(made, place)
        except OSError:  # The user may keep the images on a file system of their own.
            if children.wait(children.spawn(["mv", "--", made, place], os.environ)):
                raise
        statuses = (found.status for found in files.walk_path(place))
        size = sum(status.st_size for status in statuses if stat.S_ISREG(status.st_mode))
        return Layer(os.path.basename(place), rootfs.listing_digest([place], find), size)

    @property
    def _root(self) -> str:
        return f"{self.directory}/root"

    @property
    def _running(self) -> str:
        """A link to the root that its command sees."""
        return f"{self._beside}/running"

    @property
    def _beside(self) -> str:
        return f"{self.directory}-files"

    @contextmanager
    def _opened(self, source: Tree | FileSystem) -> Iterator[str]:
        folder = tempfile.mkdtemp(dir=self._beside) + "/source"
        if isinstance(source, Tree):
            source.write_to(Path(folder))
            yield folder
        elif not source.base:
            os.mkdir(folder)
            yield folder
        else:
            option = "userxattr" if self.rootless else "redirect_dir=off"
            rootfs.mount_overlay(folder, source.base, option)
            try:
                yield f"{folder}/root"
            finally:
                linux.unmount(f"{folder}/root")

    def _owner(self, wanted: str) -> copying.Owner | None:
        """Unlike USER, a lone number is the group's too, and an unknown name stands for root."""
        if not wanted:
            return None
        user, _, group = wanted.partition(":")
        passwd, groups = rootfs.account_files(self._root)
        uid = gid = 0
        if user.isdecimal():
            uid = gid = int(user)
        elif user != "root":
            with suppress(LookupError):
                account = resolve_user(user, passwd, "")
                uid, gid = account.uid, account.gid
        if group:
            with suppress(LookupError):
                known = "root:x:0:" if group == "root" else groups
                gid = resolve_user(f"0:{group}", "", known).gid
        return uid, gid


def remove_store(store: str) -> None:
    if children.wait(children.spawn(["rm", "-rf", "--", store], os.environ)):
        raise OSError(f"{store} cannot be removed")


@contextmanager
def _explained(root: str, source: str | None = None) -> Iterator[None]:
    """Blame the Dockerfile, and name the path as it does."""
    try:
        yield
    except (RecursionError, OverflowError) as error:
        raise StepError(str(error)) from None
    except OSError as error:
        if error.errno in _OF_THE_MACHINE:
            raise
        path = str(error.filename2 or error.filename)
        if source and path.startswith(source):
            raise StepError(f"the source {path.removeprefix(source)}: {error.strerror}") from None
        raise StepError(f"{path.removeprefix(root)}: {error.strerror}") from None
