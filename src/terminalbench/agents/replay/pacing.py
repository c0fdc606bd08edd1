"""This keeps a replay's time: the agent's clock, and the time that background work had."""

import asyncio
from collections import Counter

from terminalbench.agents.replay.stored import Moment
from terminalbench.core.timers import running_time
from terminalbench.trial.trial import Trial

_BETWEEN_LOOKS = 0.1


class Pacing:
    """The time that the model took passes again only while the sandbox has something to do."""

    def __init__(self, trial: Trial) -> None:
        self._trial = trial
        self._idle: Counter[str] = Counter()
        """The processes of a sandbox in which nothing goes on."""

    async def note_idle(self) -> None:
        """Record the processes that run now, which are only the agent and its terminal."""
        self._idle = Counter(await self._trial.sandbox.processes())

    async def advance(self, asked: Moment, answered: Moment, since: float) -> None:
        """Go from a request that came at `since`, by `running_time`, to its stored reply."""
        until = since + answered.passed - asked.passed
        while (left := until - running_time()) > 0:
            self.set_clock(max(answered.clock - left, 0))
            if not await self._has_work():
                break
            await asyncio.sleep(min(left, _BETWEEN_LOOKS))
        self.set_clock(answered.clock)

    def set_clock(self, seconds: float) -> None:
        clock = self._trial.clock
        clock.leave_out(clock.elapsed - seconds)

    async def _has_work(self) -> bool:
        sandbox, compose = self._trial.sandbox, self._trial.task.environment.compose
        if sandbox.facts.starts_service or (compose and len(compose.services) > 1):
            return True  # A service may act at any time, with no process to show for it.
        has_more = bool(Counter(await sandbox.processes()) - self._idle)
        return has_more or (await sandbox.load()).runnable > 0
