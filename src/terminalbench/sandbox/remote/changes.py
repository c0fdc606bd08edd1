"""Comparing two listings of a container's paths shows what changed in it.

The daemon's own diff is ten times slower, omits volumes, and misses a file whose size and
modification time were put back. The change time, which decides here, cannot be set.
"""

import os
import zlib
from dataclasses import dataclass

from terminalbench.sandbox.protocol import MAX_CHANGES, Change

MAX_LISTING = 256 * 2**20
"""A listing has at most this many bytes, which is about three million files."""


@dataclass(frozen=True)
class PathBaseline:
    """This is the compressed listing that later ones are compared with."""

    time: str
    """When it was taken, by the container's clock."""
    packed: bytes

    @classmethod
    def of(cls, listing: bytes) -> "PathBaseline":
        time, _, records = listing.partition(b"\n")
        return cls(f"{float(time):.6f}", zlib.compress(records, 1))


@dataclass(frozen=True)
class PathChanges:
    """These are the changes between two listings, and the paths to archive for them."""

    changes: tuple[Change, ...]
    complete: bool
    to_archive: list[bytes]
    """Parents first. A folder that was there before is among them if its mode may have changed."""


def compare(baseline: PathBaseline, listing: bytes) -> PathChanges | None:
    """Find the changes in a new listing.

    A record is a type's letter, a sign and a path. The sign is `!` if it changed since the
    baseline, `~` for a folder that was not entered since nothing in it has, and otherwise `=`.

    None if such a folder has been moved, and so must be entered after all.
    """
    earlier = zlib.decompress(baseline.packed)
    complete = max(len(earlier), len(listing)) < MAX_LISTING - 100
    before, after = set(earlier.split(b"\0")[:-1]), set(listing.split(b"\0")[:-1])
    passed = {record for record in after if record[1:2] == b"~"}
    if not before.issuperset(b"d=" + record[2:] for record in passed):
        return None
    after -= passed
    entered = {b"", *(record[2:] for record in after)}
    # A mount's own folder may be listed twice, once as passed.
    unchanged = {b"d=" + record[2:] for record in passed if record[2:] not in entered}
    was = {
        record[2:]: record[:1]
        for record in before - after - unchanged
        if record[2:] in entered or record[2:].rpartition(b"/")[0] in entered
    }
    now = {record[2:]: record[:1] for record in after - before}
    changes = [
        Change(os.fsdecode(path), "modified" if path in was else "added")
        for path, kind in now.items()
        if not kind == was.get(path) == b"d"
    ]
    gone = was.keys() - now.keys() if complete else set()
    changes += (Change(os.fsdecode(path), "deleted") for path in gone)
    changes.sort(key=lambda change: change.path)
    storable = sorted(path for path, kind in now.items() if kind != b"s")
    return PathChanges(
        tuple(changes[:MAX_CHANGES]), complete and len(changes) <= MAX_CHANGES, storable
    )
