"""A run gets the images that it lacks in the background, while its ready tasks run."""

import asyncio
import heapq
import itertools
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, suppress

from terminalbench.core import timers
from terminalbench.core.aio import for_each, uninterrupted
from terminalbench.core.errors import Fault
from terminalbench.runs.rows import Slot
from terminalbench.runs.setup import TrialSetup
from terminalbench.sandbox.images import KeepsImages
from terminalbench.sandbox.limits import cores_here
from terminalbench.sandbox.requirements import containers, environments
from terminalbench.tasks.edits import refuse_edited_task
from terminalbench.tasks.task import HOST_IMAGE, Task

_LEAST_AT_ONCE = 4
"""Builds wait for downloads much of the time."""


class BackgroundBuilds:
    """This builds or pulls tasks' images, and holds back the attempts that wait for them."""

    def __init__(self, setup: TrialSetup) -> None:
        self._setup = setup
        self._held: dict[str, list[tuple[int, Slot]]] = {}
        """For each task whose images are not ready, its attempts that had their turn, numbered."""
        self._released: list[tuple[int, Slot]] = []
        self._numbers = itertools.count()
        self._changed = asyncio.Event()

    @asynccontextmanager
    async def running(
        self, tasks: Sequence[Task], concurrency: Callable[[], int]
    ) -> AsyncIterator[None]:
        lacking = [task for task in tasks if not await self._is_ready(task)]
        self._held = {task.id: [] for task in lacking}
        at_once = min(concurrency(), max(_LEAST_AT_ONCE, cores_here())) if lacking else 0
        working = asyncio.create_task(for_each(lacking, self._prepare, at_once))
        try:
            yield
        finally:
            working.cancel()
            await uninterrupted(asyncio.wait([working]))

    async def next_ready(
        self, slots: Iterator[Slot], is_stopped: Callable[[], bool]
    ) -> Slot | None:
        """The earliest attempt that can start. None if there are no more, or the run must stop."""
        while True:
            for slot in () if self._released else slots:
                if slot[0] not in self._held:
                    return slot
                self._held[slot[0]].append((next(self._numbers), slot))
            if not (self._released or any(self._held.values())) or is_stopped():
                self._changed.set()  # The others who wait must end too.
                return None
            if self._released:
                return heapq.heappop(self._released)[1]
            self._changed.clear()
            await self._changed.wait()

    async def _is_ready(self, task: Task) -> bool:
        backend = self._setup.backends[task.id]
        if isinstance(backend, KeepsImages):
            with suppress(Fault, ValueError):  # Its trials will meet the same, and say so.
                for image in (one.image for one in containers(task) if one.image != HOST_IMAGE):
                    if not await backend.images.identity(image):
                        return False
        return True

    async def _prepare(self, task: Task) -> None:
        with suppress(Exception):  # Its trials meet the same failure, and record it.
            refuse_edited_task(task)  # Or the image would be kept under the old files' digest.
            for environment in environments(task):
                async with timers.timeout(environment.start_timeout):
                    await self._setup.backends[task.id].prepare(environment)
        for attempt in self._held.pop(task.id):
            heapq.heappush(self._released, attempt)
        self._changed.set()
