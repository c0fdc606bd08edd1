"""Running a command to its end, with a time limit and bounded output, on any back end."""

import asyncio
from dataclasses import dataclass

from terminalbench.aio import uninterrupted
from terminalbench.sandbox.protocol import Command, Process, Sandbox

MAX_OUTPUT = 16 * 2**20
_STOP_TIMEOUT = 20


class BoundedOutput:
    """Keeps the start and the end of a stream: set-up errors come first, and summaries last."""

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
    return await complete(process, output, timeout)


async def complete(process: Process, output: BoundedOutput, timeout: float | None) -> Result:
    """Wait for `process`. If time runs out or the caller is cancelled, it is killed."""
    process.close_input()
    try:
        async with asyncio.timeout(timeout):
            return Result(await process.wait(), output.text())
    except TimeoutError:
        await process.kill()
        return Result(await process.wait(), output.text(), timed_out=True)
    except asyncio.CancelledError:
        await uninterrupted(process.kill())
        raise


async def stop_processes(sandbox: Sandbox, mode: str, pid: int) -> bool:
    """Run `scripts/stop.sh`, and say whether it finished. `pid` is as the sandbox sees it."""
    argv = sandbox.facts.tools.script("stop", mode, str(pid))
    process = await sandbox.spawn(Command(argv, cwd="/", user="0:0"), lambda _: None)
    process.close_input()
    try:
        async with asyncio.timeout(_STOP_TIMEOUT):
            return await process.wait() == 0
    except TimeoutError:
        return False
