"""A remote episode stands for one that lives in a worker on another node."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import wraps
from typing import Any

from terminalbench.api.training.episode import Episode, EpisodeResult
from terminalbench.api.training.episode_worker import METHODS, PROPERTIES, State
from terminalbench.core.aio import uninterrupted
from terminalbench.core.errors import Fault, UsageError
from terminalbench.runs.cluster.handle import WorkerHandle
from terminalbench.runs.cluster.worker import ForwardedError
from terminalbench.trial.outcome import CONSEQUENCES


class RemoteEpisode(Episode):
    """This passes every public method of `Episode` on. Each answer renews its properties."""

    def __init__(
        self,
        task_id: str,
        worker: WorkerHandle,
        number: int,
        fork: Callable[["RemoteEpisode"], Awaitable[Episode]],
        on_end: Callable[["RemoteEpisode"], None],
    ) -> None:
        self.task_id, self._worker, self._number = task_id, worker, number
        self._fork, self._on_end = fork, on_end
        self._state: State = {}
        self._has_ended = False
        self._loss: Fault | None = None
        self._outcome: EpisodeResult | Fault | None = None
        self._finishing = asyncio.Lock()

    @property
    def done(self) -> bool:
        return self._has_ended or self._state["done"]

    async def fork(self) -> Episode:
        self._check_open()
        return await self._fork(self)

    async def finish(self, *args: Any, **options: Any) -> EpisodeResult:
        async with self._finishing:
            if self._outcome is None:
                try:
                    self._outcome = await self._invoke("finish", *args, **options)
                except Fault as fault:
                    self._outcome = fault
                except asyncio.CancelledError:
                    await self.close()
                    raise
                await self.close()
        if isinstance(self._outcome, Fault):
            raise self._outcome
        assert self._outcome
        return self._outcome

    async def close(self) -> None:
        if self._has_ended:
            return
        self._has_ended = True
        try:
            with suppress(Fault):  # A lost worker's sandboxes went with it.
                await uninterrupted(self._worker.call("end", self._number))
        finally:
            self._on_end(self)

    async def _begin(self, method: str, source: object) -> None:
        """Have the worker start it, by a `reset` or a `fork`."""
        try:
            self._state = await self._worker.call(method, self._number, source)
        except BaseException:
            await self.close()
            raise

    def _give_up(self, loss: Fault | None = None) -> None:
        """Mark the episode as ended, because its worker was lost or is closing."""
        self._has_ended, self._loss = True, loss
        self._on_end(self)

    def _check_open(self) -> None:
        if self._loss:
            raise self._loss.with_traceback(None)
        if self._has_ended:
            raise UsageError(f"This episode of {self.task_id} has ended. Reset another.")

    async def _invoke(self, method: str, *args: Any, **options: Any) -> Any:
        self._check_open()
        try:
            value, self._state = await self._worker.call(
                "invoke", self._number, method, args, options
            )
        except Fault as fault:
            if fault is self._worker.loss:
                self._give_up(fault)
            raise
        if isinstance(value, ForwardedError):
            error = value.error()
            if isinstance(error, Fault) and self.done and not CONSEQUENCES[error.party].fails:
                await self.close()
            raise error
        return value


def _passed_on(name: str) -> Callable[..., Awaitable[Any]]:
    @wraps(getattr(Episode, name))
    async def method(self: RemoteEpisode, *args: Any, **options: Any) -> Any:
        return await self._invoke(name, *args, **options)

    return method


def _last_heard(name: str) -> property:
    return property(lambda self: self._state[name], doc=getattr(Episode, name).__doc__)


for _name in {*METHODS, *PROPERTIES} - vars(RemoteEpisode).keys():
    setattr(RemoteEpisode, _name, _passed_on(_name) if _name in METHODS else _last_heard(_name))
