"""All of an event loop's environments share its back ends, which close when the loop ends."""

import asyncio
from contextlib import AsyncExitStack

from terminalbench.core.aio import Once
from terminalbench.core.errors import UsageError
from terminalbench.sandbox.protocol import Backend
from terminalbench.sandbox.registry import assign_backends, open_backend
from terminalbench.tasks.task import Task

_by_loop: dict[asyncio.AbstractEventLoop, "_Backends"] = {}


async def backend_for(task: Task, wanted: str) -> Backend:
    """Raises UsageError with each setting that was refused."""
    loop = asyncio.get_running_loop()
    backends = _by_loop.get(loop) or _by_loop.setdefault(loop, _Backends())
    found = await assign_backends(wanted, [task], backends.get)
    if task.id in found.by_task:
        return found.by_task[task.id]
    obstacles = [*found.refusals[task.id], *found.unavailable]
    raise UsageError("\n".join([f"{task.id} cannot be run as written:", *obstacles]))


class _Backends:
    """These are the back ends that one event loop has opened."""

    def __init__(self) -> None:
        self._opened: Once[Backend] = Once()
        self._stack = AsyncExitStack()
        self._closer = asyncio.create_task(self._close_when_cancelled())

    async def get(self, name: str) -> Backend:
        async def open_one() -> Backend:
            backend = await open_backend(name)
            self._stack.push_async_callback(backend.close)
            return backend

        return await self._opened.get(name, open_one)

    async def _close_when_cancelled(self) -> None:
        """Harbor has no hook for the end of a job, but `asyncio.run` cancels every task."""
        async with self._stack:
            try:
                await asyncio.Future()
            finally:
                del _by_loop[asyncio.get_running_loop()]
