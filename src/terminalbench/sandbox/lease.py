"""Telling live runs from dead ones, so that what a dead run left elsewhere can be removed.

A run holds a lock on a folder in the cache, and labels what it makes with that folder's name. The
kernel frees the lock however the run ends. So a run is never taken for dead by its pid's being
reused, or by a process on another machine or in another container.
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
class Claim:
    folder: Path
    """For scratch files. It goes when the run's leftovers do."""
    lock: int
    """A child that may make things after our death must inherit this."""

    @classmethod
    async def take(cls, backend: str, service: str) -> "Claim":
        """`service` tells one daemon or account from another."""
        runs = cache_dir() / backend / hashlib.sha256(service.encode()).hexdigest()[:16]
        folder = runs / f"{socket.gethostname()[:64]}-{os.getpid()}-{os.urandom(4).hex()}"
        async with locked(runs.with_suffix(".lock")):
            folder.mkdir(mode=0o700, parents=True)
            lock = try_lock(folder / "lock")
        assert lock is not None
        return cls(folder, lock)

    async def abandoned(self) -> list["Claim"]:
        """Those of dead runs on the same service. They are now ours to release."""
        runs = self.folder.parent
        async with locked(runs.with_suffix(".lock")):
            locks = {folder: try_lock(folder / "lock") for folder in runs.iterdir()}
        return [Claim(folder, lock) for folder, lock in locks.items() if lock is not None]

    async def release(self, *, is_clean: bool) -> None:
        """Unless all that bore its name is gone, a later run will find it abandoned."""
        try:
            if is_clean:
                async with locked(self.folder.parent.with_suffix(".lock")):
                    shutil.rmtree(self.folder, ignore_errors=True)
        finally:
            os.close(self.lock)
