"""A control is a run of a step's tests on the untouched task or on its reference solution.

A control is run only when a verdict depends on it, and then once for all of a run's attempts.
"""

import os
import posixpath
import tempfile
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from terminalbench.core.errors import Fault, Party
from terminalbench.core.timers import running_time
from terminalbench.sandbox.clock import time_limit
from terminalbench.sandbox.commands import run
from terminalbench.sandbox.protocol import Command, Sandbox
from terminalbench.tasks.task import ShellLine, Solution, Step
from terminalbench.trial.artifacts import collect
from terminalbench.trial.grading.doubt import ProgramWatch
from terminalbench.trial.grading.step_tests import StepTests, Work
from terminalbench.trial.grading.symptoms import Symptoms
from terminalbench.trial.readiness import prepare_step
from terminalbench.trial.terminal.cast import Cast

if TYPE_CHECKING:
    from terminalbench.trial.grading.canary_run import CanaryRun

T = TypeVar("T")

_SOLUTION_SECONDS = 600
"""For a task that gives the agent no limit."""


@dataclass(frozen=True)
class Control:
    """This is the result of a control that ran the tests as they are."""

    reward: float | None
    symptoms: Symptoms
    changed_names: frozenset[str]
    """Of the files that the solution changed."""
    touched: frozenset[str]
    """The programs, and folders of programs, that the tests themselves changed."""
    ended: float
    has_whole_artifacts: bool


class Controls:
    """This runs the controls of one step, and caches their results.

    A method gives None if the task has no such control, or cannot get as far as its tests.
    """

    def __init__(self, tests: StepTests) -> None:
        self._tests = tests
        self._steps = tests.task.steps[: tests.number + 1]
        self._cache = tests.settings.controls

    async def plain(self, *, solved: bool) -> Control | None:
        return await self._once("plain", solved, self._plain)

    async def with_canary(self, *, solved: bool) -> "CanaryRun | None":
        from terminalbench.trial.grading.canary_run import run_canary

        return await self._once("canary", solved, partial(run_canary, self._tests))

    async def on_same_network(
        self, symptoms: Symptoms, since: float, *, solved: bool
    ) -> Control | None:
        """The plain control, run again if it ended before `since` and met other downloads."""
        control = await self.plain(solved=solved)
        if control and control.ended < since and symptoms.network_differs(control.symptoms):
            if control is await self.plain(solved=solved):
                self._cache.forget(self._key("plain", solved))
            return await self.plain(solved=solved)
        return control

    async def is_ready(self) -> bool:
        """Whether the step can begin after the reference solutions of those before it."""

        async def prepare() -> bool:
            try:
                async with self._work(self._steps[:-1]):
                    return True
            except Fault as fault:
                _reraise_outside(fault)
            return False

        return bool(await self._cache.get(self._key("ready", True), prepare))

    def _key(self, kind: str, solved: bool) -> tuple[object, ...]:
        return self._tests.task.id, self._tests.task.digest, self._tests.number, kind, solved

    async def _once(
        self, kind: str, solved: bool, grade: Callable[[Work], Coroutine[Any, Any, T]]
    ) -> T | None:
        if solved and (not (solution := self._tests.step.solution) or solution.missing_variables):
            return None

        async def control() -> T | None:
            try:
                async with self._work(self._steps if solved else ()) as work:
                    return await grade(work)
            except Fault as fault:
                _reraise_outside(fault)
            return None

        result: T | None = await self._cache.get(self._key(kind, solved), control)
        return result

    async def _plain(self, work: Work) -> Control:
        verifier = self._tests.step.verifier
        programs = await ProgramWatch.watch(work.sandbox, verifier)
        verdict = (await self._tests.run(work)).verdict
        return Control(
            verdict.reward,
            Symptoms.of(verdict, verifier),
            frozenset(posixpath.basename(change.path) for change in work.changes),
            await programs.touched(),
            running_time(),
            all(item.complete for item in work.artifacts),
        )

    @asynccontextmanager
    async def _work(self, solved: tuple[Step, ...]) -> AsyncIterator[Work]:
        async with self._tests.fresh() as sandbox:
            await sandbox.mark()
            shell: dict[str, str] = {}
            for number, step in enumerate(self._steps):
                await sandbox.set_network(self._tests.task.environment.network)
                await prepare_step(sandbox, step)
                if number < len(solved) and step.solution:
                    shell = await self._solve(sandbox, step, step.solution)
            with tempfile.TemporaryFile() as archive:
                changes = await sandbox.changes(archive, 0)
            artifacts, _ = await collect(sandbox, self._tests.step)
            yield Work(sandbox, changes.files, shell, artifacts, is_disposable=True)

    async def _solve(self, sandbox: Sandbox, step: Step, solution: Solution) -> dict[str, str]:
        """Returns the shell's variables, for tests that run in it."""
        settings, user = self._tests.settings, step.agent.user
        await sandbox.set_network(self._tests.task.agent_network(step))
        if solution.files:
            await sandbox.upload(solution.files, solution.directory)
        # The task's own limit: the one given for the agent may be too short for any solution.
        seconds = (step.agent.timeout or _SOLUTION_SECONDS) * max(
            settings.agent_timeout_multiplier, 1
        )
        if solution.argv:
            command = Command(solution_argv(sandbox, solution), user=user, env=solution.env)
            await run(sandbox, command, timeout=seconds, limit=2**16)
        if not solution.typed:
            return {}
        from terminalbench.trial.terminal.terminal import Terminal

        cast = Cast(Path(os.devnull), settings.terminal_size, settings.redactor)
        in_shell = step.verifier.shell == "agent"
        with closing(Terminal(sandbox, cast, settings.terminal_size)) as terminal:
            await terminal.open(user, keep_state=in_shell)
            try:
                async with time_limit(sandbox, seconds):
                    for item in solution.typed:
                        if isinstance(item, ShellLine):
                            await terminal.run_line(item.text, item.timeout)
                        else:
                            await terminal.press(item)
            except TimeoutError:
                await terminal.stop_foreground()
            return await terminal.variables() if in_shell else {}


def solution_argv(sandbox: Sandbox, solution: Solution) -> tuple[str, ...]:
    if solution.log:
        return sandbox.facts.tools.script("logged", solution.log, *solution.argv)
    return solution.argv


def _reraise_outside(fault: Fault) -> None:
    """A failure of the machine says nothing of the task, so it must not be cached."""
    if fault.party in (Party.SANDBOX, Party.HARNESS):
        raise fault
