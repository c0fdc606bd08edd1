"""A trial is one attempt at one task. Its caller drives it:

    async with Trial(task, backend, directory, agent) as trial:
        await trial.reset()
        observation = await trial.step([Keys("ls\\n", pause=1)])
        record = await trial.finish(StopReason.COMPLETED)

A task with several steps is moved on with `advance`. After a `Fault`, `abandon` gives the record.
"""

import asyncio
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Self

from terminalbench.core import timers
from terminalbench.core.errors import Fault, LimitExceeded, Party
from terminalbench.sandbox.clock import Clock
from terminalbench.sandbox.commands import (
    NOT_STOPPED,
    BoundedOutput,
    Result,
    SparingProcess,
    complete,
)
from terminalbench.sandbox.protocol import Backend, Command, Process, Sandbox
from terminalbench.sandbox.requirements import environments
from terminalbench.tasks.edits import refuse_edited_step, refuse_edited_task
from terminalbench.tasks.task import Keys, ShellLine, Step, Task
from terminalbench.trial import scoring
from terminalbench.trial.deadline import Deadline
from terminalbench.trial.grading.agent_trajectory import StepTrajectories
from terminalbench.trial.grading.controls import Controls
from terminalbench.trial.grading.grader import Grade, Grader
from terminalbench.trial.grading.step_tests import StepTests, Work
from terminalbench.trial.log import EventLog
from terminalbench.trial.outcome import Blame, BudgetSpent, Flag, StepVerdict, StopReason
from terminalbench.trial.progress import Progress
from terminalbench.trial.readiness import prepare_step, require_variables, start_sandbox
from terminalbench.trial.record import TrialRecord
from terminalbench.trial.record_builder import RecordBuilder
from terminalbench.trial.settings import TrialSettings
from terminalbench.trial.snapshot import ChangedFiles
from terminalbench.trial.terminal.cast import Cast
from terminalbench.trial.trajectory import Trajectory

if TYPE_CHECKING:
    from terminalbench.trial.terminal.terminal import Observation, Terminal

CAST = "terminal.cast"
EVENTS = "events.jsonl"


@dataclass(frozen=True)
class AgentInfo:
    """This names the agent and its model, for the record."""

    name: str
    version: str
    model: str | None = None


class Trial:
    """This owns the sandbox, the clock and the grading of one attempt, and never calls an agent."""

    def __init__(
        self,
        task: Task,
        backend: Backend,
        directory: Path,
        agent: AgentInfo,
        settings: TrialSettings | None = None,
    ) -> None:
        """`directory` gets the recording, the event log, the changed files and the artifacts."""
        self.task, self.directory = task, directory
        self.settings = settings = settings or TrialSettings()
        self.backend = backend
        self._log = EventLog(directory / EVENTS, settings.redactor)
        self.cast = Cast(directory / CAST, settings.terminal_size, settings.redactor)
        self.began = 0.0
        """A time by the wall clock before the task's files were put in its sandbox."""
        self.is_setting_up = False
        """An agent is being installed. What it runs meanwhile is not its work."""
        self.is_reference = False
        """The agent is the task's own solution, whose pass needs no confirming."""
        self.trajectory = Trajectory(
            agent.name,
            agent.version,
            agent.model,
            on_step=lambda step: self._log.append(
                "turn", step=step, clock=self._deadline and round(self.clock.elapsed, 3)
            ),
            on_charge=lambda usd: self._log.append("charged", usd=usd),
        )
        self.for_tests = StepTrajectories(self.trajectory, settings.redactor)
        self.resources = AsyncExitStack()
        """What the agent holds for this trial. It is released with the sandbox."""
        self.on_deadline: list[Callable[[], Awaitable[None]]] = []
        """These stop foreground work that the agent began by other means than `step` and `run`."""
        self._sandbox: Sandbox | None = None
        self._terminal: Terminal | None = None
        self._deadline: Deadline | None = None
        self._task_processes: list[int] = []
        self._running: set[Process] = set()
        self._number = self._marked_turn = 0
        self._acted = False
        self._record = RecordBuilder(task, backend.label, settings)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @property
    def current(self) -> Step:
        return self.task.steps[self._number]

    @property
    def instruction(self) -> str:
        return self.current.instruction

    @property
    def step_directory(self) -> Path:
        name = self.current.name
        return self.directory / "steps" / name if name else self.directory

    @property
    def sandbox(self) -> Sandbox:
        if self._sandbox is None:
            raise RuntimeError("Call reset() first.")
        return self._sandbox

    @property
    def is_under_way(self) -> bool:
        """A step has begun, and has not been graded."""
        return self._deadline is not None

    @property
    def has_acted(self) -> bool:
        return self._acted

    @property
    def clock(self) -> Clock:
        """The agent's, for this step."""
        return self.deadline.clock

    @property
    def deadline(self) -> Deadline:
        if self._deadline is None:
            raise RuntimeError("The trial is over." if self._sandbox else "Call reset() first.")
        return self._deadline

    async def reset(self, set_up: Callable[[], Awaitable[None]] | None = None) -> None:
        """Start the sandbox, then the agent's clock.

        `set_up` installs an agent in between: neither its time nor its files count as the agent's.
        """
        if self._sandbox:
            raise RuntimeError("A trial is reset once. Make a new one for another attempt.")
        self.directory.mkdir(parents=True, exist_ok=True)
        refuse_edited_task(self.task)
        unpassed = self.task.unpassed_variables
        require_variables("The task", [name for name in unpassed if unpassed[name] == "required"])
        self.began = time.time()
        with self._record.timing("start"):
            environment, bundle = self.task.environment, self.settings.bundle
            self._sandbox = await start_sandbox(
                self.backend, environment, bundle, self.settings.longest(self.task)
            )
            self._record.facts = self._sandbox.facts
            for apart in environments(self.task)[1:]:
                with suppress(Fault, TimeoutError):  # The tests will meet it again, and say so.
                    async with timers.timeout(apart.start_timeout):
                        self._record.verifier_images.append(await self.backend.prepare(apart))
        if set_up:
            with self._record.timing("setup"):
                self.is_setting_up = True
                try:
                    await set_up()
                finally:
                    self.is_setting_up = self._acted = False
        with self._record.timing("start"):
            await self._record.mark(self._sandbox, was_set_up=set_up is not None)
            if self._sandbox.facts.starts_service or set_up:
                self._task_processes = [*(await self._sandbox.load()).activity]
        await self._begin_step()

    def hold_clock(self) -> None:
        """For a trial that waits for its agent. No time counts until `restart_clock`."""
        self._set_clock(None)

    def restart_clock(self, used: float = 0) -> None:
        self._set_clock(self.settings.agent_seconds(self.current))
        if used:
            self.clock.leave_out(-used)

    def progress(self, seconds: float) -> Progress:
        record, trajectory = self._record, self.trajectory.copy()
        earlier = (self.for_tests.earlier, record.seconds.agent)
        return Progress(
            tuple(record.results), tuple(record.flags), trajectory, *earlier, seconds, self._acted
        )

    async def take_over(self, progress: Progress) -> None:
        """Go on from where another trial of this task stood. The clock is left as it is."""
        record, before = self._record, self.current
        record.results, record.flags = [*progress.results], [*progress.flags]
        record.seconds.agent, self._acted = progress.earlier_seconds, progress.has_acted
        self.trajectory.go_on_from(progress.trajectory)
        self.for_tests.earlier = progress.earlier_trajectory
        if self._number != len(progress.results):
            self._number = len(progress.results)
            await self._connect_agent()
            self._leave_terminal_of(before)

    @property
    def has_shell(self) -> bool:
        """Whether a terminal is open, and its shell still runs."""
        return bool(self._terminal and not self._terminal.exited)

    async def terminal(self) -> "Terminal":
        """It opens on first use."""
        if self._terminal is None:
            from terminalbench.trial.terminal.terminal import Terminal

            terminal = Terminal(self.sandbox, self.cast, self.settings.terminal_size)
            keep_state = any(step.verifier.shell == "agent" for step in self.task.steps)
            try:
                user, for_person = self.current.agent.user, self.settings.for_person
                async with self._blaming_agent():
                    await terminal.open(
                        user, self.settings.inputs.env, keep_state=keep_state, for_person=for_person
                    )
                self.check_time()
            except BaseException:
                terminal.close()
                raise
            self._terminal = terminal
        return self._terminal

    async def step(self, keys: Sequence[Keys | ShellLine]) -> "Observation":
        """Type, wait as told, and look once."""
        self.check_time()
        terminal = await self.terminal()
        if keys:
            self._acted = True
        self._mark_turn()
        ran = None
        for item in keys:
            if isinstance(item, ShellLine):
                ran = await terminal.run_line(item.text, item.timeout)
            else:
                await terminal.press(item)
        seen = await terminal.observe()
        return replace(seen, **ran._asdict()) if ran else seen

    async def run(
        self,
        command: Command,
        timeout: float | None = None,
        *,
        stdin: bytes = b"",
        output: BoundedOutput | None = None,
        spare_servers: bool = False,
    ) -> Result:
        """Run a command for the agent outside the terminal, on the agent's clock.

        If it has to be stopped, its background jobs go with it, unless `spare_servers`.
        """
        self.check_time()
        self._acted = True
        self._mark_turn()
        kept = output or BoundedOutput()

        def record(data: bytes) -> None:
            kept(data)
            self.cast.output(data.replace(b"\n", b"\r\n"))

        env = {**self.settings.inputs.env, **command.env}
        command = replace(command, user=command.user or self.current.agent.user, env=env)
        process: Process = await (
            SparingProcess.spawn(self.sandbox, command, record)
            if spare_servers
            else self.sandbox.spawn(command, record)
        )
        self._running.add(process)
        try:
            if self._deadline and self.clock.expired:  # While it was starting.
                await process.kill()
            process.write(stdin)
            return await complete(process, kept, Clock(self.sandbox, timeout))
        finally:
            self._running.discard(process)

    def check_time(self) -> None:
        """Raises `BudgetSpent` if the agent's time is up."""
        if self._deadline:
            self._deadline.enforce()
        if self._sandbox and not self.is_setting_up and self.clock.expired:
            raise BudgetSpent(StopReason.TIMEOUT)

    def note_action(self) -> None:
        """Say that the agent has acted on the sandbox by other means than `step` and `run`."""
        self._acted = True

    def check_budget(self, under_way: float = 0) -> None:
        """Raises `BudgetSpent` if the model may do no more. `under_way` is unrecorded cost."""
        if self._sandbox and self.clock.expired:
            raise BudgetSpent(StopReason.TIMEOUT)
        limit, spent = self.settings.max_trial_cost, self.trajectory.usage.estimated_cost_usd
        if limit is not None and spent + under_way >= limit:
            raise BudgetSpent(StopReason.MAX_COST)

    def excuse(
        self, since: float, failure: str | None = None, wait: float = 0, *, pauses: bool = False
    ) -> None:
        """Note time that the provider has cost, as `Deadline.give_back` takes it."""
        lost = self.deadline.give_back(since, wait, pauses=pauses)
        self._record.provider_seconds += lost
        if failure:
            self._record.provider_failures += 1
            self._log.append("provider-failed", detail=failure, seconds=round(lost, 3))

    def note(self, text: str) -> None:
        """Say what could not be collected or kept."""
        self._record.notes.append(text)

    def flag(self, flag: Flag) -> None:
        self._record.flags.append(flag)

    async def begin_install(self) -> None:
        """An agent's set-up calls this before it installs what its work may come to depend on."""
        await self._record.begin_install(self.sandbox)

    def note_read_files(self, digests: dict[str, str]) -> None:
        self._record.read_files = digests

    def note_translation(self, description: str) -> None:
        self._record.translations.add(description)

    async def advance(self, stop_reason: StopReason) -> bool:
        """Grade the current step. If another follows, begin it and return True."""
        step, record, deadline, self._deadline = self.current, self._record, self._deadline, None
        if deadline is None:
            return False
        record.stop_reason = stop_reason
        record.seconds.agent += deadline.clock.elapsed
        try:
            if stop_reason is StopReason.TIMEOUT:
                deadline.clock.expire()
            if await deadline.hand_in():
                record.stop_reason = StopReason.TIMEOUT
            self._log.append("stopped", step=step.name, reason=record.stop_reason)
            with record.timing("verifier"):
                grade = await self._grade(deadline)
        finally:
            deadline.cancel()
        record.add_grade(step, grade)
        verdict = grade.verdict
        self._log.append("graded", step=step.name, reward=verdict.reward)

        goes_on = not verdict.fault and scoring.reaches(verdict.rewards, step.min_reward)
        if self._number + 1 == len(self.task.steps) or record.is_swayed or not goes_on:
            return False
        self._number += 1
        self.for_tests.begin_next_step()
        await self._begin_step()
        return True

    async def try_tests(self) -> StepVerdict:
        """A verdict that is not recorded and ends nothing. What the tests change stays changed."""
        shell = await self._shell_for_tests()
        try:
            with tempfile.TemporaryDirectory(dir=self.directory) as folder:
                grader = Grader(self._tests(), Path(folder), [])
                return await grader.raw_verdict(self._work(shell))
        finally:
            await self._connect_agent()

    async def finish(self, stop_reason: StopReason) -> TrialRecord:
        """Grade what is not yet graded, release the sandbox and give the record.

        Steps that the agent never began are graded too, so that stopping early gains nothing.
        """
        try:
            while await self.advance(stop_reason):
                pass
        except Fault as fault:
            return await self.abandon(fault)
        await self.close()
        return self._record.build(self._record.results[-1].verdict.fault, self.trajectory)

    async def abandon(self, fault: Fault) -> TrialRecord:
        if self._deadline:
            self._record.seconds.agent += self.clock.elapsed
        if self._sandbox:
            self._record.oom_kills = await self._sandbox.oom_kills()
            if fault.party is not Party.MODEL and not isinstance(fault, LimitExceeded):
                with suppress(Fault):
                    fault = await self._sandbox.cause_of_failure() or fault
        if isinstance(fault, LimitExceeded):
            self._record.limit_exceeded = fault.limit
        await self.close()
        return self._record.build(
            Blame(fault.party, fault.message, fault.stops_run), self.trajectory
        )

    async def close(self) -> None:
        if self._deadline:
            self._deadline.cancel()
            self._deadline = None
        if self._terminal:
            self._terminal.close()
        try:
            await self.resources.aclose()
        finally:
            if self._sandbox:
                await self._sandbox.close()
                self.cast.close()

    async def _begin_step(self) -> None:
        step, environment = self.current, self.task.environment
        with self._record.timing("start"):
            await self.sandbox.set_network(environment.network)
            async with self._blaming_agent(Controls(self._tests()).is_ready):
                await prepare_step(self.sandbox, step)
            await self._connect_agent()
        self._leave_terminal_of(self.task.steps[self._number - 1])
        self._log.append("began", step=step.name, instruction=step.instruction)
        self._record.stop_reason = StopReason.ERROR
        self.restart_clock()

    def _leave_terminal_of(self, before: Step) -> None:
        is_for_another = before.agent.user != self.current.agent.user
        if self._terminal and (self._terminal.exited or is_for_another):
            self._terminal.close()
            self._terminal = None

    async def _grade(self, deadline: Deadline) -> Grade:
        sandbox, record = self.sandbox, self._record
        shell = await self._shell_for_tests()
        refuse_edited_step(self.current)
        with tempfile.TemporaryFile(dir=self.directory) as archive:
            changes = await record.inspect(
                sandbox, archive, self.began, self.directory, self.has_shell
            )
            await deadline.refuse_late_changes(changes.files, is_driven=self.trajectory.turns > 0)
            is_whole = changes.archived and not self.task.environment.compose
            files = partial(ChangedFiles.of, changes, archive, self.began) if is_whole else None
            work = replace(self._work(shell), changes=changes.files, files=files)
            grade = await Grader(self._tests(), self.step_directory, record.notes).grade(
                work, complete=changes.complete, began=self.began, is_reference=self.is_reference
            )
        refuse_edited_step(self.current)
        record.oom_kills = await sandbox.oom_kills()
        record.refused = {**await sandbox.refusals(), **grade.refused}
        if (grade.verdict.reward or 0) < 1 and (cause := await sandbox.cause_of_failure()):
            raise cause
        return grade

    def _work(self, shell: dict[str, str]) -> Work:
        has_agent = not (self.is_reference or self.settings.for_person)
        trajectory = self.for_tests.file(self.current.verifier.trajectory, has_agent=has_agent)
        return Work(self.sandbox, shell=shell, trajectory=trajectory, has_shell=self.has_shell)

    def _tests(self) -> StepTests:
        return StepTests(self.task, self._number, self.backend, self.settings)

    @asynccontextmanager
    async def _blaming_agent(
        self, works_otherwise: Callable[[], Awaitable[bool]] | None = None
    ) -> AsyncIterator[None]:
        """Once the agent has acted, what fails in a sandbox that still runs is its doing."""
        try:
            yield
        except (Fault, OSError) as error:
            if not self._acted or (isinstance(error, Fault) and error.party is Party.AGENT):
                raise
            await self.sandbox.processes()  # It raises if the sandbox was ended from outside.
            if works_otherwise and not await works_otherwise():
                raise
            raise Fault(Party.AGENT, f"The agent's work broke the sandbox. {error}") from None

    async def _connect_agent(self) -> None:
        await self.sandbox.set_network(self.task.agent_network(self.current))

    async def _shell_for_tests(self) -> dict[str, str]:
        terminal = self._terminal if self.current.verifier.shell == "agent" else None
        return await terminal.variables() if terminal else {}

    def _mark_turn(self) -> None:
        if self._marked_turn != self.trajectory.turns:
            self._marked_turn = self.trajectory.turns
            self.cast.marker(f"turn {self._marked_turn}")

    def _set_clock(self, seconds: float | None) -> None:
        if self._deadline:
            self._deadline.cancel()
        self._deadline = Deadline(
            self.sandbox,
            seconds,
            self._stop_foreground,
            self._task_processes,
            lambda: self.has_shell,
        )

    async def _stop_foreground(self) -> None:
        stops = (*(process.kill for process in self._running), *self.on_deadline)
        killed = asyncio.gather(*(stop() for stop in stops))
        stopped = await self._terminal.stop_foreground() if self._terminal else True
        await killed
        if not stopped:
            raise Fault(Party.AGENT, NOT_STOPPED)
