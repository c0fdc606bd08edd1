"""This starts a pool's episodes on the nodes of a Ray cluster."""

import asyncio
import itertools
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from typing import Any

from terminalbench.api.training.episode import Episode, Snapshot
from terminalbench.api.training.episode_worker import EpisodeWorker, PoolSetup
from terminalbench.api.training.remote_episode import RemoteEpisode
from terminalbench.api.training.warm_pool import WarmPool
from terminalbench.core.aio import BackgroundTasks, for_each, uninterrupted
from terminalbench.core.errors import Fault, UsageError
from terminalbench.core.paths import absolute_path
from terminalbench.runs.cluster.handle import WorkerHandle
from terminalbench.runs.cluster.placement import Place, Role, open_cluster
from terminalbench.tasks.task import Task


class ClusterPool:
    """This reserves a place for each sandbox, and leaves the rest to a local pool in its worker."""

    def __init__(self, warm_pool: WarmPool, ready: int, options: dict[str, Any]) -> None:
        """`warm_pool` only has the tasks and builds their images. It starts no sandbox."""
        self._warm_pool, self._ready = warm_pool, ready
        self._options = options | {"executor": "local"}
        if "results_dir" in options:  # A worker has another working directory.
            self._options["results_dir"] = absolute_path(options["results_dir"])
        self._waiting: list[tuple[str, asyncio.Task[Place]]] = []
        """The sandboxes that are started ahead, oldest first."""
        self._episodes: dict[RemoteEpisode, Place] = {}
        self._numbers = itertools.count()
        self._background = BackgroundTasks()

    async def open(self) -> None:
        async with AsyncExitStack() as stack:
            setup = await self._warm_pool.open()
            stack.push_async_callback(self._warm_pool.close)
            config = replace(setup.config, executor="local")
            briefing = PoolSetup(config, self._options, setup.settings.redactor)
            role = Role(EpisodeWorker, briefing, self._follow, True, self._make_room)
            self._cluster = await stack.enter_async_context(open_cluster(setup, role))
            self._placing_batch = asyncio.Lock()
            self._stack = stack.pop_all()

    async def close(self) -> None:
        await uninterrupted(self._close())

    async def prepare(self, task_id: str, count: int) -> None:
        task = self._warm_pool.task(task_id)
        self._require_room([task] * count)
        if starting := [self._start_ahead(task) for _ in range(count)]:
            await asyncio.wait(starting)
        for one in starting:
            if not one.cancelled():  # To make room for an episode.
                one.result()

    async def reset(self, start: str | Snapshot) -> Episode:
        task = self._task(start)
        return await self._begin(task, await self._place(task), start)

    async def reset_all(self, starts: Sequence[str | Snapshot]) -> list[Episode]:
        tasks = [*map(self._task, starts)]
        self._require_room(tasks)
        places: dict[int, Place] = {}
        episodes: dict[int, Episode] = {}

        async def place(index: int) -> None:
            places[index] = await self._place(tasks[index])

        async def begin(index: int) -> None:
            episodes[index] = await self._begin(tasks[index], places.pop(index), starts[index])

        indices = range(len(tasks))
        try:
            # Two batches that each held half of the cluster would wait for ever.
            async with self._placing_batch:
                await for_each(indices, place, len(tasks))
            await for_each(indices, begin, len(tasks))
        except BaseException:
            for index, unused in places.items():  # Its sandbox may have been prepared.
                self._background.start(self._vacate(tasks[index].id, unused))
            await uninterrupted(asyncio.gather(*(one.close() for one in episodes.values())))
            raise
        return [episodes[index] for index in indices]

    def _task(self, start: str | Snapshot) -> Task:
        return self._warm_pool.task(start.task_id if isinstance(start, Snapshot) else start)

    def _require_room(self, tasks: Sequence[Task]) -> None:
        if shortage := self._cluster.shortage(tasks):
            raise UsageError(
                f"{len(tasks)} sandboxes at once need {shortage}. Ask for fewer, add nodes, or "
                "reserve less for each with the option `overcommit`."
            )

    async def _place(self, task: Task) -> Place:
        while entry := next((each for each in self._waiting if each[0] == task.id), None):
            self._waiting.remove(entry)
            with suppress(Fault):  # Its worker may have been lost.
                try:
                    place = await entry[1]
                except asyncio.CancelledError:
                    self._discard(*entry)
                    raise
                if not place.worker.loss:
                    return place
                self._cluster.release(place)
        return await self._cluster.place(task)

    async def _begin(self, task: Task, place: Place, start: str | Snapshot) -> Episode:
        await (episode := self._episode(task, place))._begin("reset", start)
        if len(self._waiting) == self._ready > 0 and task.id not in dict(self._waiting):
            self._discard(*self._waiting.pop(0))
        if len(self._waiting) < self._ready:
            self._start_ahead(task)
        return episode

    async def _fork(self, original: RemoteEpisode) -> Episode:
        worker, number = original._worker, original._number
        holding = asyncio.ensure_future(worker.call("hold", number))
        try:
            await uninterrupted(holding)
            return await self._fork_held(original)
        finally:
            if not holding.exception():
                with suppress(Fault):  # Its worker was lost.
                    await uninterrupted(worker.call("release", number))

    async def _fork_held(self, original: RemoteEpisode) -> Episode:
        """Beside the original if there is room, since that is cheaper than by a snapshot."""
        task = self._warm_pool.task(original.task_id)
        if place := await self._cluster.place_in(original._worker, task):
            await (episode := self._episode(task, place))._begin("fork", original._number)
            return episode
        return await self.reset(await original.snapshot())

    def _episode(self, task: Task, place: Place) -> RemoteEpisode:
        episode = RemoteEpisode(task.id, place.worker, next(self._numbers), self._fork, self._ended)
        self._episodes[episode] = place
        return episode

    def _ended(self, episode: RemoteEpisode) -> None:
        if place := self._episodes.pop(episode, None):
            self._cluster.release(place)

    def _start_ahead(self, task: Task) -> asyncio.Task[Place]:
        async def start() -> Place:
            place = await self._cluster.place(task)
            try:
                await place.worker.call("prepare", task.id)
            except asyncio.CancelledError:  # The worker starts the sandbox all the same.
                self._background.start(self._vacate(task.id, place))
                raise
            except BaseException:
                self._cluster.release(place)
                raise
            return place

        self._waiting.append((task.id, starting := self._background.start(start())))
        return starting

    def _discard(self, task_id: str, starting: asyncio.Task[Place]) -> None:
        if not (starting.cancel() or starting.cancelled() or starting.exception()):
            self._background.start(self._vacate(task_id, starting.result()))

    async def _vacate(self, task_id: str, place: Place) -> None:
        try:
            with suppress(Fault):
                await place.worker.call("discard", task_id)
        finally:
            self._cluster.release(place)

    def _make_room(self, count: int) -> None:
        """Sandboxes that were started ahead must not keep an episode waiting."""
        for _ in range(min(count, len(self._waiting))):
            self._discard(*self._waiting.pop())

    async def _follow(self, worker: WorkerHandle) -> None:
        with suppress(Fault):
            await worker.call("outlast")
        for episode in [one for one, place in self._episodes.items() if place.worker is worker]:
            episode._give_up(worker.loss)
        for entry in [*self._waiting]:
            if entry[1].done() and not entry[1].exception() and entry[1].result().worker is worker:
                self._waiting.remove(entry)
                self._cluster.release(entry[1].result())

    async def _close(self) -> None:
        async with self._stack:
            self._ready, self._waiting = 0, []
            for episode in [*self._episodes]:
                episode._give_up()
            while self._background:
                self._background.cancel()
                await self._background.wait()
                await asyncio.sleep(0)
