"""Where a run's trials happen: here, or on a cluster."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Protocol

from terminalbench.agents.protocol import attempt
from terminalbench.core.errors import needs_extra
from terminalbench.runs.setup import Setup
from terminalbench.sandbox.limits import DEFAULT_MEMORY_MB
from terminalbench.tasks.task import Task
from terminalbench.trial.outcome import Attempt


class Executor(Protocol):
    @property
    def concurrency(self) -> int: ...

    async def attempt(self, task: Task, folder: Path) -> Attempt:
        """`folder` gets the trial's files."""

    def release(self, task: Task) -> None:
        """No more trials of it will come."""


class LocalExecutor:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup

    @property
    def concurrency(self) -> int:
        return local_concurrency(self._setup)

    async def attempt(self, task: Task, folder: Path) -> Attempt:
        return await attempt(self._setup.agent, self._setup.trial(task, folder))

    def release(self, task: Task) -> None:
        pass


@asynccontextmanager
async def open_executor(setup: Setup) -> AsyncIterator[Executor]:
    if setup.options.executor == "local":
        await setup.prepare()
        yield LocalExecutor(setup)
        return
    with needs_extra("ray", "--executor ray"):
        from terminalbench.runs.cluster.driver import connected

    async with connected(setup) as executor:
        yield executor


def local_concurrency(setup: Setup) -> int:
    """As many as the free memory holds at their limits, unless the cores would be swamped."""
    if setup.options.task_concurrency:
        return setup.options.task_concurrency
    # A trial with a model spends most of its time waiting for it.
    most = max(4, (os.cpu_count() or 1) * (4 if setup.model else 1))
    for backend in set(setup.backends.by_task.values()):
        tasks = (task for task in setup.tasks.tasks if setup.backends.by_task[task.id] is backend)
        largest = max(task.environment.resources.memory_mb or DEFAULT_MEMORY_MB for task in tasks)
        if (free := backend.free_memory_mb()) is not None:
            most = min(most, free // largest)
    return max(1, most)
