"""A guard holds each sandbox to its storage limit, on any file system and with no privilege.

Quotas need root and a file system that was made for them. So the disk's free space is read many
times a second, which costs next to nothing. A sandbox is measured only once the disk has lost as
much as that sandbox had left.
"""

import asyncio
import math
import os
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, NamedTuple, Protocol

from terminalbench.core.errors import Fault, LimitExceeded, Party
from terminalbench.sandbox.protocol import Changes
from terminalbench.sandbox.usage import FILE_BYTES

_RESERVE = 256 * 2**20
_FULL = 2**20


class Disk(NamedTuple):
    """This is a file system's free and total bytes, and how many more files it can hold."""

    free: int
    size: int
    free_files: int

    @classmethod
    def at(cls, path: str | os.PathLike[str]) -> "Disk":
        found = os.statvfs(path)
        return cls(found.f_bavail * found.f_frsize, found.f_blocks * found.f_frsize, found.f_favail)


class Guarded(Protocol):
    """The guard needs these methods of a sandbox or a build."""

    def stored_bytes(self) -> Awaitable[int]:
        """The bytes that it holds on disk beyond its image, deleted but open files included."""

    async def end(self, fault: Fault) -> None:
        """Close the sandbox, and raise `fault` for whatever is asked of it from now on."""


@dataclass
class _StorageRecord:
    """The guard keeps one sandbox's limit and last measurement here."""

    limit: float
    consumed_then: int
    """The guard's count when the last measurement began."""
    used: int = 0
    measuring: asyncio.Task[None] | None = None
    not_before: float = 0


class StorageGuard:
    """The guard watches the sandboxes that share one disk, and ends any that holds too much."""

    def __init__(self, disk: Callable[[], Awaitable[Disk]], interval: float) -> None:
        self._read_disk, self._interval = disk, interval
        self._records: dict[Guarded, _StorageRecord] = {}
        self._disk: Disk | None = None
        self._consumed = 0
        """Every loss of free space so far, added up."""
        self._last_full = -math.inf
        self._watcher: asyncio.Task[None] | None = None

    def add(self, sandbox: Guarded, storage_mb: int | None) -> None:
        limit = (storage_mb or math.inf) * 2**20
        self._records[sandbox] = _StorageRecord(limit, self._consumed)
        self._watcher = self._watcher or asyncio.create_task(self._watch())

    def remove(self, sandbox: Guarded) -> None:
        self._records.pop(sandbox, None)
        if self._watcher and not self._records:
            self._watcher.cancel()
            self._watcher = self._disk = None

    @property
    def watched(self) -> Iterable[Guarded]:
        return self._records.keys()

    async def confirm(self, sandbox: Guarded, changes: Changes, archive: IO[bytes]) -> None:
        """Measure the sandbox now, unless its changes show that it is far from its limit.

        So a verdict does not depend on whether the guard happened to look in time.
        """
        record = self._records.get(sandbox)
        size = os.fstat(archive.fileno()).st_size + len(changes.files) * FILE_BYTES
        if record and (not changes.archived or size > record.limit / 2):
            await self._measure(sandbox, record)

    def full_since(self, start: float) -> Fault | None:
        """The fault for a failed try that began at `start`, if the disk was full since."""
        if self._last_full < start:
            return None
        return Fault(Party.SANDBOX, "The machine's disk was full during this try.")

    async def _watch(self) -> None:
        while True:
            with suppress(Fault, OSError):
                self._review(await self._read_disk())
            await asyncio.sleep(self._interval)

    def _review(self, disk: Disk) -> None:
        before, self._disk, now = self._disk or disk, disk, time.monotonic()
        files = before.free_files - disk.free_files
        self._consumed += max(before.free - disk.free, files * FILE_BYTES, 0)
        if disk.free < _FULL:
            self._last_full = now
        for sandbox, record in self._records.items():
            at_most = record.used + self._consumed - record.consumed_then
            is_due = at_most > record.limit or self._crowds_disk(at_most)
            is_idle = not record.measuring or record.measuring.done()
            if is_due and is_idle and now >= record.not_before:
                record.measuring = asyncio.create_task(self._measure(sandbox, record))

    def _crowds_disk(self, used: int) -> bool:
        """Whether the disk is nearly full, and largely because of a sandbox that holds `used`."""
        disk = self._disk
        return disk is not None and disk.free < min(_RESERVE, disk.size // 10) < used

    async def _measure(self, sandbox: Guarded, record: _StorageRecord) -> None:
        consumed, began = self._consumed, time.monotonic()
        with suppress(Fault, OSError):  # It has ended meanwhile.
            record.used, record.consumed_then = await sandbox.stored_bytes(), consumed
            record.not_before = 2 * time.monotonic() - began
            limit = f"{record.limit / 2**20:.0f} MB"
            if record.used > record.limit:
                message = f"The sandbox went over its {limit} of storage, and was ended."
                await sandbox.end(LimitExceeded("storage", message))
            elif self._crowds_disk(record.used) and record.used >= max(
                other.used for other in [record, *self._records.values()]
            ):
                message = (
                    f"The disk has no room for this sandbox's {limit} of storage, so it was ended "
                    f"at {record.used >> 20} MB. Free some space."
                )
                await sandbox.end(Fault(Party.HARNESS, message))
