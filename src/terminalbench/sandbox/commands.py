"""These functions run and stop commands on any back end, with time limits and bounded output."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace

from terminalbench.core import timers
from terminalbench.core.aio import uninterrupted
from terminalbench.core.errors import Fault, Party
from terminalbench.sandbox.clock import Clock
from terminalbench.sandbox.protocol import Command, Process, Sandbox, Sink

MAX_OUTPUT = 16 * 2**20
NOT_STOPPED = "The agent's work could not be stopped at its deadline."
_STOP_TIMEOUT = 20

_SETTLE_SECONDS, _LISTEN_SECONDS = 5, 60


class BoundedOutput:
    """This sink keeps a stream's start and end: set-up errors come first, and summaries last."""

    def __init__(self, limit: int = MAX_OUTPUT) -> None:
        self._half = limit // 2
        self._head = bytearray()
        self._tail = bytearray()
        self.dropped = 0

    def __call__(self, data: bytes) -> None:
        room = self._half - len(self._head)
        self._head += data[:room]
        self._tail += data[room:]
        excess = len(self._tail) - self._half
        if excess > 0:
            del self._tail[:excess]
            self.dropped += excess

    def text(self) -> str:
        marker = f"\n[... {self.dropped} bytes left out ...]\n" if self.dropped else ""
        return (self._head + marker.encode() + self._tail).decode(errors="replace")


@dataclass(frozen=True)
class Result:
    """A finished command has this exit code and output."""

    exit_code: int
    output: str
    timed_out: bool = False


async def run(
    sandbox: Sandbox,
    command: Command,
    *,
    timeout: float | None = None,
    stdin: bytes = b"",
    limit: int = MAX_OUTPUT,
) -> Result:
    output = BoundedOutput(limit)
    process = await sandbox.spawn(command, output)
    process.write(stdin)
    return await complete(process, output, Clock(sandbox, timeout))


async def complete(process: Process, output: BoundedOutput, clock: Clock) -> Result:
    """Wait for `process`. If time runs out or the caller is cancelled, it is killed."""
    process.close_input()
    try:
        async with clock.limiting():
            return Result(await process.wait(), output.text())
    except TimeoutError:
        await process.kill()
        return Result(await process.wait(), output.text(), timed_out=True)
    except asyncio.CancelledError:
        await uninterrupted(process.kill())
        raise
    finally:
        clock.stop()


async def settle(sandbox: Sandbox) -> None:
    """Wait for its entrypoint to go idle. Tasks rely on other harnesses' slower start."""
    argv = sandbox.facts.tools.script("settle", str(_SETTLE_SECONDS))
    await run(sandbox, Command(argv), timeout=2 * _SETTLE_SECONDS)


async def settle_service(sandbox: Sandbox, service: str | None = None) -> None:
    """The same for a service beside the agent's, which gets longer until it listens."""
    argv = sandbox.facts.tools.script("settle", str(_SETTLE_SECONDS), str(_LISTEN_SECONDS))
    await run(sandbox, Command(argv, "/", "0:0", service=service), timeout=2 * _LISTEN_SECONDS)


async def stop_processes(sandbox: Sandbox, mode: str, pid: int) -> bool:
    """Run `scripts/stop.sh`, and say whether it finished. `pid` is as the sandbox sees it."""
    argv = sandbox.facts.tools.script("stop", mode, str(pid))
    process = await sandbox.spawn(Command(argv, cwd="/", user="0:0"), lambda _: None)
    process.close_input()
    try:
        async with timers.timeout(_STOP_TIMEOUT):
            return await process.wait() == 0
    except TimeoutError:
        return False


@asynccontextmanager
async def paused(sandbox: Sandbox) -> AsyncIterator[None]:
    """Suspend the sandbox's processes within this block. See `scripts/pause.sh`."""
    command = Command(sandbox.facts.tools.script("pause"), cwd="/", user="0:0")
    process = await sandbox.spawn(command, lambda _: None)
    try:
        yield
    finally:
        process.close_input()
    with suppress(TimeoutError):
        async with timers.timeout(_STOP_TIMEOUT):
            await process.wait()


async def busy_jobs(
    sandbox: Sandbox, spared: Iterable[int], *, kill: bool = False, among: Sequence[int] = ()
) -> list[int]:
    """The background jobs, other than `spared`, that compute and listen on nothing.

    See `scripts/jobs.sh`. Each is known by the id of its first process.
    """
    words = ("kill" if kill else "list", " ".join(map(str, spared)), *among)
    command = Command(sandbox.facts.tools.script("jobs", *map(str, words)), cwd="/", user="0:0")
    result = await run(sandbox, command, timeout=_STOP_TIMEOUT, limit=2**16)
    if result.exit_code:
        raise Fault(Party.AGENT, NOT_STOPPED)
    return [int(word) for word in result.output.split() if word.isascii() and word.isdigit()]


_LONGEST_PID = 10


class SparingProcess:
    """This wrapper learns the process's pid, so that `kill` can spare its background jobs."""

    def __init__(self, sandbox: Sandbox, output: Sink) -> None:
        self._sandbox, self._output = sandbox, output
        self._first_line: bytes | None = b""
        self._pid: int | None = None
        self._process: Process

    @classmethod
    async def spawn(cls, sandbox: Sandbox, command: Command, output: Sink) -> "SparingProcess":
        self = cls(sandbox, output)
        argv = sandbox.facts.tools.script("announce", *command.argv)
        self._process = await sandbox.spawn(replace(command, argv=argv), self._receive)
        return self

    def write(self, data: bytes) -> None:
        self._process.write(data)

    def close_input(self) -> None:
        self._process.close_input()

    async def wait(self) -> int:
        code = await self._process.wait()
        self._pid = None
        if self._first_line:
            self._receive(b"\n")
        return code

    async def kill(self) -> None:
        if not (self._pid and await stop_processes(self._sandbox, "agent", self._pid)):
            await self._process.kill()

    def _receive(self, data: bytes) -> None:
        if self._first_line is not None:
            line, ended, rest = (data := self._first_line + data).partition(b"\n")
            if not ended and len(line) <= _LONGEST_PID:
                self._first_line = line
                return
            self._first_line = None
            if line.isdigit():  # Otherwise this says why the command could not start.
                self._pid, data = int(line), rest
        self._output(data)
