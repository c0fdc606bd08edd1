"""One attempt at one task. Its caller drives it:

    async with Trial(task, backend, directory, agent) as trial:
        await trial.reset()
        observation = await trial.step([Keys("ls\\n", pause=1)])
        attempt = await trial.finish(StopReason.COMPLETED)

A task with several steps is moved on with `advance`. After a `Fault`, `abandon` gives the record.
"""

import asyncio
import tempfile
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from terminalbench.errors import Fault, Party
from terminalbench.sandbox.commands import BoundedOutput, Result, complete
from terminalbench.sandbox.protocol import Backend, Command, Process, Sandbox
from terminalbench.sandbox.sparing import SparingProcess
from terminalbench.tasks.task import Keys, ShellLine, Step, Task
from terminalbench.terminal.cast import Cast
from terminalbench.terminal.terminal import Observation, Terminal
from terminalbench.trial import scoring
from terminalbench.trial.clock import Clock
from terminalbench.trial.grader import Grader
from terminalbench.trial.log import EventLog
from terminalbench.trial.outcome import (
    Attempt,
    Blame,
    BudgetSpent,
    StopReason,
    Verdict,
)
from terminalbench.trial.readiness import prepare_step, start_sandbox
from terminalbench.trial.record import Record
from terminalbench.trial.settings import TrialSettings
from terminalbench.trial.trajectory import Trajectory

CAST = "terminal.cast"
EVENTS = "events.jsonl"


@dataclass(frozen=True)
class AgentInfo:
    name: str
    version: str
    model: str | None = None


class Trial:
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
        self._grader = Grader(task, backend, settings)
        self.trajectory = Trajectory(
            agent.name, agent.version, agent.model, lambda step: self._log.append("turn", step=step)
        )
        self._sandbox: Sandbox | None = None
        self._terminal: Terminal | None = None
        self._clock: Clock | None = None
        self._running: set[Process] = set()
        self._number = self._marked_turn = 0
        self._acted = False
        self._record = Record(task, backend.name, settings)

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
    def deadline(self) -> float | None:
        """When the agent's time for this step ends, in the event loop's time."""
        return self._clock.deadline if self._clock else None

    async def reset(self, set_up: Callable[[], Awaitable[None]] | None = None) -> None:
        """Start the sandbox, then the agent's clock.

        `set_up` installs an agent in between: neither its time nor its files count as the agent's.
        """
        if self._sandbox:
            raise RuntimeError("A trial is reset once. Make a new one for another attempt.")
        self.directory.mkdir(parents=True, exist_ok=True)
        with self._record.timing("start"):
            environment, bundle = self.task.environment, self.settings.bundle
            self._sandbox = await start_sandbox(
                self.backend, environment, bundle, self.settings.longest(self.task)
            )
        self._record.facts = self._sandbox.facts
        if set_up:
            with self._record.timing("setup"):
                await set_up()
        with self._record.timing("start"):
            await self._record.mark(self._sandbox)
        await self._begin_step()

    def hold_clock(self) -> None:
        """For a trial that waits for its agent. No time counts until `restart_clock`."""
        self._set_clock(None)

    def restart_clock(self) -> None:
        self._set_clock(self.settings.agent_seconds(self.current))

    async def terminal(self) -> Terminal:
        """It opens on first use."""
        if self._terminal is None:
            terminal = Terminal(self.sandbox, self.cast, self.settings.terminal_size)
            keep_state = any(step.verifier.shell == "agent" for step in self.task.steps)
            try:
                user, for_person = self.current.agent.user, self.settings.for_person
                await terminal.open(user, keep_state=keep_state, for_person=for_person)
                self._check_time()
            except BaseException:
                terminal.close()
                raise
            self._terminal = terminal
        return self._terminal

    async def step(self, keys: Sequence[Keys | ShellLine]) -> Observation:
        """Type, wait as told, and look once."""
        self._check_time()
        terminal = await self.terminal()
        if keys:
            self._acted = True
        self._mark_turn()
        for item in keys:
            if isinstance(item, ShellLine):
                await terminal.run_line(item.text, item.timeout)
            else:
                await terminal.press(item)
        return await terminal.observe()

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
        self._check_time()
        self._acted = True
        self._mark_turn()
        kept = output or BoundedOutput()

        def record(data: bytes) -> None:
            kept(data)
            self.cast.output(data.replace(b"\n", b"\r\n"))

        command = replace(command, user=command.user or self.current.agent.user)
        process: Process = await (
            SparingProcess.spawn(self.sandbox, command, record)
            if spare_servers
            else self.sandbox.spawn(command, record)
        )
        self._running.add(process)
        try:
            if self._clock and self._clock.expired:  # While it was starting.
                await process.kill()
            process.write(stdin)
            return await complete(process, kept, timeout)
        finally:
            self._running.discard(process)

    def note_action(self) -> None:
        """Say that the agent has acted on the sandbox by other means than `step` and `run`."""
        self._acted = True

    def check_budget(self, under_way: float = 0) -> None:
        """Raises `BudgetSpent` if the model may do no more. `under_way` is unrecorded cost."""
        self._check_time()
        limit, spent = self.settings.max_cost, self.trajectory.usage.cost_usd
        if limit is not None and spent is None:
            message = "A cost limit is set, but the model has no known price. Give its prices."
            raise Fault(Party.MODEL, message, stops_run=True)
        if limit is not None and spent is not None and spent + under_way >= limit:
            raise BudgetSpent(StopReason.MAX_COST)

    async def advance(self, stop_reason: StopReason) -> bool:
        """Grade the current step. If another follows, begin it and return True."""
        step, sandbox = self.current, self.sandbox
        self._record.stop_reason = stop_reason
        if clock := self._clock:
            self._clock = None
            self._record.seconds["agent"] += clock.elapsed
            if stop_reason is StopReason.TIMEOUT:
                clock.expire()
            if await clock.stop():
                self._record.stop_reason = StopReason.TIMEOUT
        self._log.append("stopped", step=step.name, reason=self._record.stop_reason)

        with self._record.timing("verifier"):
            shell = await self._shell_for_tests()
            await self._record.inspect(sandbox, step, self.directory)
            verdict = await self._grader.grade(
                sandbox, step, self.step_directory, agent_acted=self._acted, shell=shell
            )
            self._record.oom_kills = await sandbox.oom_kills()
        self._record.add_verdict(step, verdict)
        self._log.append("graded", step=step.name, reward=verdict.reward)

        is_last = self._number + 1 == len(self.task.steps)
        if is_last or verdict.fault or not scoring.reaches(verdict.rewards, step.min_reward):
            return False
        self._number += 1
        await self._begin_step()
        return True

    async def try_tests(self) -> Verdict:
        """A verdict that is not recorded and ends nothing. What the tests change stays changed."""
        step, shell = self.current, await self._shell_for_tests()
        try:
            with tempfile.TemporaryDirectory(dir=self.directory) as folder:
                return await self._grader.grade(
                    self.sandbox, step, Path(folder), agent_acted=False, shell=shell
                )
        finally:
            await self._connect_agent()

    async def finish(self, stop_reason: StopReason) -> Attempt:
        """Grade what is not yet graded, release the sandbox and give the record.

        Steps that the agent never began are graded too, so that stopping early gains nothing.
        """
        try:
            while self._clock and await self.advance(stop_reason):
                pass
        except Fault as fault:
            return await self.abandon(fault)
        await self.close()
        return self._attempt(self._record.results[-1].verdict.fault)

    async def abandon(self, fault: Fault) -> Attempt:
        if self._clock:
            self._record.seconds["agent"] += self._clock.elapsed
        if self._sandbox:
            self._record.oom_kills = await self._sandbox.oom_kills()
        await self.close()
        return self._attempt(Blame(fault.party, fault.message, fault.stops_run))

    async def close(self) -> None:
        if self._clock:
            self._clock.cancel()
            self._clock = None
        if self._terminal:
            self._terminal.close()
        if self._sandbox:
            await self._sandbox.close()
            self.cast.close()

    async def _begin_step(self) -> None:
        step, environment = self.current, self.task.environment
        with self._record.timing("start"):
            await self.sandbox.set_network(environment.network)
            await prepare_step(self.sandbox, step)
            await self._connect_agent()
        before = self.task.steps[self._number - 1]
        if self._terminal and (self._terminal.exited or before.agent.user != step.agent.user):
            self._terminal.close()
            self._terminal = None
        self._log.append("began", step=step.name, instruction=step.instruction)
        self._record.stop_reason = StopReason.ERROR
        self.restart_clock()

    async def _connect_agent(self) -> None:
        wanted = self.current.agent.network
        await self.sandbox.set_network(self.task.environment.network if wanted is None else wanted)

    async def _shell_for_tests(self) -> dict[str, str]:
        terminal = self._terminal if self.current.verifier.shell == "agent" else None
        return await terminal.variables() if terminal else {}

    def _mark_turn(self) -> None:
        if self._marked_turn != self.trajectory.turns:
            self._marked_turn = self.trajectory.turns
            self.cast.marker(f"turn {self._marked_turn}")

    def _set_clock(self, seconds: float | None) -> None:
        if self._clock:
            self._clock.cancel()
        self._clock = Clock(seconds, self._stop_work)

    async def _stop_work(self) -> None:
        killed = asyncio.gather(*(process.kill() for process in self._running))
        stopped = await self._terminal.stop_foreground() if self._terminal else True
        await killed
        if not stopped:
            raise Fault(Party.AGENT, "The agent's work could not be stopped at its deadline.")

    def _check_time(self) -> None:
        if self._sandbox and not self._clock:
            raise RuntimeError("The trial is over.")
        if self._clock and self._clock.expired:
            raise BudgetSpent(StopReason.TIMEOUT)

    def _attempt(self, fault: Blame | None) -> Attempt:
        return self._record.attempt(fault, self.trajectory, self._grader.notes)
