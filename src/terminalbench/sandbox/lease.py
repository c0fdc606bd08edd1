"""Leases tell live runs from dead ones, so that what a dead run left elsewhere can be removed.

A run holds a lock on a folder in the cache, and labels what it makes with that folder's name. The
kernel frees the lock however the run ends. Unlike a pid, the lock cannot be reused, and is not
misread by a process on another machine or in another container.
"""

import hashlib
import os
import shutil
import socket
from dataclasses import dataclass
from pathlib import Path

from terminalbench.core.aio import locked, try_lock
from terminalbench.core.paths import cache_dir


@dataclass(frozen=True)
class Lease:
    """A lease is a locked folder, which shows that the run of that name is alive."""

    folder: Path
    """It holds scratch files, and is removed with the run's leftovers."""
    lock: int
    """A child that may make things after this process ends must inherit this."""

    @classmethod
    async def take(cls, backend: str, service: str) -> "Lease":
        """`service` tells one daemon or account from another."""
        runs = cache_dir() / backend / hashlib.sha256(service.encode()).hexdigest()[:16]
        folder = runs / f"{socket.gethostname()[:64]}-{os.getpid()}-{os.urandom(4).hex()}"
        async with locked(runs.with_suffix(".lock")):
            folder.mkdir(mode=0o700, parents=True)
            lock = try_lock(folder / "lock")
        assert lock is not None
        return cls(folder, lock)

    async def abandoned(self) -> list["Lease"]:
        """The leases of dead runs on the same service. They are now ours to release."""
        runs = self.folder.parent
        async with locked(runs.with_suffix(".lock")):
            locks = {folder: try_lock(folder / "lock") for folder in runs.iterdir()}
        return [Lease(folder, lock) for folder, lock in locks.items() if lock is not None]

    async def release(self, *, is_clean: bool) -> None:
        """Give it up. Unless `is_clean`, a later run finds it abandoned and cleans up again."""
        try:
            if is_clean:
                async with locked(self.folder.parent.with_suffix(".lock")):
                    shutil.rmtree(self.folder, ignore_errors=True)
        finally:
            os.close(self.lock)
