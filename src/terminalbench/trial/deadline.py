"""The agent's time for one step. When it ends, the agent's work stops and its services stay."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence

from terminalbench.errors import Fault, Party
from terminalbench.sandbox.clock import Clock
from terminalbench.sandbox.commands import busy_jobs
from terminalbench.sandbox.protocol import Change, Sandbox


class Deadline:
    """It holds whether or not anyone is looking, and also while the tests run."""

    def __init__(
        self,
        sandbox: Sandbox,
        seconds: float | None,
        stop_foreground: Callable[[], Awaitable[None]],
        spared: Sequence[int],
    ) -> None:
        """`spared` are the processes that were there before the agent."""
        self.clock = Clock(sandbox, seconds)
        self.clock.on_expiry.append(self._expire)
        self._sandbox, self._stop_foreground, self._spared = sandbox, stop_foreground, spared
        self._stopping: asyncio.Task[None] | None = None
        self._unfinished: list[int] | None = None
        """The jobs that were busy when the agent said that it was done."""

    async def hand_in(self) -> bool:
        """Note that the agent has stopped, and say whether its time had run out."""
        if not self.clock.expired:
            is_busy = self.clock.is_limited and (await self._sandbox.load()).runnable
            self._unfinished = await self._busy_jobs() if is_busy else []
            if not self._unfinished:
                self.clock.stop()
        if self._stopping:
            await self._stopping
        return self._stopping is not None

    async def refuse_late_changes(self, changes: Sequence[Change], *, is_driven: bool) -> None:
        """Raise if the agent worked past its time because the harness was suspended."""
        if not (spans := self.clock.overtime(is_driven=is_driven)):
            return
        stamps = await self._sandbox.stamps([change.path for change in changes])
        times = [stamp.changed / 1e9 for stamp in stamps.values()]
        if any(start < at < end for start, end in spans for at in times):
            message = "The harness was suspended, and the agent worked on past its deadline."
            raise Fault(Party.SANDBOX, message)

    def cancel(self) -> None:
        self.clock.stop()
        if self._stopping and not self._stopping.cancel() and not self._stopping.cancelled():
            self._stopping.exception()  # The trial has ended for another reason.

    def _expire(self) -> None:
        if self._unfinished != []:
            self._stopping = asyncio.create_task(self._stop_work())

    async def _stop_work(self) -> None:
        if self._unfinished is None:
            await self._stop_foreground()
        await self._busy_jobs(kill=True)

    async def _busy_jobs(self, *, kill: bool = False) -> list[int]:
        if self._sandbox.facts.tools.loader:  # Otherwise it would see all of this machine's.
            among = self._unfinished or ()
            return await busy_jobs(self._sandbox, self._spared, kill=kill, among=among)
        return []
