"""A build's steps have these limits, so that one task's build cannot harm the running trials."""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Container
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Literal

from terminalbench.core.errors import Fault, LimitExceeded, Party
from terminalbench.sandbox.images import build_failure
from terminalbench.sandbox.limits import DEFAULT_MEMORY_MB, grant_limits
from terminalbench.sandbox.protocol import Limits
from terminalbench.sandbox.storage import StorageGuard
from terminalbench.tasks.task import Resources

_STORAGE_MB = 51200
_LEAST_MB = 64
_VARIABLES = {"memory": "TBENCH_BUILD_MEMORY_MB", "storage": "TBENCH_BUILD_STORAGE_MB"}


def build_limits(controllers: Container[str], machine_mb: int) -> Limits:
    """`controllers` are the usable ones. As in Docker, a task's own resources do not count."""
    memory = _chosen("memory", max(machine_mb // 2, DEFAULT_MEMORY_MB))
    storage = _chosen("storage", _STORAGE_MB)
    return grant_limits(Resources(memory_mb=memory, storage_mb=storage), controllers=controllers)


def over_limit(limits: Limits, name: Literal["memory", "storage", "processes"]) -> str:
    """A sentence for the message of a build that failed."""
    if name == "processes":
        return f"A step reached a build's limit of {limits.processes} processes and threads."
    size = limits.memory_mb if name == "memory" else limits.storage_mb
    return f"A step went over a build's {size} MB of {name}. {_VARIABLES[name]} sets that limit."


@dataclass(eq=False)
class RunningBuild:
    """Through this, the storage guard measures a build and ends it."""

    limits: Limits
    stored_bytes: Callable[[], Awaitable[int]]
    _scope: asyncio.Timeout | None = None
    _fault: Fault | None = None

    @asynccontextmanager
    async def guarded_by(self, guard: StorageGuard) -> AsyncIterator[None]:
        """`end` cancels the block, which then raises its fault."""
        guard.add(self, self.limits.storage_mb)
        try:
            async with asyncio.timeout(None) as self._scope:
                yield
        except TimeoutError:
            if not self._fault:
                raise
        finally:
            self._scope = None
            guard.remove(self)
        if self._fault:
            raise self._fault

    async def end(self, fault: Fault) -> None:
        if self._scope and not self._fault:
            is_over = isinstance(fault, LimitExceeded)
            self._fault = build_failure(over_limit(self.limits, "storage")) if is_over else fault
            self._scope.reschedule(0)


def _chosen(name: str, usual: int) -> int:
    given = os.environ.get(variable := _VARIABLES[name]) or str(usual)
    if not given.isdecimal() or not _LEAST_MB <= int(given) < 2**40:
        message = f"{variable} is {given!r}. Give a whole number of MB, at least {_LEAST_MB}."
        raise Fault(Party.HARNESS, message, stops_run=True)
    return int(given)
