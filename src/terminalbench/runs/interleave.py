"""This lets several runs take turns, so that all meet the same hour and the same budget."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from terminalbench.core.aio import for_each
from terminalbench.runs.rows import Row, Slot
from terminalbench.runs.scheduler import Scheduler, Watcher


@dataclass(eq=False)
class Participant:
    """This is one run among those that take turns."""

    scheduler: Scheduler
    label: str
    total: int
    """Its attempts, the finished ones included."""
    concurrency: int
    started: int = 0

    @property
    def progress(self) -> float:
        return 1 - (self.scheduler.pending - self.started) / self.total


@dataclass(frozen=True)
class _Labelled:
    """This tells a watcher which run each attempt is of."""

    watcher: Watcher
    label: str

    def started(self, slot: Slot) -> None:
        self.watcher.started((f"{self.label}: {slot[0]}", slot[1]))

    def finished(self, row: Row) -> None:
        self.watcher.finished(replace(row, task_id=f"{self.label}: {row.task_id}"))


async def interleave(runs: Sequence[Participant], watcher: Watcher) -> None:
    """Run several runs at once, and give each free place to the one that is furthest behind.

    There are as many places as the highest concurrency, and runs that have a lower one share it.
    """
    waiting = {run: run.scheduler.slots() for run in runs}
    under_way: Counter[int] = Counter()
    """By the concurrency of their runs."""

    async def fill_place(_: int) -> None:
        # It may end once all runs are at their limits, since the other places then suffice.
        while ready := [run for run in waiting if under_way[run.concurrency] < run.concurrency]:
            run = min(ready, key=lambda one: one.progress)
            if (slot := next(waiting[run], None)) is None:
                del waiting[run]
                continue
            run.started += 1
            under_way[run.concurrency] += 1
            await run.scheduler.work(slot, _Labelled(watcher, run.label))
            under_way[run.concurrency] -= 1

    places = max((run.concurrency for run in runs), default=0)
    places = min(places, sum(run.scheduler.pending for run in runs))
    await for_each(range(places), fill_place, places)
