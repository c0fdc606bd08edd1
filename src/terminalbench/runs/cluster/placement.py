"""This finds each trial a place: resources that Ray has reserved, and a worker on that node."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from terminalbench import __version__
from terminalbench.core.aio import BackgroundTasks, uninterrupted
from terminalbench.core.errors import Fault, UsageError
from terminalbench.runs.cluster.connection import connection
from terminalbench.runs.cluster.handle import WorkerHandle
from terminalbench.runs.cluster.reservations import Needs, Reservations, ReservedBlock
from terminalbench.runs.cluster.shipping import Shipper
from terminalbench.runs.cluster.worker import Worker
from terminalbench.runs.setup import TrialSetup
from terminalbench.sandbox.requirements import most_gpus
from terminalbench.tasks.task import Task

log = logging.getLogger(__name__)

MAX_LOAD = 256
"""Trials in one worker, whose turns all share one core."""

_WAITING_CPUS = 0.25
"""For a trial that declares none and mostly waits for a model, or whose sandbox is elsewhere."""
_IDLE_SECONDS = 60
"""Then a worker ends, so that an autoscaler can remove its node."""
_NEARBY_SECONDS = 2
_ACTOR_OPTIONS = {
    "num_cpus": 0,  # Its trials' reservations are what it uses.
    "max_concurrency": 100_000,
    "runtime_env": {"env_vars": {"RAY_USE_UVLOOP": "0"}},  # Sandboxes need asyncio's own loop.
}


@dataclass(frozen=True)
class Role:
    """This says what a cluster's workers are for."""

    kind: type[Worker]
    briefing: Any
    """What their `set_up` is given."""
    follow: Callable[[WorkerHandle], Awaitable[None]]
    """This runs for as long as each worker lives."""
    waits_for_model: bool
    make_room: Callable[[int], None] = lambda count: None
    """When the cluster is full, this may release up to so many places."""


@dataclass(eq=False)
class Place:
    """This is room for one trial, in a worker that has its task."""

    worker: WorkerHandle
    block: ReservedBlock
    is_released: bool = False


@asynccontextmanager
async def open_cluster(setup: TrialSetup, role: Role) -> AsyncIterator["Cluster"]:
    for task in setup.tasks.tasks:
        if most_gpus(task) and (name := setup.backends[task.id].name) != "native":
            raise UsageError(
                f"--executor ray: {task.id} needs a GPU, and {name} would not take the one that "
                "Ray assigns. Leave it out with --exclude."
            )
    async with connection():
        cluster = Cluster(setup, role)
        try:
            yield cluster
        finally:
            await uninterrupted(cluster.close())


class Cluster:
    """This holds the reservations and the workers of one run or pool."""

    def __init__(self, setup: TrialSetup, role: Role) -> None:
        self._setup, self._role = setup, role
        self._actor_class: Any = ray.remote(role.kind)
        private = {
            path for backend in set(setup.backends.values()) for path in backend.context.private
        }
        self._opening = (
            __version__,
            [Path(os.path.abspath(path)) for path in private],
            role.briefing,
        )
        self._shipper, self._reservations = Shipper(setup), Reservations(role.make_room)
        self.workers: list[WorkerHandle] = []
        self._background = BackgroundTasks()
        self._is_closed = False
        self._nodes = _nodes()
        log.info("Cluster: %d nodes, with %g CPUs", len(self._nodes), self.cpus)

    @property
    def cpus(self) -> float:
        return sum(node.get("CPU", 0) for node in self._nodes)

    def needs(self, task: Task) -> Needs:
        declared, share = task.environment.resources, 1 / self._setup.config.overcommit
        if self._setup.backends[task.id].name == "prime":
            return Needs(_WAITING_CPUS * share).fitted(self._nodes)
        cpus = declared.cpus or (_WAITING_CPUS if self._role.waits_for_model else 1)
        memory = int((declared.memory_mb or 0) * 2**20 * share)
        return Needs(cpus * share, memory, most_gpus(task)).fitted(self._nodes)

    def shortage(self, tasks: Iterable[Task]) -> str | None:
        """What all the nodes together lack for these at once, if anything."""
        self._nodes = _nodes()
        bundles = [self.needs(task).bundle() for task in tasks]
        for name, unit, size in (("CPU", "CPUs", 1), ("memory", "MB", 2**20), ("GPU", "GPUs", 1)):
            wanted, had = (
                round(sum(one.get(name, 0) for one in side) / size, 4)
                for side in (bundles, self._nodes)
            )
            if wanted > had:
                return f"{wanted:g} {unit}, and the cluster has {had:g}"
        return None

    async def place(self, task: Task) -> Place:
        """Wait for room on any node."""
        await self._shipper.shipment(task)  # Nothing is reserved while an image is built.
        block = await self._reservations.take(self.needs(task))
        return await self._occupy(self._worker_for(block), block, task)

    async def place_in(self, worker: WorkerHandle, task: Task) -> Place | None:
        """Reserve a place for the task in this worker. Return None if its node has no room."""
        if not worker.is_shared:
            return None
        try:
            async with asyncio.timeout(_NEARBY_SECONDS):
                block = await self._reservations.take(self.needs(task), worker.node)
        except TimeoutError:
            return None
        return await self._occupy(worker, block, task)

    async def _occupy(self, worker: WorkerHandle, block: ReservedBlock, task: Task) -> Place:
        place = Place(worker, block)
        worker.load += 1
        if worker.idle:
            worker.idle.cancel()
        try:
            await worker.prepared.get(task.id, partial(self._send, worker, task))
        except BaseException:
            self.release(place)
            raise
        return place

    def release(self, place: Place) -> None:
        """Safe to call twice."""
        if place.is_released or self._is_closed:
            return
        place.is_released, worker = True, place.worker
        worker.load -= 1
        if not worker.is_shared and worker in self.workers:
            self.workers.remove(worker)
            self._background.start(self._vacate(place))
            return
        if not worker.load:
            worker.idle = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._retire, worker)
        self._reservations.give_back(place.block)

    def forget(self, task: Task) -> None:
        """No more trials of it will come."""
        self._shipper.release(task)
        for worker in self.workers:
            if task.id in worker.task_ids:
                worker.task_ids.remove(task.id)
                worker.prepared.forget(task.id)
                worker.tell("forget", task.id)

    async def close(self) -> None:
        self._is_closed = True
        self._reservations.refuse_more()
        for worker in [*self.workers]:
            self._retire(worker)
        await self._background.wait()
        await self._reservations.close()
        await self._shipper.close()

    def _worker_for(self, block: ReservedBlock) -> WorkerHandle:
        options: dict[str, Any] = {"num_gpus": block.needs.gpus}
        if block.needs.gpus:  # Ray assigns GPUs to a process, so such a trial has its own.
            options["scheduling_strategy"] = PlacementGroupSchedulingStrategy(block.group, 0)
        else:
            for worker in self.workers:
                if worker.node == block.node and worker.is_shared and worker.load < MAX_LOAD:
                    return worker
            options["scheduling_strategy"] = NodeAffinitySchedulingStrategy(block.node, soft=False)
        actor = self._actor_class.options(**_ACTOR_OPTIONS, **options).remote()
        worker = WorkerHandle(actor, block.node, self._on_loss, is_shared=not block.needs.gpus)
        self.workers.append(worker)
        return worker

    async def _send(self, worker: WorkerHandle, task: Task) -> None:
        await worker.prepared.get(None, partial(self._open, worker))
        shipment = await self._shipper.shipment(task)
        while missing := await worker.call("receive", shipment):
            shipment = await self._shipper.with_image(task, shipment, missing.identity)
        worker.task_ids.add(task.id)

    async def _open(self, worker: WorkerHandle) -> None:
        await worker.call("open", *self._opening)
        self._background.start(self._follow(worker))

    async def _follow(self, worker: WorkerHandle) -> None:
        with suppress(Fault):
            await self._role.follow(worker)

    async def _vacate(self, place: Place) -> None:
        """Ray would kill a worker whose own reservation ends."""
        await place.worker.close()
        self._reservations.give_back(place.block)

    def _on_loss(self, worker: WorkerHandle) -> None:
        if worker in self.workers:
            self._reservations.withdraw(worker.node)
            self._nodes = _nodes()
            self._retire(worker)

    def _retire(self, worker: WorkerHandle) -> None:
        if worker in self.workers:
            self.workers.remove(worker)
            self._background.start(worker.close())


def _nodes() -> list[dict[str, float]]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
