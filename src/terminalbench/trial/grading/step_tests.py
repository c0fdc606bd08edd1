"""This module runs a step's tests, out of the agent's reach, and reads their verdict."""

import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace

from terminalbench.core.errors import Fault
from terminalbench.core.timers import running_time, suspensions_since
from terminalbench.sandbox.clock import Clock
from terminalbench.sandbox.commands import BoundedOutput, complete
from terminalbench.sandbox.protocol import Backend, Change, Command, RefusedConnection, Sandbox
from terminalbench.tasks.grading import grade
from terminalbench.tasks.task import REWARD_DIR, TESTS_DIR, Environment, Task, Verifier
from terminalbench.tasks.tree import Tree
from terminalbench.trial.artifacts import Collected, deliver, run_hooks
from terminalbench.trial.grading.agent_trajectory import TrajectoryFile
from terminalbench.trial.grading.cpu_queue import CpuQueue
from terminalbench.trial.grading.sources import source_texts
from terminalbench.trial.outcome import Blame, StepVerdict
from terminalbench.trial.readiness import start_sandbox
from terminalbench.trial.settings import TrialSettings
from terminalbench.trial.snapshot import ChangedFiles

MAX_SOURCES = 16 * 2**20
MAX_VERIFIER_FILES = 16 * 2**20
# Harbor sends the tests' output there, and some read it back.
_OUTPUT_FILE = f"{REWARD_DIR}/test-stdout.txt"
_NAMES_OUTPUT = re.compile(r"""[/"']test-stdout\.txt""")

_TERMINAL = {"TERM": "xterm-256color", "COLUMNS": "160", "LINES": "40"}
# With these, the agent's shell would choose code for the tests' shell to run.
_NOT_INHERITED = ("BASH_ENV", "ENV", "BASHOPTS", "SHELLOPTS", "PS4")


@dataclass(frozen=True)
class TestRun:
    """This is the result of one run of the tests."""

    verdict: StepVerdict
    files: Tree
    """What the tests left beside their reward."""
    may_be_late: bool = False
    """Their time ran out while the harness was suspended, so nothing shows that they kept to it."""
    refused: Mapping[RefusedConnection, int] = field(default_factory=dict)
    """By the network policy of a separate verifier."""


@dataclass(frozen=True)
class Work:
    """This is the work to grade: an agent's, a copy of that, or a control's."""

    sandbox: Sandbox
    changes: Sequence[Change] = ()
    shell: Mapping[str, str] = field(default_factory=dict)
    """The variables of the agent's shell, if the tests are to run in it."""
    artifacts: Sequence[Collected] = ()
    files: Callable[[], Awaitable[ChangedFiles]] | None = None
    """Gets the changed files. It is None if they would not make an exact copy."""
    is_disposable: bool = False
    """Nothing else will use this sandbox."""
    trajectory: TrajectoryFile | None = None
    has_shell: bool = False
    """A terminal's shell runs in the sandbox."""


class StepTests:
    """This runs one step's tests, and starts the sandboxes for that."""

    def __init__(self, task: Task, number: int, backend: Backend, settings: TrialSettings) -> None:
        self.task, self.number, self.settings = task, number, settings
        self.step = task.steps[number]
        self._backend = backend
        self.image_tests = Tree()
        """Those that a separate verifier's image holds, once one has started."""

    @asynccontextmanager
    async def fresh(self, environment: Environment | None = None) -> AsyncIterator[Sandbox]:
        """A new sandbox, by default such as the agent got."""
        bundle = None if environment else self.settings.bundle
        longest = self.settings.longest(self.task)
        started = start_sandbox(
            self._backend, environment or self.task.environment, bundle, longest
        )
        sandbox = await started
        try:
            if environment == self.step.verifier.environment and not self.image_tests:
                found = await sandbox.download(TESTS_DIR, MAX_SOURCES)
                self.image_tests = found.files if found else Tree()
            yield sandbox
        finally:
            await sandbox.close()

    @asynccontextmanager
    async def copy_of(self, work: Work) -> AsyncIterator[Work]:
        """The same files with none of the processes. Raises `NotRestored`."""
        assert work.files
        async with self.fresh() as sandbox:
            await (await work.files()).restore(sandbox, self.task)
            if work.trajectory:
                await work.trajectory.put_in(sandbox)
            await run_hooks(sandbox, self.step.verifier.collect)
            yield replace(work, sandbox=sandbox, is_disposable=True)

    def mention(self, pattern: re.Pattern[str]) -> bool:
        """Say whether the pattern occurs in the text of the tests."""
        trees = (self.image_tests, self.step.verifier.files)
        return any(pattern.search(text) for tree in trees for text in source_texts(tree).values())

    async def run(self, work: Work) -> TestRun:
        async with self.sandbox_for(work) as sandbox:
            run = await self.run_in(sandbox, work, self.step.verifier)
            is_apart = sandbox is not work.sandbox
            return replace(run, refused=await sandbox.refusals()) if is_apart else run

    @asynccontextmanager
    async def sandbox_for(self, work: Work) -> AsyncIterator[Sandbox]:
        if not (environment := self.step.verifier.environment):
            yield work.sandbox
            return
        async with self.fresh(environment) as sandbox:
            await deliver(work.artifacts, sandbox, environment)
            yield sandbox

    async def run_in(
        self, sandbox: Sandbox, work: Work, verifier: Verifier, reward_stem: str = "reward"
    ) -> TestRun:
        await sandbox.set_network(self.task.verifier_network(self.step))
        seconds, queue = self.settings.verifier_seconds(self.step), self.settings.cpu_queue
        if verifier.grader == "reward-file" and self.mention(_NAMES_OUTPUT):
            logged = sandbox.facts.tools.script("logged", _OUTPUT_FILE, *verifier.argv)
            verifier = replace(verifier, argv=logged)
        return await _run_tests(sandbox, verifier, seconds, work.shell, queue, reward_stem)


async def _run_tests(
    sandbox: Sandbox,
    verifier: Verifier,
    timeout: float | None,
    shell: Mapping[str, str],
    queue: CpuQueue,
    reward_stem: str,
) -> TestRun:
    """`shell` has the variables of the agent's shell, for tests that are to run in it."""
    output, command = BoundedOutput(), _command(sandbox, verifier, shell)
    async with queue.turn(sandbox.facts) as report_demand:
        began, wall = running_time(), time.monotonic()
        process = await sandbox.spawn_sealed(command, verifier.files, output)
        result = await complete(process, output, clock := Clock(sandbox, timeout, report_demand))
    is_over = timeout and time.monotonic() - wall - clock.waited > timeout
    may_be_late = bool(is_over and suspensions_since(began))
    if result.timed_out:
        # A failure and not a fault: otherwise an answer that hangs would leave the denominator.
        reason = f"the tests did not end within {timeout:g} s"
        verdict = StepVerdict(0.0, {"reward": 0.0}, reason, timed_out=True, output=result.output)
        return TestRun(verdict, Tree())

    files = await process.rewards(MAX_VERIFIER_FILES)
    rewards = reward_files(files, reward_stem) or reward_files(files)
    code, text = result.exit_code, result.output
    try:
        graded = grade(verifier.grader, output=text, exit_code=code, reward_files=rewards)
    except Fault as fault:
        blame = Blame(fault.party, fault.message)
        return TestRun(StepVerdict(None, exit_code=code, output=text, fault=blame), files)
    said = StepVerdict(graded.reward, dict(graded.rewards), graded.reason, dict(graded.tests), code)
    return TestRun(replace(said, output=text), files, may_be_late)


def reward_files(files: Tree, stem: str = "reward") -> dict[str, bytes]:
    """Pick out `stem`.json and `stem`.txt, and return them as reward.json and reward.txt."""
    return {
        entry.path.replace(stem, "reward"): entry.content
        for entry in files.entries
        if entry.path in (f"{stem}.json", f"{stem}.txt") and isinstance(entry.content, bytes)
    }


def _command(sandbox: Sandbox, verifier: Verifier, shell: Mapping[str, str]) -> Command:
    if verifier.shell == "none":
        return Command(verifier.argv, user=verifier.user, env=verifier.env)
    if verifier.shell == "agent" and shell:
        env = {name: value for name, value in shell.items() if name not in _NOT_INHERITED}
        return Command(
            verifier.argv, shell.get("PWD"), verifier.user, {**_TERMINAL, **env, **verifier.env}
        )
    argv = sandbox.facts.tools.script("login", *verifier.argv)
    return Command(argv, user=verifier.user, env={**_TERMINAL, **verifier.env})
