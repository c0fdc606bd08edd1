"""This module puts a person in the agent's place, by joining their terminal to a trial's."""

import asyncio
import os
import signal
import sys
import termios
import tty
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from terminalbench.agents.reference import Oracle
from terminalbench.tasks.grading import without_escapes
from terminalbench.trial.terminal.terminal import Terminal
from terminalbench.trial.trial import Trial

_INTERRUPT = b"\x03"
_LONGEST_LINE = 2**16


class Screen:
    """A screen writes to standard output, without escape sequences if that is no terminal."""

    def __init__(self) -> None:
        self._is_terminal = sys.stdout.isatty()
        self._unfinished = b""

    def show(self, data: bytes) -> None:
        if not self._is_terminal:
            # Whole lines only, since an escape sequence or a character may come in two parts.
            data = self._unfinished + data.replace(b"\r", b"")
            end = len(data) if len(data) > _LONGEST_LINE else data.rfind(b"\n") + 1
            text, self._unfinished = data[:end].decode(errors="surrogateescape"), data[end:]
            data = without_escapes(text).encode(errors="surrogateescape")
        with suppress(BrokenPipeError):
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()

    def say(self, text: str) -> None:
        self.show(f"\r\n[tbench] {text}\r\n".encode(errors="replace"))


class Shell:
    """This relays a person's keys, and runs the solution or the tests when they ask.

    `tb-solve` and `tb-test` are functions of scripts/profile.sh, which ask by an escape sequence.
    """

    def __init__(self, trial: Trial, terminal: Terminal, screen: Screen) -> None:
        self._trial, self._terminal, self._screen = trial, terminal, screen
        self._job: asyncio.Task[None] | None = None
        terminal.on_notice = self._begin

    async def attend(self) -> None:
        """Pass the user's input to the shell, until the shell exits or the input ends."""
        try:
            await (self._relay_keys() if sys.stdin.isatty() else self._run_lines())
        finally:
            if self._job:
                self._job.cancel()
                await asyncio.wait([self._job])

    async def _relay_keys(self) -> None:
        loop, terminal = asyncio.get_running_loop(), self._terminal
        typed: asyncio.Queue[bytes | None] = asyncio.Queue()

        def read() -> None:
            try:
                typed.put_nowait(os.read(0, 2**16) or None)
            except OSError:  # The terminal has gone.
                typed.put_nowait(None)

        loop.add_reader(0, read)
        loop.add_signal_handler(signal.SIGWINCH, typed.put_nowait, b"")
        ending = asyncio.create_task(terminal.until_exit())
        ending.add_done_callback(lambda _: typed.put_nowait(None))
        try:
            with _raw():
                while (keys := await typed.get()) is not None:
                    if not keys:
                        await terminal.resize(*os.get_terminal_size(0))
                    if self._job and _INTERRUPT in keys:
                        self._job.cancel()
                    await terminal.send(keys)
        finally:
            ending.cancel()
            loop.remove_reader(0)
            loop.remove_signal_handler(signal.SIGWINCH)

    async def _run_lines(self) -> None:
        while not self._terminal.exited and (line := await asyncio.to_thread(sys.stdin.readline)):
            await self._terminal.enter(line.rstrip("\r\n"))
            if self._job:
                await self._job

    def _begin(self, notice: str) -> None:
        jobs = {"solve": self._solve, "test": self._test}
        if notice in jobs and not self._job:
            self._job = asyncio.create_task(jobs[notice]())
            self._job.add_done_callback(self._end)

    def _end(self, job: asyncio.Task[None]) -> None:
        self._job = None
        if not job.cancelled() and (error := job.exception()):
            self._screen.say(str(error))

    async def _solve(self) -> None:
        has_one = self._trial.current.solution
        self._screen.say("Running the solution." if has_one else "This task has no solution.")
        if has_one:
            await Oracle().run(self._trial)
            self._screen.say("The solution has ended.")
        await self._terminal.enter("")

    async def _test(self) -> None:
        self._screen.say("Running the tests.")
        verdict = await self._trial.try_tests()
        self._screen.show(f"\n{verdict.output}".replace("\n", "\r\n").encode(errors="replace"))
        if verdict.fault:
            self._screen.say(f"No verdict: {verdict.fault.message}")
        else:
            self._screen.say(
                f"Reward {verdict.reward:g}" + (f": {verdict.reason}" if verdict.reason else "")
            )
        await self._terminal.enter("")


@contextmanager
def _raw() -> Iterator[None]:
    before = termios.tcgetattr(0)
    tty.setraw(0, termios.TCSANOW)
    try:
        yield
    finally:
        with suppress(termios.error):
            termios.tcsetattr(0, termios.TCSADRAIN, before)
