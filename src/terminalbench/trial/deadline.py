"""This ends the agent's time for one step. Its work then stops, and its services stay.

Time that went on a provider's failure is given back, but a silent request shows only later whether
it failed. If the time ends during one, the sandbox is paused until the provider answers or fails.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from terminalbench.core.errors import Fault, Party
from terminalbench.core.timers import running_time
from terminalbench.sandbox.census import not_ours
from terminalbench.sandbox.clock import Clock
from terminalbench.sandbox.commands import busy_jobs, paused
from terminalbench.sandbox.protocol import Change, Sandbox

_SHORTEST_PAUSE = 0.2
_BEFORE_PAUSING = 0.05
"""Seconds, in which a reply that is streaming shows that it is."""


class Deadline:
    """A deadline holds whether or not anyone is looking, and also while the tests run."""

    def __init__(
        self,
        sandbox: Sandbox,
        seconds: float | None,
        stop_foreground: Callable[[], Awaitable[None]],
        spared: Sequence[int],
        has_shell: Callable[[], bool],
    ) -> None:
        """`spared` are the processes that were there before the agent."""
        self.clock = Clock(sandbox, seconds)
        self.clock.on_expiry.append(self._expire)
        self._sandbox, self._stop_foreground, self._spared = sandbox, stop_foreground, spared
        self._has_shell = has_shell
        self._stopping: asyncio.Task[None] | None = None
        self._unfinished: list[int] | None = None
        """The jobs that were busy when the agent said that it was done."""
        self.clock.postpone = self._postpone
        self._requests = 0
        self.given_back = self._paused_until = 0.0
        self._accounted = 0.0
        """No time before this is given back."""
        self._pausing: asyncio.Task[None] | None = None
        self._resume: asyncio.Event | None = None
        """It is there while the sandbox is to be paused."""

    @contextmanager
    def awaiting_provider(self) -> Iterator[None]:
        self._requests += 1
        try:
            yield
            # Other requests' failures did not hold the agent up.
            self._accounted = max(self._accounted, running_time())
        finally:
            self._requests -= 1
            self.enforce()

    def enforce(self) -> None:
        """End the time if it is up. Call this when the provider or the agent is seen at work."""
        if self.clock.left <= 0:
            if self._resume:  # The time since the end was not the agent's.
                self.clock.leave_out(-self.clock.left)
            self.clock.expire()

    def give_back(self, since: float, wait: float, *, pauses: bool) -> float:
        """Return the time from then, by `running_time`, until `wait` from now. Says how much.

        An agent that could work on during the wait is held still for it, if it `pauses`.
        """
        until = running_time() + wait
        lost = max(until - max(since, self._accounted), 0)
        self._accounted = max(self._accounted, until)
        self.given_back += lost
        self.clock.leave_out(lost)
        if pauses and wait > _SHORTEST_PAUSE:
            self._paused_until = self._accounted
            self._begin_pause()
        self._resume_in_time()
        return lost

    async def hand_in(self) -> bool:
        """Note that the agent has stopped, and say whether its time had run out."""
        if not self.clock.expired:
            self._end_pause()
            may_be_busy = self.clock.is_limited and await self._may_have_jobs()
            self._unfinished = await self._busy_jobs() if may_be_busy else []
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
        if self._pausing:
            self._pausing.cancel()
        if self._stopping and not self._stopping.cancel() and not self._stopping.cancelled():
            self._stopping.exception()  # The trial has ended for another reason.

    def _expire(self) -> None:
        if self._unfinished != []:
            self._stopping = asyncio.create_task(self._stop_work())

    async def _stop_work(self) -> None:
        if self._unfinished is None:
            await self._stop_foreground()
        self._end_pause()
        if self._pausing:
            await self._pausing
        await self._busy_jobs(kill=True)

    def _postpone(self) -> bool:
        if self._requests:
            self._begin_pause()
        return self._requests > 0

    def _begin_pause(self) -> None:
        if not self._resume:
            self._resume = asyncio.Event()
            self._pausing = asyncio.create_task(self._pause(self._resume, self._pausing))

    def _resume_in_time(self) -> None:
        if (left := self._paused_until - running_time()) > 0:
            asyncio.get_running_loop().call_later(left, self._resume_in_time)
        elif self.clock.left > 0 and not self._stopping:
            self._end_pause()

    async def _pause(self, resume: asyncio.Event, earlier: asyncio.Task[None] | None) -> None:
        await (earlier or asyncio.sleep(_BEFORE_PAUSING))
        if self._sandbox.facts.tools.loader and not (resume.is_set() or self._stopping):
            with suppress(Fault, OSError):  # Whoever uses the sandbox meets that too.
                async with paused(self._sandbox):
                    await resume.wait()

    def _end_pause(self) -> None:
        if self._resume:
            self._resume.set()
            self._resume = None

    async def _may_have_jobs(self) -> bool:
        """This is cheaper than `busy_jobs`. At one look, a job may just wait for the disk."""
        sandbox = self._sandbox
        if (await sandbox.load()).runnable:  # That may be the terminal's shell itself.
            return True
        lines = await sandbox.processes()
        return bool(not_ours(lines, sandbox.facts.tools, has_shell=self._has_shell()))

    async def _busy_jobs(self, *, kill: bool = False) -> list[int]:
        if self._sandbox.facts.tools.loader:  # Otherwise it would see all of this machine's.
            among = self._unfinished or ()
            return await busy_jobs(self._sandbox, self._spared, kill=kill, among=among)
        return []
