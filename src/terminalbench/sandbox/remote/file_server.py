"""Asking scripts/file_server.sh, which stays running: a request takes milliseconds, and an exec 70."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Mapping
from typing import IO

from terminalbench.core import timers
from terminalbench.sandbox.commands import BoundedOutput
from terminalbench.sandbox.protocol import Sink
from terminalbench.sandbox.remote.framing import FrameReader, new_mark
from terminalbench.sandbox.remote.provider import Refused, Stream

Starter = Callable[[Mapping[str, str]], Awaitable[Stream]]
"""Starts the script with these variables."""

_SILENCE = 120
_LOOK_INTERVAL = 1
_UPLOAD_TIMEOUT = 600
_TRIES = 3


class FileServerLost(Exception):
    """It cannot be started, or keeps being killed or stopped."""

    def __init__(self, symptom: str, is_outage: bool = False) -> None:
        self.symptom, self.is_outage = symptom, is_outage


class FileServer:
    def __init__(self, starter: Starter, is_stopped: Callable[[], Awaitable[bool]] | None) -> None:
        self._starter, self._is_stopped = starter, is_stopped
        self._turn = asyncio.Lock()
        self._stream: Stream | None = None
        self._mark = ""
        self._closed = False

    async def ask(
        self, *words: object, limit: int = 2**16, attachment: IO[bytes] | None = None
    ) -> tuple[int, bytes]:
        """The exit code, and at most `limit` bytes of output."""
        reply = bytearray()

        def restart() -> Sink:
            reply.clear()
            return lambda data: reply.extend(data[: limit - len(reply)])

        asking = asyncio.ensure_future(self.stream(words, restart, attachment))
        asking.add_done_callback(lambda done: done.cancelled() or done.exception())
        # To drop the file server in mid-request would end the tests too, which run in its container.
        return await (asking if attachment else asyncio.shield(asking)), bytes(reply)

    async def stream(
        self, words: tuple[object, ...], new_sink: Callable[[], Sink], attachment: IO[bytes] | None
    ) -> int:
        """A request is made again if the agent kills the file server, so each try gets a new sink."""
        request = b"".join(os.fsencode(str(word)) + b"\0" for word in (len(words), *words))
        async with self._turn:
            for _ in range(_TRIES):
                try:
                    stream = self._stream or await self._start()
                    stream.write(request)
                    code = await self._exchange(stream, new_sink(), attachment)
                except BaseException:  # Half a request would garble the next.
                    self._drop()
                    raise
                if code is not None:
                    return code
                self._drop()
        raise FileServerLost("our file work in it keeps being killed or stopped")

    def close(self) -> None:
        self._closed = True
        self._drop()

    async def _start(self) -> Stream:
        self._mark, said = new_mark(), BoundedOutput(2000)
        if self._closed:
            raise FileServerLost("it is closed")
        try:
            async with timers.timeout(_SILENCE):
                self._stream = stream = await self._starter({"TBENCH_MARK": self._mark})
        except Refused as error:
            raise FileServerLost(str(error), error.is_outage) from None
        except TimeoutError:
            raise FileServerLost("no command starts in it") from None
        if await self._reply(stream, said, said) is None:
            raise FileServerLost(said.text().strip() or "no command starts in it")
        return stream

    async def _exchange(self, stream: Stream, sink: Sink, file: IO[bytes] | None) -> int | None:
        if file is None:
            return await self._reply(stream, sink)
        file.seek(0)
        sending = asyncio.create_task(stream.send(file))
        try:
            return await self._reply(stream, sink, patience=_UPLOAD_TIMEOUT)
        finally:
            sending.cancel()

    async def _reply(
        self,
        stream: Stream,
        sink: Sink,
        errors: Sink | None = None,
        patience: float = _SILENCE,
    ) -> int | None:
        numbers: list[int] = []
        unmarker = FrameReader(self._mark, sink, numbers.append)
        while not numbers:
            try:
                async with timers.timeout(patience):
                    piece = await self._read(stream)
            except TimeoutError:
                return None
            if piece is None:
                return None
            if piece[0] == 1:
                unmarker.feed(piece[1])
            elif errors:
                errors(piece[1])
        return numbers[0]

    async def _read(self, stream: Stream) -> tuple[int, bytes] | None:
        """The next piece. None at the end, and if the agent has stopped the file server."""
        reading = asyncio.ensure_future(stream.read())
        try:
            while not (await asyncio.wait([reading], timeout=_LOOK_INTERVAL))[0]:
                if self._is_stopped and await self._is_stopped():
                    return None
            return reading.result()
        finally:
            reading.cancel()

    def _drop(self) -> None:
        if self._stream:
            self._stream.close()
            self._stream = None
