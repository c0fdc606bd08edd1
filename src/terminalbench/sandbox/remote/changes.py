"""What changed in a container, from two lists of its paths.

The daemon's own diff is ten times slower, omits volumes, and misses a file whose size and
modification time were put back. The change time, which decides here, cannot be set.
"""

import os
import zlib
from dataclasses import dataclass

from terminalbench.sandbox.protocol import MAX_CHANGES, Change

MAX_SURVEY = 256 * 2**20
"""Bytes of paths: about three million files."""


@dataclass(frozen=True)
class Baseline:
    time: str
    """By the container's clock."""
    packed: bytes

    @classmethod
    def of(cls, survey: bytes) -> "Baseline":
        time, _, records = survey.partition(b"\n")
        return cls(f"{float(time):.6f}", zlib.compress(records, 1))


@dataclass(frozen=True)
class PathChanges:
    changes: tuple[Change, ...]
    complete: bool
    to_archive: list[bytes]
    """Parents first. A folder that was there before is among them if its mode may have changed."""


def compare(baseline: Baseline, survey: bytes) -> PathChanges | None:
    """A record is a type's letter, a sign and a path. The sign is `!` if it changed since the
    baseline, `~` for a folder that was not entered since nothing in it has, and otherwise `=`.

    None if such a folder has been moved, and so must be entered after all.
    """
    earlier = zlib.decompress(baseline.packed)
    complete = max(len(earlier), len(survey)) < MAX_SURVEY - 100
    before, after = set(earlier.split(b"\0")[:-1]), set(survey.split(b"\0")[:-1])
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
