"""This carries a user's folder into a sandbox, and the agent's work back into it."""

import logging
import os
from contextlib import suppress
from pathlib import Path

from terminalbench.core.errors import UsageError
from terminalbench.sandbox.files import closing, write_tree
from terminalbench.sandbox.protocol import Download
from terminalbench.tasks.tree import Entry, Link, Tree
from terminalbench.tasks.walk import walk

log = logging.getLogger(__name__)

MAX_WORKSPACE_BYTES = 2**30


def read_workspace(root: Path) -> Tree:
    if not root.is_dir():
        raise UsageError(f"{root}: is not a folder. Give the workspace_root of a loaded task.")
    return Tree(tuple(walk(root, warn=log.warning)))


def update_workspace(root: Path, before: Tree, after: Download | None) -> None:
    if after is None or not after.is_folder or not after.complete:
        log.warning(
            "%s keeps its old files: the agent's workspace is gone, has special files, or is over "
            "the limit on what is copied back.",
            root,
        )
        return
    kept = {entry.path for entry in after.files.entries}
    # Removals come first, while no link of the agent's can lie on the way to a path.
    for entry in reversed(before.entries):
        if entry.path not in kept:
            with suppress(OSError):
                (os.rmdir if entry.content is None else os.unlink)(root / entry.path)
    # A file that the agent left alone keeps its owner, mode, time and hard links.
    sent = {entry.path: entry for entry in before.entries}
    changed = [entry for entry in after.files.entries if not _is_same(sent.get(entry.path), entry)]
    with closing(os.open(root, os.O_RDONLY | os.O_DIRECTORY)) as folder:
        write_tree(folder, Tree(tuple(changed)), None)

    theirs = {(entry.path, entry.content) for entry in before.entries}
    new_links = [
        root / entry.path
        for entry in after.files.entries
        if isinstance(entry.content, Link) and (entry.path, entry.content) not in theirs
    ]
    inside = root.resolve()
    outward = [
        link for link in new_links if not Path(os.path.realpath(link)).is_relative_to(inside)
    ]
    for link in outward:  # Here it would lead to the user's files, not the sandbox's.
        link.unlink()


def _is_same(sent: Entry | None, back: Entry) -> bool:
    if sent and isinstance(sent.content, Path) and sent.mode == back.mode:
        with suppress(OSError):
            return Tree((sent,)).digest == Tree((back,)).digest
    return False
