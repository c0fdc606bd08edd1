"""The agent's clock for one step."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any


class Clock:
    """Calls `on_deadline` when time is up, whether or not anyone is looking."""

    def __init__(
        self, seconds: float | None, on_deadline: Callable[[], Coroutine[Any, Any, None]]
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._on_deadline = on_deadline
        self._started = self._loop.time()
        self._stopping: asyncio.Task[None] | None = None
        self.deadline = None if seconds is None else self._started + seconds
        """In the event loop's time."""
        self._timer = (
            None if self.deadline is None else self._loop.call_at(self.deadline, self.expire)
        )

    @property
    def expired(self) -> bool:
        late = self.deadline is not None and self._loop.time() >= self.deadline
        return late or self._stopping is not None

    @property
    def elapsed(self) -> float:
        return self._loop.time() - self._started

    def expire(self) -> None:
        self._stopping = self._stopping or asyncio.create_task(self._on_deadline())

    async def stop(self) -> bool:
        """Whether time had run out. If so, the agent's work has been stopped when this returns."""
        expired = self.expired
        if self._timer:
            self._timer.cancel()
        if expired:
            self.expire()
        if self._stopping:
            await self._stopping
        return expired

    def cancel(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._stopping and not self._stopping.cancel():
            self._stopping.cancelled() or self._stopping.exception()
