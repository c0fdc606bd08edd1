"""This is our end of scripts/launcher.pl, which runs many jobs over one stream.

A frame is its kind, a job's number, a size, and that much data, as in a tunnel. A job has only a
few pieces of output under way, and a file is sent no faster than its job reads it. So a stopped job
holds up no other, and fills nobody's memory.
"""

import asyncio
import itertools
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from enum import IntEnum
from typing import IO

from terminalbench.core.errors import Fault, Party
from terminalbench.sandbox.commands import BoundedOutput
from terminalbench.sandbox.docker.engine import UNREACHABLE, EngineError
from terminalbench.sandbox.remote.framing import read_frames, write_frame
from terminalbench.sandbox.remote.provider import Stream
from terminalbench.sandbox.toolkit import MOUNT, TOOLS

PROGRAM = TOOLS.program("perl", "-f", f"{MOUNT}/scripts/launcher.pl")

_FILE_PIECE = 2**21
_PIECES_TAKEN = 16
"""Half of what the script sends ahead."""


class _FrameKind(IntEnum):
    """A frame is of one of these kinds."""

    START = 0
    """Its data is words, each after its size. From the script, its number is the script's pid."""
    OUTPUT = 1
    ERRORS = 2
    ENDED = 3
    """Its data is the exit code, if the job got as far as one."""
    INPUT = 4
    """Empty data ends the input."""
    DRAIN = 5
    """The script sends it back when it has passed on all of the job's input."""
    TAKEN = 6
    CLOSE = 7


class Job:
    """This is the `Stream` of one process that the launcher runs."""

    def __init__(self, send: Callable[[_FrameKind, bytes], None]) -> None:
        self._send = send
        self._pieces: asyncio.Queue[tuple[int, bytes] | None] = asyncio.Queue()
        self._drained = asyncio.Event()
        self._count = 0
        self._code: int | None = None
        self._takes_input = self._is_open = True

    async def read(self) -> tuple[int, bytes] | None:
        if not self._is_open and self._pieces.empty():
            return None
        piece = await self._pieces.get()
        self._count += 1
        if self._count % _PIECES_TAKEN == 0:
            self._send(_FrameKind.TAKEN, b"")
        return piece

    def write(self, data: bytes) -> None:
        if data and self._takes_input:
            self._send(_FrameKind.INPUT, data)

    async def send(self, file: IO[bytes]) -> None:
        while self._takes_input and (piece := file.read(_FILE_PIECE)):
            self.write(piece)
            if len(piece) == _FILE_PIECE:
                self._drained.clear()
                self._send(_FrameKind.DRAIN, b"")
                await self._drained.wait()

    def close_input(self) -> None:
        if self._takes_input:
            self._takes_input = False
            self._send(_FrameKind.INPUT, b"")

    def close(self) -> None:
        if self._is_open:
            self._send(_FrameKind.CLOSE, b"")
            self.received(_FrameKind.ENDED, b"")

    async def exit_code(self) -> int | None:
        return self._code

    def received(self, kind: int, data: bytes) -> None:
        if kind == _FrameKind.DRAIN:
            self._drained.set()
        elif kind == _FrameKind.ENDED:
            self._code = int(data) if data.isdigit() else None
            self._takes_input = self._is_open = False
            self._pieces.put_nowait(None)
            self._drained.set()
        else:
            self._pieces.put_nowait((kind, data))


class Launcher:
    """This client starts jobs, and hands each its frames."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._jobs: dict[int, Job] = {}
        self._numbers = itertools.count(1)
        self._said = BoundedOutput(2000)
        self._reader: asyncio.Task[None] | None = None
        self.ended = asyncio.Event()

    async def open(self) -> int:
        """Wait until the script is ready, and return its pid."""
        frames = read_frames(self._stream, self._said)
        async for _, pid, _ in frames:
            self._reader = asyncio.create_task(self._dispatch(frames))
            return pid
        raise Fault(Party.SANDBOX, f"The launcher did not start. {self._said.text()}".strip())

    def start(self, role: str, words: Sequence[object], variables: Mapping[str, str]) -> Job:
        """The script describes each role and its words."""
        if self.ended.is_set():
            raise EngineError(UNREACHABLE, f"our sidecar has ended. {self._said.text()}".strip())
        number = next(self._numbers)

        def send(kind: _FrameKind, data: bytes) -> None:
            write_frame(self._stream, kind, number, data)
            if kind == _FrameKind.CLOSE:
                self._jobs.pop(number, None)

        request = (role, len(variables), *itertools.chain(*variables.items()), *words)
        encoded = (str(word).encode(errors="surrogateescape") for word in request)
        send(_FrameKind.START, b"".join(len(word).to_bytes(4) + word for word in encoded))
        self._jobs[number] = job = Job(send)
        return job

    def close(self) -> None:
        self._stream.close()

    async def _dispatch(self, frames: AsyncIterator[tuple[int, int, bytes]]) -> None:
        try:
            async for kind, number, data in frames:
                if job := self._jobs.get(number):
                    job.received(kind, data)
                    if kind == _FrameKind.ENDED:
                        del self._jobs[number]
        finally:
            self.ended.set()
            for job in [*self._jobs.values()]:
                job.close()
