"""The supervisor lets two sandboxes share what one of them wrote, and copies none of it.

The files of its upper folder become a frozen layer. Each sandbox then gets a new overlay with that
layer below an empty upper folder. The old overlays live on, read-only, while a process has them.
"""

import os
import stat
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from terminalbench.sandbox import changes, files
from terminalbench.sandbox.native import linux, rootfs
from terminalbench.sandbox.native.root_switch import mounts_on_root, switch_root

_MAX_LAYERS = 200
"""Their names must fit one page of mount options."""


class Running(NamedTuple):
    """This is a running sandbox, by its folder and its first process."""

    directory: str
    pid: int


def share(source: Running, copy: Running, image: Sequence[str], others: Mapping[str, str]) -> bool:
    """Give `copy` the files of `source`. False, with nothing changed, if that would not be exact.

    `others` are the folders that `source` has outside its overlay.
    """
    own, mounts = rootfs.own_files(source.directory), mounts_on_root(source.pid)
    upper, root = f"{source.directory}/upper", f"{source.directory}/root"
    if (
        len(own.frozen) + len(image) >= _MAX_LAYERS
        or mounts != mounts_on_root(copy.pid)
        or changes.any_changed(others, own.baseline("start"))
        or _has_hard_links(upper)
    ):
        return False
    shared = f"{os.path.dirname(source.directory)}/shared"
    os.makedirs(shared, exist_ok=True)
    names, folder = os.listdir(upper), tempfile.mkdtemp(dir=shared)
    own.hold([folder])
    os.mkdir(layer := f"{folder}/layer")
    frozen = (layer, *own.frozen) if names else own.frozen
    switched = {f"{folder}/copy": copy, **({f"{folder}/source": source} if names else {})}
    try:
        for place in switched:
            rootfs.mount_overlay(place, (*frozen, *image), "redirect_dir=on")
            _copy_access(upper, f"{place}/upper")
        if names:
            linux.set_read_only(root, True)
    except OSError:
        for place in switched:
            with suppress(OSError):
                linux.unmount(f"{place}/root")
        return False

    # The upper folder itself would not do: the kernel knows that the old overlay still has it.
    for name in names:
        before = changes.signature(os.lstat(f"{upper}/{name}"))
        os.rename(f"{upper}/{name}", f"{layer}/{name}")
        for baseline in own.baselines.values():
            if baseline.get(name) == before:
                baseline[name] = changes.signature(os.lstat(f"{layer}/{name}"))
    own.frozen, its = frozen, rootfs.own_files(copy.directory)
    its.frozen = frozen
    its.baselines = {
        moment: changes.merged(baseline, its.baseline(moment), others)
        for moment, baseline in own.baselines.items()
    }
    its.hold([folder, *own.held])
    linux.set_read_only(f"{copy.directory}/root", True)
    for place, (directory, pid) in reversed(switched.items()):
        switch_root(pid, f"{place}/root", mounts)
        linux.unmount(f"{directory}/root")
        linux.move(f"{place}/root", f"{directory}/root")
        for name in ("upper", "work"):
            os.rename(f"{directory}/{name}", f"{place}/old-{name}")
            os.rename(f"{place}/{name}", f"{directory}/{name}")
    return True


def _has_hard_links(upper: str) -> bool:
    """An overlay parts the names of a lower file when one of them is written."""
    return any(
        one.st_nlink > 1 and not stat.S_ISDIR(one.st_mode) and not changes.is_whiteout(one)
        for one in (found.status for found in files.walk_path(upper))
    )


def _copy_access(source: str, target: str) -> None:
    status = os.stat(source)
    os.chown(target, status.st_uid, status.st_gid)
    os.chmod(target, stat.S_IMODE(status.st_mode))
