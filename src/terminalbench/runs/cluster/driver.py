"""The driver hands each trial to a worker, and decides which results count.

A worker writes a try's result as drafts, which the driver renames. So a worker that was given up
for lost can finish no try, whenever it writes.
"""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from weakref import WeakKeyDictionary

from terminalbench.core.errors import Fault, Party
from terminalbench.runs.cluster.handle import WorkerHandle
from terminalbench.runs.cluster.messages import (
    LIVE_FILES,
    TrialResponse,
    WorkerReport,
    WorkerSetup,
    draft_of,
)
from terminalbench.runs.cluster.placement import Cluster, Role, open_cluster
from terminalbench.runs.cluster.trial_worker import TrialWorker
from terminalbench.runs.records import RESULT, RESULT_FILES, Try, result_files, write_result
from terminalbench.runs.setup import RunSetup
from terminalbench.tasks.task import Task
from terminalbench.trial.log import read_events
from terminalbench.trial.record import TrialRecord
from terminalbench.trial.trial import EVENTS

_SECONDS_A_REPORT = 0.002
"""Reports from all the workers together come no faster, so that they cannot swamp the driver."""


@asynccontextmanager
async def connected(setup: RunSetup) -> AsyncIterator["RayExecutor"]:
    executor = RayExecutor(setup)
    role = Role(TrialWorker, WorkerSetup.of(setup), executor.follow, setup.model is not None)
    async with open_cluster(setup, role) as executor.cluster:
        yield executor


class RayExecutor:
    """This runs trials in workers on the nodes of a Ray cluster."""

    cluster: Cluster

    def __init__(self, setup: RunSetup) -> None:
        self._setup = setup
        self._marker = f".{os.urandom(8).hex()}.driver"
        self._running: set[Path] = set()
        """The folders that may take what their workers append."""
        self._spent: WeakKeyDictionary[WorkerHandle, float] = WeakKeyDictionary()

    @property
    def concurrency(self) -> int:
        lightest = min(self.cluster.needs(task).cpus for task in self._setup.tasks.tasks)
        return self._setup.config.task_concurrency or max(1, int(self.cluster.cpus / lightest))

    async def attempt(
        self, task: Task, folder: Path, review: Callable[[TrialRecord], Awaitable[TrialRecord]]
    ) -> TrialRecord:
        folder, redactor = folder.absolute(), self._setup.settings.redactor
        (marker := folder / self._marker).touch()
        try:
            sent = await self._run(task, marker)
        except Fault as fault:
            record = await self._abandoned(task, folder, fault)
            write_result(folder, record, redactor)
            for name in RESULT_FILES:
                draft_of(folder, name).unlink(missing_ok=True)
            return record
        finally:
            marker.unlink()
        if (record := await review(sent)) is not sent:
            text = result_files(record, redactor)[RESULT]
            draft_of(folder, RESULT).write_bytes(text.encode(errors="replace"))
        for name in RESULT_FILES:
            draft_of(folder, name).replace(folder / name)
        return record

    def release(self, task: Task) -> None:
        self.cluster.forget(task)

    async def follow(self, worker: WorkerHandle) -> None:
        """Keep the cost and the live files of a worker's trials up to date."""
        meter = self._setup.meter
        try:
            while True:
                others = sum(cost for key, cost in meter.under_way.items() if key is not worker)
                elsewhere = meter.spent - self._spent.get(worker, 0) + others
                progress: WorkerReport = await worker.call("report", elsewhere)
                self._charge(worker, progress.spent)
                meter.under_way[worker] = progress.under_way
                for path, data in progress.appended:
                    if path.parent in self._running:
                        # A full disk is met again when the trial ends.
                        with suppress(OSError), path.open("ab") as file:
                            file.write(data)
                await asyncio.sleep(_SECONDS_A_REPORT * len(self.cluster.workers))
        finally:
            streaming = meter.under_way.pop(worker, 0)
            meter.charge(streaming if worker.loss else 0)

    async def _run(self, task: Task, marker: Path) -> TrialRecord:
        place, folder = await self.cluster.place(task), marker.parent
        worker = place.worker
        self._running.add(folder)
        try:
            response: TrialResponse = await worker.call(
                "attempt", task.id, marker, if_cancelled=partial(self._keep, worker, folder)
            )
        finally:
            self._running.discard(folder)
            self.cluster.release(place)
        self._keep(worker, folder, response)
        if not response.record:
            raise Fault(Party.HARNESS, "Its worker was told to stop.")
        return response.record

    def _keep(self, worker: WorkerHandle, folder: Path, response: TrialResponse) -> None:
        self._charge(worker, response.spent)
        if response.files is not None:
            for name in LIVE_FILES:
                (folder / name).unlink(missing_ok=True)
            response.files.write_to(folder)

    def _charge(self, worker: WorkerHandle, total: float) -> None:
        """Reports and responses may overtake each other."""
        if total > (known := self._spent.get(worker, 0)):
            self._spent[worker] = total
            self._setup.meter.charge(total - known)

    async def _abandoned(self, task: Task, folder: Path, fault: Fault) -> TrialRecord:
        """The record of a try that gave none, with the turns and the cost that it had logged."""
        record = await self._setup.trial(task, folder, self._setup.agent_info).abandon(fault)
        if not (folder / EVENTS).exists():
            return record
        turns = (one["step"] for one in read_events(folder / EVENTS) if one["event"] == "turn")
        steps = [*{step["step_id"]: step for step in turns}.values()]
        counted = [step["metrics"] for step in steps if "metrics" in step]
        logged = Try(folder, [])
        metrics = replace(
            record.metrics,
            turns=sum(step["source"] == "agent" for step in steps),
            calls=len(counted),
            cost_usd=logged.spent,
            estimated_cost_usd=logged.estimated_cost,
            prompt_tokens=sum(one["prompt_tokens"] for one in counted),
            completion_tokens=sum(one["completion_tokens"] for one in counted),
            cached_tokens=sum(one["cached_tokens"] for one in counted),
        )
        trajectory = record.trajectory | {"steps": steps} if steps else record.trajectory
        del trajectory["final_metrics"]
        return replace(record, metrics=metrics, trajectory=trajectory)
