"""This runs a store's unfinished trials, a fixed number at a time."""

import asyncio
import logging
import random
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import Protocol

from terminalbench.core.aio import for_each
from terminalbench.core.errors import Fault, Party
from terminalbench.runs.background_builds import BackgroundBuilds
from terminalbench.runs.details import write_details
from terminalbench.runs.executors import Executor
from terminalbench.runs.image_pins import ImagePins
from terminalbench.runs.rows import Row, Slot
from terminalbench.runs.setup import RunSetup
from terminalbench.runs.store import RunStore
from terminalbench.sandbox.limits import Shortfalls
from terminalbench.tasks.task import Task
from terminalbench.trial.outcome import CONSEQUENCES, Blame
from terminalbench.trial.record import TrialRecord

log = logging.getLogger(__name__)

_FIRST_BACKOFF = 1
_MAX_BACKOFF = 60


class Watcher(Protocol):
    """A watcher is told of each attempt as it starts and ends."""

    def started(self, slot: Slot) -> None: ...

    def finished(self, row: Row) -> None: ...


def pending_slots(store: RunStore) -> Iterator[Slot]:
    for slot in store.slots():
        row = store.rows.get(slot)
        if row is None or row.is_unfinished:
            yield slot


class Scheduler:
    """This decides what runs next, what is tried again, and when the run must stop."""

    def __init__(self, setup: RunSetup, executor: Executor, store: RunStore) -> None:
        if store.plan.retry:  # Also when it is resumed.
            from terminalbench.runs.retry.executor import replaying_executor

            executor = replaying_executor(setup, store)
        self._setup, self._executor, self._store = setup, executor, store
        self._tasks = {task.id: task for task in setup.tasks.tasks}
        self._planned = {task.id: task for task in store.plan.tasks}
        self._left = Counter(task_id for task_id, _ in pending_slots(store))
        self.pending = self._left.total()
        self._shortfalls = Shortfalls()
        self._pins = ImagePins(setup, store)
        self._builds = BackgroundBuilds(setup)
        self.stopped: str | None = None
        """Why the run ended early, if it did. Trials under way were left to finish."""

    def building(self) -> AbstractAsyncContextManager[None]:
        """Within this, the images that are missing are built or pulled ahead of their trials."""
        if len(self._left) < 2 or self._setup.config.executor != "local":
            return nullcontext()
        tasks = [self._tasks[task_id] for task_id in self._left]
        return self._builds.running(tasks, lambda: self._executor.concurrency)

    async def run(self, watcher: Watcher) -> None:
        async def fill_place(_: int) -> None:
            while slot := await self._builds.next_ready(slots, self._is_stopped):
                await self.work(slot, watcher)

        # For one trial, measuring the free memory is only a delay.
        most = self._executor.concurrency if self.pending > 1 else 1
        slots, places = self.slots(), min(most, self.pending)
        if self._setup.meter.limit is None:
            await for_each(range(places), fill_place, places)
        else:  # Or the money would go to the tasks that are ready first, which is no fair sample.
            await for_each(slots, partial(self.work, watcher=watcher), places)

    def slots(self) -> Iterator[Slot]:
        """The attempts to `work` on, until the run must stop."""
        return takewhile(lambda _: not self._is_stopped(), pending_slots(self._store))

    def _is_stopped(self) -> bool:
        self.stopped = self.stopped or self._setup.meter.exhausted
        return self.stopped is not None

    async def work(self, slot: Slot, watcher: Watcher) -> None:
        watcher.started(slot)
        try:
            await self._settle(slot, watcher)
        except OSError as error:
            fault = Fault.from_os_error(Party.HARNESS, "The results cannot be written", error)
            self.stopped = fault.message
            self._store.refresh(slot)
        except asyncio.CancelledError:
            self._store.refresh(slot)  # An interrupted try has cost money too.
            raise

    async def _settle(self, slot: Slot, watcher: Watcher) -> None:
        """Try until there is a verdict, or a fault that trying again cannot mend."""
        task = self._tasks[slot[0]]
        for retries in range(self._setup.config.max_retries + 1):
            fault = (await self._try(task, slot)).fault
            if fault and fault.stops_run:
                self.stopped = self.stopped or self._setup.settings.redactor.text(fault.message)
            is_last = retries == self._setup.config.max_retries
            if not fault or not CONSEQUENCES[fault.party].retried or self.stopped or is_last:
                break
            cause = self._setup.settings.redactor.text(fault.message).partition("\n")[0]
            log.info("%s: trying again after a fault of the %s: %s", task.id, fault.party, cause)
            pause = min(_FIRST_BACKOFF * 2**retries, _MAX_BACKOFF)
            await asyncio.sleep(pause * random.uniform(1, 1.25))
        if row := self._store.refresh(slot):
            watcher.finished(row)
        self._left[task.id] -= 1
        if not self._left[task.id]:
            self._executor.release(task)
            write_details(self._store, self._planned[task.id])

    async def _try(self, task: Task, slot: Slot) -> TrialRecord:
        store = self._store
        result = await self._executor.attempt(task, store.begin(slot), partial(self._review, task))
        party = result.fault.party if result.fault else None
        store.log("finished", task=task.id, attempt=slot[1], reward=result.reward, fault=party)
        self._shortfalls.warn(task.environment.resources, result.conditions.enforced)
        return result

    async def _review(self, task: Task, result: TrialRecord) -> TrialRecord:
        if result.conditions.image and (change := await self._pins.change_in(task)):
            fault = Blame(Party.TASK, change, stops_run=True)
            return replace(result, reward=None, rewards={}, fault=fault, reason=change)
        return result
