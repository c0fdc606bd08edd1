"""Tests wait in this queue for free CPUs.

Our clocks leave out the time that tests wait for a CPU, but the tests' own timers cannot.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from terminalbench.core.timers import running_time
from terminalbench.sandbox.protocol import Facts

_MEMORY = 0.7
"""The share of its weight that a run keeps at each sample, when it wants less."""
_LONGEST_HOLD = 30
"""Seconds for which one run can keep others waiting."""


class CpuQueue:
    """The queue lets tests start while those that are running leave a CPU free."""

    def __init__(self) -> None:
        self._first = asyncio.Lock()
        self._eased = asyncio.Event()
        self._weights: dict[object, float] = {}

    @asynccontextmanager
    async def turn(self, facts: Facts) -> AsyncIterator[Callable[[float], None]]:
        """Wait for a turn. The caller then reports how many CPUs its tests want, as they run."""
        key = object()
        async with self._first:
            while facts.cores and sum(self._weights.values()) > facts.cores - 0.5:
                self._eased.clear()
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._eased.wait(), _LONGEST_HOLD)
                    continue
                break
            self._weights[key], began = 1, running_time()

        def report(wanted: float) -> None:
            is_overdue = running_time() - began > _LONGEST_HOLD
            self._weights[key] = 0 if is_overdue else max(wanted, self._weights[key] * _MEMORY)
            self._eased.set()

        try:
            yield report
        finally:
            del self._weights[key]
            self._eased.set()
