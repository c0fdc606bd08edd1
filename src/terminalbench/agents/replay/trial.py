"""This is a trial whose first turns are those of a stored attempt."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from terminalbench.core.errors import Fault
from terminalbench.core.timers import running_time
from terminalbench.models.model import Reply
from terminalbench.sandbox.protocol import Backend
from terminalbench.tasks.task import Keys, ShellLine, Task
from terminalbench.trial.outcome import StopReason
from terminalbench.trial.record import TrialRecord
from terminalbench.trial.settings import TrialSettings
from terminalbench.trial.terminal.terminal import Observation
from terminalbench.trial.trial import AgentInfo, Trial

if TYPE_CHECKING:
    from terminalbench.agents.replay.replayer import ReplayPlan
    from terminalbench.models.request import Request

_CATCH_UP_SECONDS = 3
"""Beyond the pauses that the agent asked for."""
_BETWEEN_LOOKS = 0.05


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

    async def step(self, keys: Sequence[Keys | ShellLine]) -> Observation:
        """A look that comes too early is made again, or the next keys would come too early."""
        seen = await super().step(keys)
        patience = running_time() + _CATCH_UP_SECONDS + sum(getattr(k, "pause", 0) for k in keys)
        while keys and self.replayer.is_behind(seen.new_output) and running_time() < patience:
            await asyncio.sleep(_BETWEEN_LOOKS)
            self.clock.leave_out(_BETWEEN_LOOKS)
            seen = _joined(seen, await super().step([]))
        return seen

    def check_budget(self, under_way: float = 0) -> None:
        """The limit on its cost stands where it stood, as its clock and its turns do."""
        super().check_budget(under_way + self.trajectory.replayed.estimated_cost_usd)

    async def advance(self, stop_reason: StopReason) -> bool:
        if self._deadline is None:
            return False
        self.replayer.end_step(StopReason.TIMEOUT if self.clock.expired else stop_reason)
        goes_on = await super().advance(stop_reason)
        self.replayer.graded(self._record.results[-1].verdict.reward, goes_on=goes_on)
        return goes_on

    async def abandon(self, fault: Fault) -> TrialRecord:
        return await super().abandon(self.replayer.blame(fault))


def _joined(first: Observation, second: Observation) -> Observation:
    """New output begins with the line that the look before it ended in."""
    if second.screen == first.screen and not second.new_output:
        return replace(second, new_output=first.new_output)
    if not (first.new_output and second.new_output):
        return second
    whole_lines = first.new_output[: first.new_output.rfind("\n") + 1]
    return replace(second, new_output=whole_lines + second.new_output)
