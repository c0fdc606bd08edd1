"""An executor decides where a run's trials happen: here, or on a cluster."""

import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Protocol

from terminalbench.agents.protocol import attempt
from terminalbench.core.errors import needs_extra
from terminalbench.runs.records import write_result
from terminalbench.runs.setup import RunSetup, TrialSetup
from terminalbench.sandbox.limits import DEFAULT_MEMORY_MB
from terminalbench.tasks.task import Task
from terminalbench.trial.record import TrialRecord

Review = Callable[[TrialRecord], Awaitable[TrialRecord]]
"""This gives the same record, or one whose verdict was taken away."""


class Executor(Protocol):
    """An executor carries out the trials that the scheduler asks for."""

    @property
    def concurrency(self) -> int: ...

    async def attempt(self, task: Task, folder: Path, review: Review) -> TrialRecord:
        """`folder` gets the trial's files, and last of all its reviewed result."""

    def release(self, task: Task) -> None:
        """No more trials of it will come."""


class LocalExecutor:
    """This runs trials in this process."""

    def __init__(self, setup: RunSetup) -> None:
        self._setup = setup

    @property
    def concurrency(self) -> int:
        return local_concurrency(self._setup)

    async def attempt(self, task: Task, folder: Path, review: Review) -> TrialRecord:
        setup = self._setup
        async with setup.backends[task.id].reserve(task):
            record = await attempt(setup.agent, setup.trial(task, folder, setup.agent_info))
        write_result(folder, record := await review(record), setup.settings.redactor)
        return record

    def release(self, task: Task) -> None:
        pass


@asynccontextmanager
async def open_executor(setup: RunSetup) -> AsyncIterator[Executor]:
    if setup.config.executor == "local":
        await setup.prepare()
        yield LocalExecutor(setup)
        return
    with needs_extra("ray", "--executor ray"):
        from terminalbench.runs.cluster.driver import connected

    async with connected(setup) as executor:
        yield executor


def local_concurrency(setup: TrialSetup) -> int:
    """Count the trials that the free memory holds at their limits, without swamping the cores."""
    if setup.config.task_concurrency:
        return setup.config.task_concurrency
    # A trial with a model spends most of its time waiting for it.
    has_model = isinstance(setup, RunSetup) and setup.model
    most = max(4, (os.cpu_count() or 1) * (4 if has_model else 1))
    for backend in set(setup.backends.values()):
        tasks = (task for task in setup.tasks.tasks if setup.backends[task.id] is backend)
        largest = max(task.environment.resources.memory_mb or DEFAULT_MEMORY_MB for task in tasks)
        if (free := backend.free_memory_mb()) is not None:
            most = min(most, free // largest)
    return max(1, most)
