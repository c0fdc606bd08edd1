"""An exchange gives streaming processes on a service that can only run a command to its end.

A server in the sandbox, scripts/exchange.pl, holds the processes. Each command of the service's
brings it one request, and ends with one reply: when there is output, when a newer request arrives,
or after 20 s. Requests and replies are numbered, so they may overtake each other, and a request
that is made again gets the same reply.

A request is its number, the oldest number still awaited, a size, and that many bytes of frames. A
reply is its own number, a size and frames. A frame is its kind, a process's number, a size and
that much data.
"""

import asyncio
import itertools
import os
import shlex
import struct
import tempfile
from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import IO

from terminalbench.core.errors import Fault, Party
from terminalbench.sandbox.harbor.service import HarborService, ServiceError
from terminalbench.sandbox.remote.provider import RequestRefused
from terminalbench.sandbox.toolkit import MOUNT, TOOLS

_REQUEST, _REPLY, _FRAME = struct.Struct("!III"), struct.Struct("!II"), struct.Struct("!BII")
_MAX_INLINE = 2**14
"""A larger request is uploaded, since some services put the command in a URL."""
_MAX_REQUEST = 2**23
_MAX_UNDER_WAY, _MAX_EARLY = 4, 1000
_REPLY_TIMEOUT = 60
_RETRY_DELAYS = (0, 0.5, 2, 5)
_GATHERING_SECONDS, _IDLE_SECONDS = 0.002, 0.02
_PROGRAM = TOOLS.program("perl", "-f", f"{MOUNT}/scripts/exchange.pl")


class _Kind(IntEnum):
    """A frame is of one of these kinds."""

    END = 0
    """Of a process's input, or from the server of all its output."""
    OUTPUT = 1
    ERRORS = 2
    START = 3
    """Its data is a count, that many variables and the arguments, with nulls between them."""
    INPUT = 4
    DROP = 5


class Exchange:
    """This starts processes as root. A server that is killed loses them, and is replaced."""

    def __init__(self, service: HarborService) -> None:
        self._service = service
        self._server: _Server | None = None
        self._is_closed = False

    @property
    def failure(self) -> Fault | None:
        """Why the sandbox can no longer be reached."""
        return self._server.failure if self._server else None

    def start(self, argv: Sequence[str], env: Mapping[str, str]) -> "ExchangeStream":
        if self.failure or self._is_closed:
            said = self.failure.message if self.failure else "The sandbox is not running."
            raise RequestRefused(Party.SANDBOX, said, said)
        if self._server is None or self._server.has_ended:
            self._server = _Server(self._service)
        words = [str(len(env)), *(f"{name}={value}" for name, value in env.items()), *argv]
        return self._server.start(b"\0".join(map(os.fsencode, words)))

    def stop(self) -> None:
        """Send nothing more. Commands that are under way end with the sandbox."""
        self._is_closed = True
        if self._server:
            self._server.end()

    async def close(self) -> None:
        self.stop()
        if self._server:
            await self._server.close()


class _Server:
    """This is our end of one server, from its start until it is lost."""

    def __init__(self, service: HarborService) -> None:
        self._service = service
        self._socket = f"{MOUNT}/run/{os.urandom(4).hex()}"
        self._pid = ""
        self._streams: dict[int, ExchangeStream] = {}
        self._process_numbers, self._request_numbers = itertools.count(), itertools.count()
        self._unsent = bytearray()
        self._under_way: dict[int, asyncio.Task[None]] = {}
        self._early: dict[int, bytes] = {}
        self._next_reply = 0
        self._news, self._drained = asyncio.Event(), asyncio.Event()
        self.has_ended = False
        self.failure: Fault | None = None
        self._running = asyncio.create_task(self._run())

    def start(self, words: bytes) -> "ExchangeStream":
        number = next(self._process_numbers)
        self._streams[number] = stream = ExchangeStream(self, number)
        self.send(_Kind.START, number, words)
        return stream

    def send(self, kind: _Kind, number: int, data: bytes = b"") -> None:
        if number in self._streams:
            self._unsent += _FRAME.pack(kind, number, len(data)) + data
            self._drained.clear()
            self._news.set()

    async def drain(self) -> None:
        if len(self._unsent) >= _MAX_REQUEST:
            await self._drained.wait()

    def forget(self, number: int) -> None:
        if stream := self._streams.pop(number, None):
            stream.received.put_nowait(None)

    def end(self, failure: Fault | None = None) -> None:
        if not self.has_ended:
            self.has_ended, self.failure = True, failure
        for number in list(self._streams):
            self.forget(number)
        self._news.set()
        self._drained.set()

    async def close(self) -> None:
        tasks = [self._running, *self._under_way.values()]
        for task in (await asyncio.wait(tasks, timeout=1))[1]:
            task.cancel()
        await asyncio.wait(tasks)

    async def _run(self) -> None:
        serving = TOOLS.program("setsid", "-w", *self._arguments())
        try:
            self._pid = await self._call(serving, r"\d+") or ""
        except Fault as fault:
            self.end(fault)
        while not self.has_ended:
            self._news.clear()
            if self._unsent and len(self._under_way) < _MAX_UNDER_WAY:
                await asyncio.sleep(_GATHERING_SECONDS)
                self._request()
            elif self._under_way or not self._streams:
                await self._news.wait()
            else:
                try:  # Input that follows at once saves a request that would only listen.
                    await asyncio.wait_for(self._news.wait(), _IDLE_SECONDS)
                except TimeoutError:
                    self._request()

    def _request(self) -> None:
        number, frames = next(self._request_numbers), bytes(self._unsent)
        self._unsent.clear()
        self._drained.set()
        self._under_way[number] = asyncio.create_task(self._exchange(number, frames))

    async def _exchange(self, number: int, frames: bytes) -> None:
        request = _REQUEST.pack(number, min(self._under_way), len(frames)) + frames
        try:
            reply = await self._call((*self._arguments(), self._pid), "[0-9a-f]+|none", request)
            if reply is None or reply == "none":
                self.end()
            else:
                self._receive(bytes.fromhex(reply))
        except (ValueError, struct.error):
            self.end(Fault(Party.AGENT, "Our programs in the sandbox were tampered with."))
        except Fault as fault:
            self.end(fault)
        finally:
            del self._under_way[number]
            self._news.set()

    def _receive(self, reply: bytes) -> None:
        order, size = _REPLY.unpack_from(reply)
        if size != len(reply) - _REPLY.size:  # The server was killed in mid-reply.
            self.end()
            return
        self._early[order] = reply[_REPLY.size :]
        if len(self._early) > _MAX_EARLY:
            raise ValueError
        while (frames := self._early.pop(self._next_reply, None)) is not None:
            self._next_reply += 1
            at = 0
            while at < len(frames):
                kind, number, size = _FRAME.unpack_from(frames, at)
                at += _FRAME.size + size
                if kind == _Kind.END:
                    self.forget(number)
                elif stream := self._streams.get(number):
                    stream.received.put_nowait((kind, frames[at - size : at]))

    def _arguments(self) -> tuple[str, ...]:
        return (*_PROGRAM, self._socket, TOOLS.file("exchange"))

    async def _call(self, argv: Sequence[str], answer: str, request: bytes = b"") -> str | None:
        """Run the script until it answers. None if we have stopped asking."""
        for delay in _RETRY_DELAYS:
            await asyncio.sleep(delay)
            if self.has_ended:
                return None
            try:
                words = [*argv, await self._argument(request)] if request else argv
                return await self._service.ask(f"exec {shlex.join(words)}", answer, _REPLY_TIMEOUT)
            except ServiceError as error:
                last = error
        if last.is_from_inside:
            raise Fault(Party.AGENT, f"The sandbox is running but cannot be used: {last}")
        raise Fault(Party.SANDBOX, f"The sandbox cannot be reached: {last}")

    async def _argument(self, request: bytes) -> str:
        if len(request) <= _MAX_INLINE:
            return request.hex()
        path = f"{MOUNT}/requests/{os.urandom(8).hex()}"
        with tempfile.NamedTemporaryFile() as file:
            file.write(request)
            file.flush()
            await self._service.upload(file.name, path)
        return path


class ExchangeStream:
    """This is a process of the server's as a `Stream`."""

    def __init__(self, server: _Server, number: int) -> None:
        self._server, self._number = server, number
        self._is_ending = False
        self.received: asyncio.Queue[tuple[int, bytes] | None] = asyncio.Queue()

    async def read(self) -> tuple[int, bytes] | None:
        if (piece := await self.received.get()) is None:
            self.received.put_nowait(None)
        return piece

    def write(self, data: bytes) -> None:
        if data and not self._is_ending:
            self._server.send(_Kind.INPUT, self._number, data)

    async def send(self, file: IO[bytes]) -> None:
        while not self._is_ending and (piece := file.read(_MAX_REQUEST)):
            self.write(piece)
            await self._server.drain()

    def close_input(self) -> None:
        if not self._is_ending:
            self._is_ending = True
            self._server.send(_Kind.END, self._number)

    def close(self) -> None:
        self._server.send(_Kind.DROP, self._number)
        self._server.forget(self._number)

    async def exit_code(self) -> int | None:
        return None  # It is an orphan. Only its relay can say.
