"""These time limits leave out any time for which this process was suspended, as by Ctrl-Z."""

import asyncio
import os
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import NamedTuple

_TICK = 0.1
_SHORTEST_SUSPENSION = 0.5


class Suspension(NamedTuple):
    """This is a stretch of time in which this process did not run."""

    at: float
    """When it began, by `running_time`."""
    began: float
    """When it began, by the wall clock."""
    seconds: float


class _Heartbeat:
    """A thread reads the time ten times a second, so a longer gap is a suspension.

    An event loop could not tell: a caller that blocks it is spending the agent's own time.
    """

    def __init__(self) -> None:
        self.suspensions: deque[Suspension] = deque(maxlen=100)
        self._missed = 0.0
        self.forget_thread()

    def forget_thread(self) -> None:
        self._lock = threading.Lock()
        self._last: float | None = None

    def read(self) -> float:
        with self._lock:
            now = time.monotonic()
            if self._last is None:
                threading.Thread(target=self._beat, name="terminalbench-time", daemon=True).start()
            elif (gap := now - self._last) > _SHORTEST_SUSPENSION:
                self.suspensions.append(
                    Suspension(self._last - self._missed, time.time() - gap, gap)
                )
                self._missed += gap
            self._last = now
            return now - self._missed

    def _beat(self) -> None:
        while True:
            time.sleep(_TICK)
            self.read()


_heartbeat = _Heartbeat()
os.register_at_fork(after_in_child=_heartbeat.forget_thread)


def running_time() -> float:
    """A monotonic time in seconds, which stands still while this process is suspended."""
    return _heartbeat.read()


def suspensions_since(start: float) -> list[Suspension]:
    """`start` is by `running_time`."""
    running_time()
    return [one for one in list(_heartbeat.suspensions) if one.at >= start - _TICK]


class Timer:
    """This calls `ring` once `left` gives no more seconds. It asks again whenever it is due."""

    def __init__(self, left: Callable[[], float], ring: Callable[[], object]) -> None:
        self._left, self._ring = left, ring
        self._loop = asyncio.get_running_loop()
        self._handle = self._loop.call_later(max(left(), 0), self._check)

    def cancel(self) -> None:
        self._handle.cancel()

    def _check(self) -> None:
        if (left := self._left()) > 0:
            self._handle = self._loop.call_later(left, self._check)
        else:
            self._ring()


@asynccontextmanager
async def timeout(seconds: float | None) -> AsyncIterator[None]:
    """This is `asyncio.timeout` by `running_time`."""
    if seconds is None:
        yield
        return
    end = running_time() + seconds
    async with asyncio.timeout(None) as limit:
        timer = Timer(lambda: end - running_time(), lambda: limit.reschedule(0))
        try:
            yield
        finally:
            timer.cancel()
