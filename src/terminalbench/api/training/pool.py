"""A pool gives a trainer episodes, singly or in batches."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from functools import partial
from typing import Any, Protocol, Self, TypeVar

from terminalbench.api.evaluation import checked_options
from terminalbench.api.training.episode import Episode, EpisodeResult, Observation, Snapshot
from terminalbench.api.training.local_pool import LocalPool
from terminalbench.api.training.warm_pool import WarmPool
from terminalbench.core.errors import Fault, UsageError, needs_extra

T = TypeVar("T")


class _Source(Protocol):
    """This starts a pool's episodes, in this process or on a cluster."""

    async def open(self) -> None: ...

    async def close(self) -> None: ...

    async def prepare(self, task_id: str, count: int) -> None: ...

    async def reset(self, start: str | Snapshot) -> Episode: ...

    async def reset_all(self, starts: Sequence[str | Snapshot]) -> Sequence[Episode]: ...


class Pool:
    """This starts episodes. Use it in `async with`, whose end closes those that are still open."""

    def __init__(self, tasks: str | os.PathLike[str], *, ready: int = 0, **options: Any) -> None:
        """`ready` sandboxes are kept started, for the tasks that were reset last."""
        self._warm_pool = WarmPool(tasks, ready, options)
        self._source: _Source = LocalPool(self._warm_pool)
        if (given := checked_options(options)).get("executor") == "ray":
            with needs_extra("ray", 'executor="ray"'):
                from terminalbench.api.training.cluster_pool import ClusterPool

            self._source = ClusterPool(self._warm_pool, ready, given)

    @property
    def task_ids(self) -> tuple[str, ...]:
        return tuple(self._warm_pool.tasks)

    async def __aenter__(self) -> Self:
        await self._source.open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._source.close()

    async def prepare(self, task_id: str, count: int = 1) -> None:
        """Start sandboxes for the next `count` resets of a task, and wait for them."""
        await self._source.prepare(task_id, count)

    async def reset(self, start: str | Snapshot) -> Episode:
        """An episode of that task, or in that snapshot's state. Its clock runs from now."""
        return await self._source.reset(start)

    async def reset_batch(self, starts: Iterable[str | Snapshot]) -> "Batch":
        """Start an episode for each task or snapshot. If one cannot start, none is kept."""
        if isinstance(starts, str) or not isinstance(starts, Iterable):
            raise UsageError("reset_batch takes a list of task ids or snapshots.")
        return Batch(await self._source.reset_all([*starts]))


class Batch:
    """These episodes move in lockstep. One that meets a `Fault` gives that from then on."""

    def __init__(self, episodes: Sequence[Episode]) -> None:
        self.episodes = tuple(episodes)
        self._faults: dict[Episode, Fault] = {}

    async def step(
        self, keys: Sequence[str | Sequence[str]], *, wait: float = 0
    ) -> list[Observation | Fault]:
        if isinstance(keys, str) or not isinstance(keys, Collection):
            raise UsageError("keys must be a list, with an entry for each episode of the batch.")
        if len(keys) != len(self.episodes):
            raise UsageError(f"The batch has {len(self.episodes)} episodes, not {len(keys)}.")
        pairs = zip(self.episodes, keys, strict=True)
        return await asyncio.gather(
            *(self._try(e, partial(e.step, k, wait=wait)) for e, k in pairs)
        )

    async def finish(self) -> list[EpisodeResult | Fault]:
        return await asyncio.gather(*(self._try(each, each.finish) for each in self.episodes))

    async def _try(self, episode: Episode, work: Callable[[], Awaitable[T]]) -> T | Fault:
        try:
            return self._faults.get(episode) or await work()
        except Fault as fault:
            self._faults[episode] = fault
            return fault
