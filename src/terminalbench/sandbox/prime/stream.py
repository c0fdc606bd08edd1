"""A live process of Prime's, as a `Stream`. Its input goes through scripts/unframe.pl."""

import asyncio
import struct
from collections.abc import AsyncIterator
from typing import IO

import prime_sandboxes as prime

from terminalbench.sandbox.prime.service import translated
from terminalbench.sandbox.remote.provider import Refused

_PIECE = 2**18
_SIZE = struct.Struct("!I")


class ProcessStream:
    def __init__(self, process: prime.AsyncSandboxProcess) -> None:
        self._process = process
        self._output: asyncio.Queue[tuple[int, bytes] | None] = asyncio.Queue()
        self._unsent = bytearray()
        self._is_ending = self._is_closed = False
        self._breakage: Refused | None = None
        self._due, self._sent = asyncio.Event(), asyncio.Event()
        self.running = asyncio.create_task(self._run())
        """Cancel it to let go of the process at once."""

    async def read(self) -> tuple[int, bytes] | None:
        if (piece := await self._output.get()) is None:
            self._output.put_nowait(None)
        return piece

    def write(self, data: bytes) -> None:
        if data and not self._is_ending:
            self._unsent += data
            self._sent.clear()
            self._due.set()

    async def send(self, file: IO[bytes]) -> None:
        while not self._is_ending and (piece := file.read(_PIECE)):
            self.write(piece)
            await self._sent.wait()

    def close_input(self) -> None:
        self._is_ending = True
        self._due.set()

    def close(self) -> None:
        self._is_closed = True
        self._output.put_nowait(None)
        self.close_input()

    async def exit_code(self) -> int | None:
        """Raises if the service lost input or output, for which the agent is not to blame."""
        if self._breakage:
            raise self._breakage
        return self._process.returncode

    async def _run(self) -> None:
        feeding = asyncio.create_task(self._feed())
        try:
            await asyncio.gather(
                self._pour(1, self._process.stdout), self._pour(2, self._process.stderr)
            )
        finally:
            feeding.cancel()
            self._output.put_nowait(None)
            await self._process.detach()

    async def _pour(self, number: int, pieces: AsyncIterator[bytes]) -> None:
        try:
            with translated():
                async for piece in pieces:
                    if not self._is_closed:
                        self._output.put_nowait((number, piece))
        except Refused as error:
            self._breakage = error

    async def _feed(self) -> None:
        """One request at a time keeps the order, and whatever was typed meanwhile goes as one."""
        try:
            with translated():
                while await self._due.wait():
                    piece = bytes(self._unsent[:_PIECE])
                    del self._unsent[:_PIECE]
                    is_last = self._is_ending and not self._unsent
                    if not self._unsent:
                        self._due.clear()
                    frames = [*filter(None, [piece]), *[b""] * is_last]
                    await self._process.write_stdin(
                        b"".join(_SIZE.pack(len(f)) + f for f in frames)
                    )
                    if is_last:
                        return
                    if not self._unsent:
                        self._sent.set()
        except BrokenPipeError:
            pass
        except Refused as error:
            if error.is_outage:  # It would wait for that input until its time ran out.
                self._breakage = error
                self.running.cancel()
        finally:
            self._is_ending = True
            self._sent.set()
