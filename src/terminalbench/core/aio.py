"""These helpers add to asyncio: uninterrupted clean-up, shared and background work, and locks."""

import asyncio
import fcntl
import os
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
    Hashable,
    Iterable,
    Iterator,
)
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, Generic, TypeVar

T = TypeVar("T")


async def uninterrupted(work: Awaitable[T]) -> T:
    """Finish `work` even if cancelled meanwhile, then pass the cancellation on."""
    task = asyncio.ensure_future(work)
    cancelled = False
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError:
            cancelled = True
    if cancelled:
        if not task.cancelled():
            task.exception()  # Superseded by the cancellation, but asyncio wants it seen.
        raise asyncio.CancelledError
    return task.result()


class Once(Generic[T]):
    """This does each piece of work once, however many ask for it. A failure is not remembered."""

    def __init__(self) -> None:
        self._tasks: dict[Hashable, asyncio.Task[T]] = {}

    async def get(self, key: Hashable, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        task = self._tasks.get(key)
        if task is None or (task.done() and (task.cancelled() or task.exception())):
            task = self._tasks[key] = asyncio.create_task(work())
        # One caller's timeout must not cancel the work that the others wait for.
        return await asyncio.shield(task)

    def forget(self, key: Hashable) -> None:
        self._tasks.pop(key, None)

    async def cancel(self) -> None:
        for task in self._tasks.values():
            task.cancel()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)


class BackgroundTasks(set[asyncio.Task[Any]]):
    """This set holds each task until it ends, since the event loop refers to it only weakly."""

    def start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        self.add(task := asyncio.create_task(work))
        task.add_done_callback(self.discard)
        return task

    def cancel(self) -> None:
        for task in self:
            task.cancel()

    async def wait(self) -> None:
        """This waits for those that run now, and raises none of their errors."""
        await asyncio.gather(*self, return_exceptions=True)


def try_lock(path: Path, *, shared: bool = False) -> int | None:
    """A descriptor that holds a lock on `path` until closed, or None if another holds it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(path, os.O_RDONLY | os.O_CREAT, 0o644)
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    return descriptor


@asynccontextmanager
async def locked(path: Path, *, shared: bool = False) -> AsyncIterator[None]:
    # Polled, because a thread blocked in flock could not be cancelled.
    while (descriptor := try_lock(path, shared=shared)) is None:
        await asyncio.sleep(0.05)
    try:
        yield
    finally:
        os.close(descriptor)


async def for_each(items: Iterable[T], work: Callable[[T], Awaitable[None]], at_once: int) -> None:
    """Work on so many items at a time. The first error cancels the rest, and is raised."""

    async def worker(waiting: Iterator[T]) -> None:
        for item in waiting:
            await work(item)

    waiting = iter(items)
    try:
        async with asyncio.TaskGroup() as workers:
            for _ in range(at_once):
                workers.create_task(worker(waiting))
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
