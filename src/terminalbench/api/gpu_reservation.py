"""This holds a task's GPUs for a sandbox that its caller drives from several asyncio tasks."""

import asyncio
from collections.abc import Coroutine
from contextlib import AsyncExitStack
from contextvars import Context, copy_context
from typing import Any, TypeVar

from terminalbench.core import timers
from terminalbench.core.errors import Fault, Party
from terminalbench.sandbox.protocol import Backend
from terminalbench.sandbox.requirements import needs_gpus
from terminalbench.tasks.task import Task

T = TypeVar("T")

_MOMENT = 1
"""Seconds in which a sandbox that is closing frees its GPUs."""


class NoFreeGpu(Fault):
    """Others hold the GPUs, and to wait for them could take for ever."""

    def __init__(self) -> None:
        super().__init__(
            Party.SANDBOX,
            "Too few GPUs are free, and each episode needs its own. Have fewer episodes at once.",
        )


class GpuReservation:
    """A back end knows a reservation by its context, so this keeps that context."""

    def __init__(self) -> None:
        self._stack = AsyncExitStack()
        self._context: Context | None = None

    async def take(self, backend: Backend, task: Task, *, may_wait: bool = True) -> None:
        """It does nothing for a task with no GPUs. Raises `NoFreeGpu`."""
        if not needs_gpus(task):
            return
        self._context = copy_context()
        entering = self._stack.enter_async_context(backend.reserve(task))
        try:
            async with timers.timeout(None if may_wait else _MOMENT):
                await asyncio.create_task(entering, context=self._context)
        except BaseException as error:
            await self.release()
            if isinstance(error, TimeoutError):
                raise NoFreeGpu from None
            raise

    async def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Each sandbox that `work` starts gets the reserved GPUs."""
        if self._context is None:
            return await work
        return await asyncio.create_task(work, context=self._context.copy())

    async def release(self) -> None:
        if self._context is not None:
            await asyncio.shield(asyncio.create_task(self._stack.aclose(), context=self._context))
