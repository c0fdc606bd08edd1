"""This starts sandboxes ahead of time, so that a rollout is there when it is asked for."""

import asyncio
import os
import tempfile
import uuid
import weakref
from collections.abc import Iterable, Mapping
from contextlib import AsyncExitStack, suppress
from functools import partial
from pathlib import Path

from terminalbench import __version__
from terminalbench.agents.inputs.accepts import AS_TEXT, refuse_inputs
from terminalbench.agents.inputs.prepare import prepare_inputs
from terminalbench.agents.inputs.text import described_instruction
from terminalbench.api.evaluation import EvalOptions, checked_options
from terminalbench.api.training.fork.copy import restore
from terminalbench.api.training.fork.snapshot import Snapshot
from terminalbench.api.training.rollout import Rollout
from terminalbench.core.aio import BackgroundTasks, uninterrupted
from terminalbench.core.errors import Fault, Party, UsageError, suggest
from terminalbench.core.paths import absolute_path
from terminalbench.runs.config import SETTINGS, make_config
from terminalbench.runs.executors import local_concurrency
from terminalbench.runs.loading import load_tasks
from terminalbench.runs.plan import file_name
from terminalbench.runs.setup import TrialSetup, set_up_trials
from terminalbench.sandbox.census import not_ours
from terminalbench.sandbox.launch import KEEP_ALIVE
from terminalbench.sandbox.limits import Shortfalls
from terminalbench.sandbox.requirements import needs_gpus
from terminalbench.tasks.load import TaskSet
from terminalbench.tasks.task import Task
from terminalbench.trial.agent_inputs import AgentInputs
from terminalbench.trial.trial import AgentInfo

_AGENT = AgentInfo("trainer", __version__)
FOR_RUNS_ONLY = (
    *("k", "max_cost", "max_retries", "run_id"),
    *("from_runs", "from_any_address", "from_same_tests"),
)
"""No kind of pool takes these options."""
NOT_OPEN = "The pool is not open. Use it in `async with`."


def task_named(task_id: str, tasks: Mapping[str, Task]) -> Task:
    """Find one of a pool's tasks. The id comes from a trainer, so it may not even be a string."""
    if task_id not in tasks:
        raise UsageError(f"The pool has no task {task_id!r}.{suggest(str(task_id), tasks)}")
    return tasks[task_id]


class WarmPool:
    """This holds a dataset's back ends, and the sandboxes that wait for a trainer."""

    def __init__(
        self,
        tasks: str | os.PathLike[str],
        ready: int,
        options: EvalOptions,
        loaded: TaskSet | None = None,
    ) -> None:
        """`ready` sandboxes are kept started, for the tasks that were taken last."""
        given = checked_options(options)
        for name in given:
            if name in (*FOR_RUNS_ONLY, "max_trial_cost") or SETTINGS[name].group == "agent":
                raise UsageError(f"{name} is for a run with an agent of ours. Leave it out.")
        self._keeps_logs = "results_dir" in given
        self._config = make_config(os.fspath(tasks), layers=[{"keep_changes_mb": 0}, given])
        self._loaded: TaskSet = loaded or load_tasks(self._config, has_agent=False)
        refuse_inputs("An episode", AS_TEXT, self._loaded.tasks, AgentInputs())
        self.tasks = {task.id: task for task in self._loaded.tasks}
        self._ready = ready
        self._shortfalls = Shortfalls()
        self._waiting: list[tuple[str, asyncio.Task[Rollout]]] = []
        """Oldest first."""
        self._discarding = BackgroundTasks()
        self._rollouts: weakref.WeakSet[Rollout] = weakref.WeakSet()
        self._stack = AsyncExitStack()
        self._setup: TrialSetup | None = None

    async def open(self, setup: TrialSetup | None = None) -> TrialSetup:
        """A cluster's worker brings its own `setup`, and adds to `tasks` as they arrive."""
        self._setup = setup or await self._stack.enter_async_context(
            set_up_trials(self._config, self._loaded)
        )
        # More at once would only make each of them late.
        self._starting = asyncio.Semaphore(local_concurrency(self._setup))
        self._folder = Path(
            absolute_path(self._config.results_dir)
            if self._keeps_logs
            else self._stack.enter_context(tempfile.TemporaryDirectory(prefix="tbench-"))
        )
        return self._setup

    async def close(self) -> None:
        self._setup = None
        await uninterrupted(self._close())

    async def prepare(self, task: Task, count: int) -> None:
        if not needs_gpus(task):  # A waiting sandbox would keep them from an episode.
            await asyncio.shield(asyncio.gather(*(self._start_ahead(task) for _ in range(count))))

    async def take(
        self, task: Task, snapshot: Snapshot | None = None, *, may_wait: bool = True
    ) -> Rollout:
        """Hand out a started rollout of the task, and start its clock."""
        start = partial(self._take_and_replace, task, may_wait)
        if snapshot:
            return await restore(snapshot, start)
        rollout = await start()
        rollout.trial.restart_clock()
        return rollout

    async def take_all(self, wanted: Iterable[tuple[Task, Snapshot | None]]) -> list[Rollout]:
        """Hand out a rollout for each task. If one cannot start, the others are closed."""
        taking = [asyncio.create_task(self.take(*each, may_wait=False)) for each in wanted]
        try:
            return await asyncio.gather(*taking)
        except BaseException:
            for each in taking:
                self._discard(each)
            raise

    def task(self, task_id: str) -> Task:
        if self._setup is None:
            raise UsageError(NOT_OPEN)
        return task_named(task_id, self.tasks)

    async def _take_and_replace(self, task: Task, may_wait: bool = False) -> Rollout:
        if needs_gpus(task):
            return await self._start(self.task(task.id), may_wait)
        rollout = await self._take(self.task(task.id))
        if len(self._waiting) == self._ready > 0 and task.id not in dict(self._waiting):
            self._discard(self._waiting.pop(0)[1])
        if len(self._waiting) < self._ready:
            self._start_ahead(task)
        return rollout

    async def _take(self, task: Task) -> Rollout:
        while entry := next((each for each in self._waiting if each[0] == task.id), None):
            self._waiting.remove(entry)
            with suppress(Fault):  # It may have died while it waited.
                rollout = await entry[1]
                async with rollout.closed_on_error():
                    rollout.observation = await rollout.trial.step([])
                if not rollout.observation.shell_exited:
                    return rollout
                await rollout.close()
        return await self._start(task)

    def _start_ahead(self, task: Task) -> asyncio.Task[Rollout]:
        self._waiting.append((task.id, asyncio.create_task(self._start(task))))
        return self._waiting[-1][1]

    async def _start(self, task: Task, may_wait: bool = False) -> Rollout:
        setup = self._setup
        assert setup
        folder = self._folder / file_name(task.id) / uuid.uuid4().hex[:12]
        trial = setup.trial(task, folder, _AGENT)
        rollout = Rollout(trial, partial(self._take_and_replace, task), keeps_logs=self._keeps_logs)
        self._rollouts.add(rollout)
        try:
            await rollout.gpus.take(trial.backend, task, may_wait=may_wait)
            async with self._starting:
                await rollout.gpus.run(trial.reset())
                await prepare_inputs(trial, AS_TEXT)
                trial.hold_clock()
                rollout.instruction = await described_instruction(trial)
                rollout.observation = await trial.step([])
                sandbox = trial.sandbox
                self._shortfalls.warn(task.environment.resources, sandbox.facts.limits)
                if sandbox.facts.starts_service or trial.current.setup:
                    lines, idle = await sandbox.processes(), {*map(" ".join, KEEP_ALIVE)}
                    rollout.keep_alive.update(line for line in lines if line in idle)
                    others = not_ours(lines, sandbox.facts.tools, has_shell=trial.has_shell)
                    rollout.began_alone = idle.issuperset(others)
                rollout.began_alone &= not task.environment.compose
        except BaseException as error:
            await rollout.close()
            if isinstance(error, OSError):
                raise Fault.from_os_error(
                    Party.HARNESS, "The episode did not start", error
                ) from None
            raise
        return rollout

    def _discard(self, starting: asyncio.Task[Rollout]) -> None:
        async def discard() -> None:
            [rollout] = await asyncio.gather(starting, return_exceptions=True)
            if isinstance(rollout, Rollout):
                await rollout.close()

        starting.cancel()
        self._discarding.start(discard())

    async def _close(self) -> None:
        async with self._stack:
            while self._waiting:
                self._discard(self._waiting.pop()[1])
            await asyncio.gather(*self._discarding, *(each.close() for each in self._rollouts))
