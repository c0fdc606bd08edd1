"""A port on a container's loopback that this process serves, through scripts/tunnel.pl.

One stream carries every connection. A frame is its kind, a connection's number, a size, and that
much data. Empty data ends one direction. Neither side sends a connection's next piece before the
last was taken, so a slow reader holds up no other connection and fills nobody's memory.
"""

import asyncio
import socket
import struct
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from enum import IntEnum

from terminalbench.errors import Fault, Party
from terminalbench.sandbox.commands import BoundedOutput
from terminalbench.sandbox.relayed.stage import Stream
from terminalbench.sandbox.toolkit import MOUNT, TOOLS

PROGRAM = TOOLS.program("perl", "-f", f"{MOUNT}/scripts/tunnel.pl")

_HEADER = struct.Struct("!BII")
_PIECE = 2**18


class _Kind(IntEnum):
    LISTENING = 0
    """Its number is the port."""
    OPENED = 1
    DATA = 2
    TAKEN = 3
    BROKEN = 4


@dataclass
class _Connection:
    received: asyncio.Queue[bytes] = field(default_factory=asyncio.Queue)
    taken: asyncio.Event = field(default_factory=asyncio.Event)


class Tunnel:
    def __init__(self, stream: Stream, accept: Callable[[], asyncio.Protocol]) -> None:
        self._stream, self._accept = stream, accept
        self._connections: dict[int, tuple[_Connection, asyncio.Task[None]]] = {}
        self._said = BoundedOutput(2000)
        self._reader: asyncio.Task[None] | None = None

    async def open(self) -> int:
        frames = self._frames()
        async for _, port, _ in frames:
            self._reader = asyncio.create_task(self._dispatch(frames))
            return port
        raise Fault(Party.SANDBOX, f"No port could be opened in the sandbox. {self._said.text()}")

    def close(self) -> None:
        if self._reader:
            self._reader.cancel()
        self._stream.close()

    async def _frames(self) -> AsyncIterator[tuple[int, int, bytes]]:
        held = bytearray()
        while piece := await self._stream.read():
            (held.extend if piece[0] == 1 else self._said)(piece[1])
            while len(held) >= _HEADER.size:
                kind, number, size = _HEADER.unpack_from(held)
                if len(held) < (end := _HEADER.size + size):
                    break
                yield kind, number, bytes(held[_HEADER.size : end])
                del held[:end]

    async def _dispatch(self, frames: AsyncIterator[tuple[int, int, bytes]]) -> None:
        try:
            async for kind, number, data in frames:
                if kind == _Kind.OPENED:
                    connection = _Connection()
                    serving = asyncio.create_task(self._serve(number, connection))
                    self._connections[number] = (connection, serving)
                elif number in self._connections:
                    connection, serving = self._connections[number]
                    if kind == _Kind.DATA:
                        connection.received.put_nowait(data)
                    elif kind == _Kind.TAKEN:
                        connection.taken.set()
                    else:
                        serving.cancel()
                        del self._connections[number]
        finally:
            for _, serving in self._connections.values():
                serving.cancel()

    async def _serve(self, number: int, connection: _Connection) -> None:
        """Through a pair of sockets, so that the protocol has a transport with nothing missing."""
        loop = asyncio.get_running_loop()

        def send(kind: _Kind, data: bytes = b"") -> None:
            self._stream.write(_HEADER.pack(kind, number, len(data)) + data)

        async def inward() -> None:
            while data := await connection.received.get():
                await loop.sock_sendall(near, data)
                send(_Kind.TAKEN)
            near.shutdown(socket.SHUT_WR)

        async def outward() -> None:
            with suppress(ConnectionResetError):
                while data := await loop.sock_recv(near, _PIECE):
                    connection.taken.clear()
                    send(_Kind.DATA, data)
                    await connection.taken.wait()
            send(_Kind.DATA)

        try:
            near, far = socket.socketpair()
            with near:
                near.setblocking(False)
                await loop.connect_accepted_socket(self._accept, far)
                # Both run to their end: a reply must arrive even if the request was not all read.
                if any(await asyncio.gather(inward(), outward(), return_exceptions=True)):
                    send(_Kind.BROKEN)
        except OSError:
            send(_Kind.BROKEN)
        finally:
            self._connections.pop(number, None)
