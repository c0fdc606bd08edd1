"""The driver reaches each of its workers through a handle."""

import asyncio
import itertools
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from terminalbench.core.aio import Once, uninterrupted
from terminalbench.core.errors import Fault, Party
from terminalbench.runs.cluster.worker import ForwardedError

_PATIENCE = 30
"""Seconds in which a worker must have cleaned up."""


class WorkerHandle:
    """This calls a worker's methods, and turns its loss into a `Fault`."""

    def __init__(
        self, actor: Any, node: str, on_loss: Callable[["WorkerHandle"], None], *, is_shared: bool
    ) -> None:
        self.node, self.is_shared = node, is_shared
        self.load = 0
        """How many places are taken."""
        self.prepared: Once[None] = Once()
        """Its opening, and each task that was sent to it."""
        self.task_ids: set[str] = set()
        self.loss: Fault | None = None
        self.idle: asyncio.TimerHandle | None = None
        self._actor, self._on_loss = actor, on_loss
        self._numbers = itertools.count()

    async def call(
        self, method: str, *args: Any, if_cancelled: Callable[[Any], object] | None = None
    ) -> Any:
        """If this is cancelled, so is the method. An answer that it still gives is passed on."""
        if self.loss:
            raise self.loss.with_traceback(None)
        number = next(self._numbers)
        answer = asyncio.wrap_future(self._actor.call.remote(number, method, *args).future())
        try:
            await asyncio.wait([answer])
        except asyncio.CancelledError:
            self._actor.cancel.remote(number)
            with suppress(asyncio.CancelledError):
                await uninterrupted(asyncio.wait([answer], timeout=_PATIENCE))
            if not answer.cancel():
                with suppress(Exception):
                    value = self._value(answer)
                    if if_cancelled:
                        if_cancelled(value)
            raise
        return self._value(answer)

    def tell(self, method: str, *args: Any) -> None:
        """Call a method of the worker without waiting for its answer."""
        self._actor.call.remote(next(self._numbers), method, *args)

    async def close(self) -> None:
        try:
            with suppress(Fault):
                closing = asyncio.create_task(self.call("close"))
                await asyncio.wait([closing], timeout=_PATIENCE)
                ray.kill(self._actor)
                await closing
        finally:
            await self.prepared.cancel()

    def _value(self, answer: asyncio.Future[Any]) -> Any:
        try:
            value = answer.result()
        except RayTaskError as error:
            message = f"A worker failed; has its node this terminalbench? {error.cause!r}"
            raise Fault(Party.HARNESS, message, stops_run=True) from None
        except RayError as error:
            raise self._lose(error).with_traceback(None) from None
        if isinstance(value, ForwardedError):
            raise value.error()
        return value

    def _lose(self, error: RayError) -> Fault:
        if not self.loss:
            self.loss = Fault(Party.SANDBOX, f"Its worker was lost ({type(error).__name__}).")
            if getattr(error, "actor_init_failed", False):
                cause = str(error).strip().rpartition("\n")[2]
                message = f"A worker cannot start; has its node this terminalbench? {cause}"
                self.loss = Fault(Party.HARNESS, message, stops_run=True)
            ray.kill(self._actor)  # It may only be out of reach, and must not go on.
            self._on_loss(self)
        return self.loss
