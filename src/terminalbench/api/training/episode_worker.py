"""This worker holds the episodes that a pool has on one node of a cluster."""

import inspect
from collections import Counter
from collections.abc import Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from typing import Any

from terminalbench.api.training.episode import Episode, Snapshot
from terminalbench.api.training.local_pool import LocalPool
from terminalbench.api.training.warm_pool import WarmPool
from terminalbench.core.errors import Fault, UsageError
from terminalbench.core.redaction import Redactor
from terminalbench.runs.cluster.worker import ForwardedError, Worker
from terminalbench.runs.config import RunConfig
from terminalbench.runs.setup import TrialSetup, set_up_trials
from terminalbench.tasks.load import TaskSet

_PUBLIC = {name: member for name, member in inspect.getmembers(Episode) if name[0] != "_"}
PROPERTIES = [name for name, member in _PUBLIC.items() if isinstance(member, property)]
METHODS = [name for name, member in _PUBLIC.items() if inspect.iscoroutinefunction(member)]

State = dict[str, Any]
"""The values of an episode's `PROPERTIES`."""


@dataclass(frozen=True)
class PoolSetup:
    """This is all that a worker needs to have a pool like the trainer's."""

    config: RunConfig
    options: dict[str, Any]
    redactor: Redactor


class EpisodeWorker(Worker):
    """This has a local pool, and knows its episodes by the numbers that the driver gave them."""

    expected = (Fault, UsageError, TypeError, ValueError)

    async def set_up(self, briefing: PoolSetup) -> TrialSetup:
        config, no_tasks = briefing.config, TaskSet("", ())
        setup = await self.stack.enter_async_context(set_up_trials(config, no_tasks))
        setup = replace(setup, settings=replace(setup.settings, redactor=briefing.redactor))
        warm_pool = WarmPool(config.tasks, 0, briefing.options, no_tasks)
        await warm_pool.open(setup)
        self.stack.push_async_callback(warm_pool.close)
        self.tasks, self._pool = warm_pool.tasks, LocalPool(warm_pool)
        self._episodes: dict[int, Episode] = {}
        self._holds: dict[int, list[AsyncExitStack]] = {}
        self._prepared: Counter[str] = Counter()
        return setup

    async def prepare(self, task_id: str) -> None:
        self._prepared[task_id] += 1
        await self._pool.prepare(task_id, 1)

    async def discard(self, task_id: str) -> None:
        """End a sandbox that was prepared, if there is one."""
        if self._prepared[task_id]:
            self._prepared[task_id] -= 1
            await (await self._pool.reset(task_id)).close()

    async def reset(self, number: int, start: str | Snapshot) -> State:
        self._prepared -= Counter([start.task_id if isinstance(start, Snapshot) else start])
        self._episodes[number] = episode = await self._pool.reset(start)
        return _state(episode)

    async def fork(self, number: int, original: int) -> State:
        self._prepared -= Counter([self._episode(original).task_id])
        self._episodes[number] = episode = await self._episode(original).fork()
        return _state(episode)

    async def hold(self, number: int) -> None:
        """Its clock stands still until `release`, while the driver finds room for a fork."""
        stack = AsyncExitStack()
        await stack.enter_async_context(self._episode(number)._rollout.held())
        self._holds.setdefault(number, []).append(stack)

    async def release(self, number: int) -> None:
        if holds := self._holds.get(number):
            await holds.pop().aclose()

    async def invoke(
        self, number: int, method: str, args: tuple[Any, ...], options: Mapping[str, Any]
    ) -> tuple[Any, State]:
        """What the method gave or raised, and how it left the episode."""
        episode = self._episode(number)
        try:
            value = await getattr(episode, method)(*args, **options)
        except self.expected as error:
            value = ForwardedError.of(error)
        return value, _state(episode)

    async def end(self, number: int) -> None:
        for stack in self._holds.pop(number, ()):
            await stack.aclose()
        if episode := self._episodes.pop(number, None):
            await episode.close()

    def _episode(self, number: int) -> Episode:
        if number not in self._episodes:
            raise UsageError("This episode has ended. Reset another.")
        return self._episodes[number]


def _state(episode: Episode) -> State:
    return {name: getattr(episode, name) for name in PROPERTIES}
