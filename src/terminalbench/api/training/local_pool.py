"""This starts a pool's episodes in this process."""

from collections.abc import Sequence

from terminalbench.api.training.episode import Episode, Snapshot
from terminalbench.api.training.warm_pool import WarmPool
from terminalbench.core.errors import UsageError
from terminalbench.tasks.task import Task


class LocalPool:
    """This makes episodes of a warm pool's rollouts."""

    def __init__(self, warm_pool: WarmPool) -> None:
        self._warm_pool = warm_pool

    async def open(self) -> None:
        await self._warm_pool.open()

    async def close(self) -> None:
        await self._warm_pool.close()

    async def prepare(self, task_id: str, count: int) -> None:
        await self._warm_pool.prepare(self._warm_pool.task(task_id), count)

    async def reset(self, start: str | Snapshot) -> Episode:
        return Episode(await self._warm_pool.take(*self._wanted(start)))

    async def reset_all(self, starts: Sequence[str | Snapshot]) -> list[Episode]:
        rollouts = await self._warm_pool.take_all([self._wanted(start) for start in starts])
        return [Episode(rollout) for rollout in rollouts]

    def _wanted(self, start: str | Snapshot) -> tuple[Task, Snapshot | None]:
        if not isinstance(start, Snapshot):
            return self._warm_pool.task(start), None
        task = self._warm_pool.task(start.task_id)
        if start.task_digest != task.digest:
            raise UsageError(f"{task.id} has changed since this snapshot was taken.")
        return task, start
