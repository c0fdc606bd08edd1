"""The supervisor gives a running container another root file system, under the same mounts."""

import os
import re
from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

from terminalbench.sandbox.files import closing
from terminalbench.sandbox.native import linux

_ESCAPED = re.compile(rb"\\([0-7]{3})")


class Mount(NamedTuple):
    """This is a mount whose mount point lies on a container's root file system."""

    path: str
    is_of_root: bool
    """It shows that same folder, and only keeps it from being renamed."""


def mounts_on_root(pid: int) -> list[Mount]:
    """Parents come first."""
    with open(f"/proc/{pid}/mountinfo", "rb") as table:
        rows = [line.split(b" ", 5)[:5] for line in table]
    device = next(device for _, _, device, _, path in rows if path == b"/")
    of_root = {number for number, _, its, _, _ in rows if its == device}
    return sorted(
        Mount(os.fsdecode(_ESCAPED.sub(lambda m: bytes([int(m[1], 8)]), path)), its == device)
        for _, parent, its, _, path in rows
        if parent in of_root and path != b"/"
    )


def switch_root(pid: int, root: str, mounts: Sequence[Mount]) -> None:
    """A working directory or open file stays on the old root, until its process leaves it."""
    with ExitStack() as stack:

        def held(descriptor: int) -> int:
            return stack.enter_context(closing(descriptor))

        ours, theirs = (held(os.open(f"/proc/{p}/ns/mnt", os.O_RDONLY)) for p in (1, pid))
        old, source = held(os.open(f"/proc/{pid}/root", os.O_PATH)), held(os.open(root, os.O_PATH))
        new = held(linux.clone_mount(source))
        moved = [
            held(linux.clone_mount(held(linux.open_in_root(source, mount.path, os.O_PATH))))
            if mount.is_of_root
            else held(linux.open_in_root(old, mount.path, os.O_PATH))
            for mount in mounts
        ]
        # In there, paths lead to the agent's files: so nothing may be imported or opened by name.
        linux.enter_mounts(theirs)
        stack.callback(linux.enter_mounts, ours)
        linux.attach_mount(new, old)
        for mount, descriptor in zip(mounts, moved, strict=True):
            linux.attach_mount(descriptor, held(linux.open_in_root(new, mount.path, os.O_PATH)))
        linux.pivot_root(new)
