"""Episodes and the verifiers environment both drive their trial through a rollout."""

import asyncio
import shutil
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from terminalbench.agents.inputs.text import described_instruction
from terminalbench.api.gpu_reservation import GpuReservation
from terminalbench.core.errors import Fault, UsageError
from terminalbench.runs.records import write_result
from terminalbench.tasks.task import Keys, ShellLine
from terminalbench.trial.outcome import CONSEQUENCES, BudgetSpent, StopReason
from terminalbench.trial.record import TrialRecord
from terminalbench.trial.terminal.terminal import Observation
from terminalbench.trial.trial import Trial

T = TypeVar("T")
Start = Callable[[], Awaitable["Rollout"]]
"""It gives a new rollout of the task, with its clock held."""


@dataclass(frozen=True)
class RecordedAction:
    """This is one thing that the trainer did, as a replay needs it."""

    keys: tuple[Keys | ShellLine, ...]
    began: float
    """By the wall clock."""
    cast_event: int
    at_prompt: bool
    """Whether the shell was at its prompt before."""
    last_pid: int | None
    """No process with a higher id was there at the last prompt."""
    advances: bool = False
    seconds: float = 0
    exit_code: int | None = None


class QuietPoint(NamedTuple):
    """At this point of a rollout only its shell ran, and we read the shell's state."""

    actions: int
    """How many came before."""
    shell_script: str


class Rollout:
    """This is a trial that a trainer drives, with how its agent has fared so far.

    Any method raises `Fault`, and closes it, if a party other than the agent fails.
    """

    def __init__(self, trial: Trial, start_another: Start, *, keeps_logs: bool) -> None:
        self.trial, self.start_another = trial, start_another
        self.gpus = GpuReservation()
        self.instruction = ""
        self.observation = Observation("", None, shell_exited=False)
        self.stop_reason: StopReason | None = None
        self.actions: list[RecordedAction] = []
        self.quiet_point: QuietPoint | None = None
        """The latest. A replay need not repeat exactly what came before it."""
        self.began_alone = True
        """The task runs nothing of its own, such as an entrypoint or other services."""
        self.keep_alive: Counter[str] = Counter()
        """An entrypoint ended in these, such as `sleep infinity`, which hold no state."""
        self.reading = asyncio.Lock()
        """Forks read its state one at a time."""
        self._acting = self._holders = 0
        self._used = 0.0
        self._changed = asyncio.Condition()
        self._keeps_logs = keeps_logs
        self._fault: Fault | None = None
        self._is_closed = False
        self._grading = asyncio.Lock()
        self._ended: TrialRecord | None = None

    async def act(self, work: Callable[[], Awaitable[T]]) -> T | None:
        """Do `work` as the agent.

        Return None if the agent had stopped, or was stopped meanwhile.
        """
        self.check_open()
        try:
            async with self._unheld():
                return None if self.stop_reason or self._grading.locked() else await work()
        except BudgetSpent as spent:
            self.stop_reason = spent.reason
        except Fault as fault:
            await self.suffer(fault)
        return None

    async def type(self, keys: Sequence[Keys | ShellLine]) -> Observation:
        self.trial.check_time()
        terminal, number = await self.trial.terminal(), len(self.actions)
        before = (self.trial.cast.events, terminal.at_prompt, terminal.last_pid)
        action = RecordedAction(tuple(keys), time.time(), *before)
        self.actions.append(action)
        try:
            self.observation = seen = await self.trial.step(keys)
            action = replace(action, exit_code=seen.exit_code)
        finally:
            self.actions[number] = replace(action, seconds=time.time() - action.began)
        if seen.shell_exited:
            self.stop_reason = StopReason.SHELL_EXITED
        return seen

    @asynccontextmanager
    async def held(self) -> AsyncIterator[float]:
        """Within this its clock stands still, and nothing is typed. It gives the time used."""
        async with self._changed:
            await self._changed.wait_for(lambda: not self._acting)
        self.check_open()
        if self._fault or not self.trial.is_under_way:
            raise UsageError(f"This episode of {self.trial.task.id} is over. Only finish is left.")
        self._holders += 1
        try:
            if self._holders == 1:
                async with self.reading:
                    await self._hold_clock()
            yield self._used
        finally:
            self._holders -= 1
            if not self._holders and self.trial.is_under_way and not self.trial.clock.is_limited:
                self.trial.restart_clock(self._used)
            await self._announce()

    @asynccontextmanager
    async def closed_on_error(self) -> AsyncIterator[None]:
        try:
            yield
        except BaseException:
            await self.close()
            raise

    async def advance(self) -> bool:
        try:
            async with self._unheld(), self._grading:
                action = RecordedAction(
                    (), time.time(), self.trial.cast.events, False, 0, advances=True
                )
                if self._fault or not await self.gpus.run(self.trial.advance(self._ending())):
                    self.stop_reason = self._ending()
                    return False
                self.actions.append(replace(action, seconds=time.time() - action.began))
                self.instruction = await described_instruction(self.trial)
        except Fault as fault:
            await self.suffer(fault)
            return False
        self.stop_reason = None
        return True

    async def finish(self) -> TrialRecord:
        async with self._unheld(), self._grading:
            self._ended = self._ended or await self._finish()
        self._ended.require_verdict(self.trial.settings.redactor)
        return self._ended

    async def _finish(self) -> TrialRecord:
        self.check_open()
        trial, redactor = self.trial, self.trial.settings.redactor
        try:
            ended = await self.gpus.run(
                trial.abandon(self._fault) if self._fault else trial.finish(self._ending())
            )
            if self._keeps_logs:
                write_result(trial.directory, ended, redactor)
        finally:
            await self.close()
        return ended

    async def close(self) -> None:
        self._is_closed, self.stop_reason = True, self._ending()
        try:
            await self.trial.close()
        finally:
            await self.gpus.release()
        if not self._keeps_logs:
            shutil.rmtree(self.trial.directory, ignore_errors=True)

    def check_open(self) -> None:
        if self._is_closed:
            raise UsageError(f"This episode of {self.trial.task.id} has ended. Reset another.")

    async def suffer(self, fault: Fault) -> None:
        self.stop_reason, self._fault = StopReason.ERROR, fault
        if not CONSEQUENCES[fault.party].fails:
            await self.close()
            raise fault

    async def _hold_clock(self) -> None:
        clock = self.trial.clock
        self._used = clock.elapsed
        if clock.expired:
            self.stop_reason = self.stop_reason or StopReason.TIMEOUT
            await self.trial.deadline.hand_in()  # Its work is being stopped.
        else:
            self.trial.hold_clock()

    @asynccontextmanager
    async def _unheld(self) -> AsyncIterator[None]:
        async with self._changed:
            await self._changed.wait_for(lambda: not self._holders)
        self._acting += 1
        try:
            yield
        finally:
            self._acting -= 1
            await self._announce()

    async def _announce(self) -> None:
        async with self._changed:
            self._changed.notify_all()

    def _ending(self) -> StopReason:
        return self.stop_reason or StopReason.COMPLETED
