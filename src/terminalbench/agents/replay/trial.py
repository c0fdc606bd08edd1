"""This is a trial whose first turns are those of a stored attempt."""

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING

from terminalbench.core.errors import Fault, Party
from terminalbench.models.model import Reply
from terminalbench.sandbox.protocol import Backend
from terminalbench.tasks.task import Task
from terminalbench.trial.outcome import StopReason
from terminalbench.trial.record import TrialRecord
from terminalbench.trial.settings import TrialSettings
from terminalbench.trial.trial import AgentInfo, Trial

if TYPE_CHECKING:
    from terminalbench.agents.replay.replayer import ReplayPlan
    from terminalbench.models.request import Request


class ReplayedTrial(Trial):
    """Its agent runs as usual, and must not stop before the stored turns are done."""

    def __init__(
        self,
        task: Task,
        backend: Backend,
        directory: Path,
        agent: AgentInfo,
        settings: TrialSettings,
        plan: "ReplayPlan",
    ) -> None:
        super().__init__(task, backend, directory, agent, settings)
        self.replayer = plan.replayer(self)
        self._has_asked = False

    async def reset(self, set_up: Callable[[], Awaitable[None]] | None = None) -> None:
        await super().reset(set_up)
        await self.replayer.pacing.note_idle()

    async def stored_reply(self, request: "Request") -> Reply | None:
        is_first, self._has_asked = not self._has_asked, True
        # A command that is under way at the first request is the agent's own program.
        if is_first and (self._running or not self.has_acted):
            await self.replayer.pacing.note_idle()
        return await self.replayer.answer(request)

    def check_budget(self, under_way: float = 0) -> None:
        """The limit on its cost stands where it stood, as its clock and its turns do."""
        super().check_budget(under_way + self.trajectory.replayed.estimated_cost_usd)

    async def advance(self, stop_reason: StopReason) -> bool:
        if self._deadline is None:
            return False
        self.replayer.end_step(f"The agent stopped ({stop_reason})")
        goes_on = await super().advance(stop_reason)
        self.replayer.graded(self._record.results[-1].verdict.reward, goes_on=goes_on)
        return goes_on

    async def abandon(self, fault: Fault) -> TrialRecord:
        if fault.party is Party.AGENT and (turn := self.replayer.next_turn):
            # The stored attempt got past this, so it is no failure of the model's.
            fault = Fault(Party.HARNESS, f"The replay did not come to turn {turn.number}. {fault}")
        return await super().abandon(fault)
