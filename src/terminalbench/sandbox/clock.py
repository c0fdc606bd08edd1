"""A clock times work in a sandbox, and counts only the time that the work got.

It leaves out the time for which the harness was suspended, and the time for which the sandbox
waited for CPUs that it was promised and that others used. The sandbox's own load counts.
"""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from terminalbench.core.errors import Fault
from terminalbench.core.timers import Timer, running_time, suspensions_since
from terminalbench.sandbox.protocol import Load, Sandbox

_SAMPLES = 50
"""The load is sampled this many times within one time limit."""
_SHORTEST_INTERVAL, _LONGEST_INTERVAL = 0.1, 5
_LEAST_COUNTED = 1 / 64
"""At least this share of any interval counts, so that every limit is reached in the end."""


class Clock:
    """A clock runs from when it is made until `stop`, and expires even if nobody reads it."""

    def __init__(
        self,
        sandbox: Sandbox,
        seconds: float | None,
        on_demand: Callable[[float], None] | None = None,
    ) -> None:
        """`on_demand` is told several times a second how many CPUs the sandbox wants."""
        self.seconds = math.inf if seconds is None else seconds
        self.on_expiry: list[Callable[[], object]] = []
        self.postpone: Callable[[], bool] = lambda: False
        """It is asked when the time is up. If it says yes, its owner must call `expire`."""
        self._sandbox, self._on_demand = sandbox, on_demand
        self._started = running_time()
        self._waited = self._left_out = 0.0
        self._expired = False
        self._timer: Timer | None = None
        self._sampler: asyncio.Task[None] | None = None
        if self.is_limited:
            self._timer = Timer(lambda: self.left, self._time_is_up)
        if sandbox.facts.cores and (self._timer or on_demand):
            self._sampler = asyncio.create_task(self._sample())

    @property
    def is_limited(self) -> bool:
        return self.seconds < math.inf

    @property
    def elapsed(self) -> float:
        return running_time() - self._started - self.waited - self._left_out

    @property
    def waited(self) -> float:
        """The seconds that were left out because others had the CPUs."""
        return max(self._waited, 0)

    @property
    def left(self) -> float:
        return self.seconds - self.elapsed

    @property
    def expired(self) -> bool:
        if self.left <= 0:
            self._time_is_up()
        return self._expired

    def leave_out(self, seconds: float) -> None:
        """Do not count these seconds, which have already passed."""
        self._left_out += seconds
        if self._timer:
            self._timer.cancel()
            self._timer = Timer(lambda: self.left, self._time_is_up)

    def expire(self) -> None:
        if not self._expired:
            self._expired = True
            self.stop()
            for callback in self.on_expiry:
                callback()

    def stop(self) -> None:
        for running in (self._timer, self._sampler):
            if running:
                running.cancel()
        self._timer = None

    def overtime(self, *, is_driven: bool) -> list[tuple[float, float]]:
        """The spans of the wall clock in which work could go on only because we were suspended.

        Work that `is_driven` by this process waited for it, so what it does afterwards is in time.
        """
        spans, missed = [], 0.0
        for one in suspensions_since(self._started):
            left = self.seconds - (one.at - self._started - self.waited - self._left_out)
            if not is_driven:
                spans.append((one.began + left - missed, math.inf))
            elif 0 < left < one.seconds:
                spans.append((one.began + left, one.began + one.seconds))
            missed += one.seconds
        return spans

    @asynccontextmanager
    async def limiting(self) -> AsyncIterator[asyncio.Timeout]:
        """The work within is cancelled with a `TimeoutError` when this clock expires."""
        async with asyncio.timeout(0 if self.expired else None) as limit:
            self.on_expiry.append(cancel := lambda: limit.reschedule(0))
            try:
                yield limit
            finally:
                self.on_expiry.remove(cancel)

    def _time_is_up(self) -> None:
        if not self._expired and not self.postpone():
            self.expire()

    async def _sample(self) -> None:
        facts = self._sandbox.facts
        promised = facts.limits.cpus or facts.cores or 1
        interval = min(max(self.seconds / _SAMPLES, _SHORTEST_INTERVAL), _LONGEST_INTERVAL)
        if self._on_demand:
            interval = min(interval, 0.25)
        await asyncio.sleep(_SHORTEST_INTERVAL)  # Most commands have ended by then.
        with suppress(Fault, OSError):  # Whoever uses the sandbox meets that too.
            before, since, wall = await self._sandbox.load(), running_time(), time.monotonic()
            while True:
                await asyncio.sleep(interval)
                after = await self._sandbox.load()
                seconds, passed = running_time() - since, time.monotonic() - wall
                if passed - seconds < _SHORTEST_INTERVAL:  # Otherwise we were suspended.
                    self._waited += time_lost(before, after, seconds, promised)
                if self._on_demand:
                    used = (after.cpu_seconds - before.cpu_seconds) / passed
                    self._on_demand(min(max(after.runnable, used), promised))
                before, since, wall = after, since + seconds, wall + passed


def time_lost(before: Load, after: Load, seconds: float, promised: float) -> float:
    """How much sooner the work between two samples would have been done on its promised CPUs.

    The runnable threads are a random sample of the demand, so one result may be negative, and
    their sum is unbiased. No more can be lost than others have used.
    """
    used = max(after.cpu_seconds - before.cpu_seconds, 0)
    others = max(after.machine_seconds - before.machine_seconds - used, 0)
    wanted = (min(before.runnable, promised) + min(after.runnable, promised)) / 2
    missing = max(-others, min(wanted * seconds - used, others))
    return min(missing / min(max(wanted, 1), promised), seconds * (1 - _LEAST_COUNTED))


@asynccontextmanager
async def time_limit(sandbox: Sandbox, seconds: float | None) -> AsyncIterator[None]:
    """This is `asyncio.timeout` by a `Clock`."""
    clock = Clock(sandbox, seconds)
    try:
        async with clock.limiting():
            yield
    finally:
        clock.stop()
