"""Each HTTP request to a daemon has a connection of its own, which may then become a stream.

Docker's client libraries for asyncio take longer to import than a container takes to start, and
cannot close only the input of a stream. So this is h11 over asyncio's own streams.
"""

import asyncio
import socket
import struct
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from typing import IO
from urllib.parse import urlsplit

import h11

from terminalbench.sandbox.docker.endpoint import DaemonEndpoint

BROKEN = (OSError, EOFError, h11.ProtocolError)
"""What a connection that fails may raise."""

_PIECE = 2**18
_FRAME = struct.Struct(">BxxxL")


class HttpConnection:
    """This connection carries one request and its reply."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._http = h11.Connection(h11.CLIENT)

    @classmethod
    async def open(cls, endpoint: DaemonEndpoint) -> "HttpConnection":
        if endpoint.url.startswith("unix://"):
            path = endpoint.url.removeprefix("unix://")
            return cls(*await asyncio.open_unix_connection(path, limit=_PIECE))
        address = urlsplit(endpoint.url)
        port = address.port or (2376 if endpoint.tls else 2375)
        opening = asyncio.open_connection(address.hostname, port, ssl=endpoint.tls, limit=_PIECE)
        return cls(*await opening)

    async def request(
        self, method: str, target: str, headers: Mapping[str, str], body: bytes | IO[bytes]
    ) -> int:
        """Returns the reply's status."""
        size = len(body) if isinstance(body, bytes) else body.seek(0, 2)
        fields = [("Host", "docker"), ("Content-Length", str(size)), *headers.items()]
        self._send(h11.Request(method=method, target=target, headers=fields))
        if isinstance(body, bytes):
            self._send(h11.Data(body))
        else:
            body.seek(0)
            while piece := body.read(_PIECE):
                self._send(h11.Data(piece))
                await self._writer.drain()
        self._send(h11.EndOfMessage())
        reply = await self._next()
        if not isinstance(reply, h11.Response | h11.InformationalResponse):
            raise EOFError("the daemon hung up")
        return reply.status_code

    async def pieces(self) -> AsyncIterator[bytes]:
        while isinstance(event := await self._next(), h11.Data):
            yield bytes(event.data)

    async def content(self) -> bytes:
        return b"".join([piece async for piece in self.pieces()])

    def stream(self) -> "DaemonStream":
        """After the daemon has agreed to an upgrade."""
        return DaemonStream(self._reader, self._writer)

    def close(self) -> None:
        self._writer.transport.abort()

    def _send(self, event: h11.Event) -> None:
        self._writer.write(self._http.send(event) or b"")

    async def _next(self) -> object:
        while (event := self._http.next_event()) is h11.NEED_DATA:
            if self._http.their_state is h11.SEND_RESPONSE:  # No further: a stream may follow.
                self._http.receive_data(await self._reader.readuntil(b"\r\n\r\n"))
            else:
                self._http.receive_data(await self._reader.read(_PIECE))
        return event


class DaemonStream:
    """This stream carries the input and output of an exec or a container."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._ending: asyncio.Task[None] | None = None

    async def read(self) -> tuple[int, bytes] | None:
        """The number of a stream and its next piece. None at the end."""
        with suppress(*BROKEN):
            number, size = _FRAME.unpack(await self._reader.readexactly(_FRAME.size))
            return number, await self._reader.readexactly(size)
        return None

    def write(self, data: bytes) -> None:
        if data and not self._ending and not self._writer.is_closing():
            self._writer.write(data)

    async def send(self, file: IO[bytes]) -> None:
        """Write a whole file, holding little of it at a time."""
        while (piece := file.read(_PIECE)) and not self._writer.is_closing():
            self.write(piece)
            with suppress(OSError):
                await self._writer.drain()

    def close_input(self) -> None:
        self._ending = self._ending or asyncio.create_task(self._half_close())

    def close(self) -> None:
        if self._ending:
            self._ending.cancel()
        self._writer.transport.abort()

    async def _half_close(self) -> None:
        writer = self._writer
        with suppress(OSError):
            if writer.is_closing():
                return
            if writer.can_write_eof():
                writer.write_eof()
                return
            # asyncio's TLS cannot, but the socket below it can, once all is sent.
            below = writer.transport._ssl_protocol._transport  # type: ignore[attr-defined]
            while not writer.is_closing() and (
                writer.transport.get_write_buffer_size() or below.get_write_buffer_size()
            ):
                await asyncio.sleep(0.01)
            if not writer.is_closing():
                writer.get_extra_info("socket").shutdown(socket.SHUT_WR)
