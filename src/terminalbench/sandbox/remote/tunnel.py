"""A tunnel lets this process serve a port in a container, through scripts/tunnel.pl.

One stream carries every connection. A frame is its kind, a connection's number, a size, and that
much data. Empty data ends one direction. Neither side has more than a few of a connection's pieces
under way, so a slow reader holds up no other connection and fills nobody's memory.
"""

import asyncio
import socket
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import IntEnum
from ipaddress import ip_address

from terminalbench.core.errors import Fault, Party
from terminalbench.sandbox.commands import BoundedOutput
from terminalbench.sandbox.network import netlink
from terminalbench.sandbox.network.uplink import Uplink
from terminalbench.sandbox.remote.framing import read_frames, write_frame
from terminalbench.sandbox.remote.provider import Stream
from terminalbench.sandbox.toolkit import MOUNT, TOOLS
from terminalbench.tasks.network import NetworkPolicy

PROGRAM = TOOLS.program("perl", "-f", f"{MOUNT}/scripts/tunnel.pl")

_PIECE = 2**18
_PIECES_UNDER_WAY = 8


class _FrameKind(IntEnum):
    """A frame is of one of these kinds."""

    LISTENING = 0
    """Its number is the port."""
    OPENED = 1
    """For a router, its data is the port and the address that the connection was meant for."""
    DATA = 2
    TAKEN = 3
    BROKEN = 4
    NETLINK = 5
    """Its number is the protocol."""
    PACKET = 6


@dataclass
class _Channel:
    """A channel holds one connection's received pieces, and its room to send more."""

    received: asyncio.Queue[bytes] = field(default_factory=asyncio.Queue)
    room: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(_PIECES_UNDER_WAY))


class Tunnel:
    """This is our end of the tunnel, which gives each connection to an asyncio protocol."""

    def __init__(
        self, stream: Stream, accept: Callable[[bytes, Callable[[], None]], asyncio.Protocol]
    ) -> None:
        """`accept` gets the data of the frame that opens a connection, and a way to reset it."""
        self._stream, self._accept = stream, accept
        self._connections: dict[int, tuple[_Channel, asyncio.Task[None]]] = {}
        self._said = BoundedOutput(2000)
        self._reader: asyncio.Task[None] | None = None

    async def open(self) -> int:
        frames = read_frames(self._stream, self._said)
        async for _, port, _ in frames:
            self._reader = asyncio.create_task(self._dispatch(frames))
            return port
        raise Fault(Party.SANDBOX, f"No port could be opened in the sandbox. {self._said.text()}")

    @property
    def has_ended(self) -> bool:
        return bool(self._reader and self._reader.done())

    def close(self) -> None:
        if self._reader:
            self._reader.cancel()
        self._stream.close()

    def _send(self, kind: _FrameKind, number: int, data: bytes = b"") -> None:
        write_frame(self._stream, kind, number, data)

    def _netlink_received(self, datagram: bytes) -> None:
        """Only a router's script sends any."""

    async def _dispatch(self, frames: AsyncIterator[tuple[int, int, bytes]]) -> None:
        try:
            async for kind, number, data in frames:
                if kind == _FrameKind.NETLINK:
                    self._netlink_received(data)
                elif kind == _FrameKind.OPENED:
                    connection = _Channel()
                    serving = asyncio.create_task(self._serve(number, connection, data))
                    self._connections[number] = (connection, serving)
                elif number in self._connections:
                    connection, serving = self._connections[number]
                    if kind == _FrameKind.DATA:
                        connection.received.put_nowait(data)
                    elif kind == _FrameKind.TAKEN:
                        connection.room.release()
                    else:
                        serving.cancel()
                        del self._connections[number]
        finally:
            for _, serving in self._connections.values():
                serving.cancel()

    async def _serve(self, number: int, connection: _Channel, opening: bytes) -> None:
        """Serve a connection through a socket pair, so that its protocol gets a real transport."""
        loop, is_reset = asyncio.get_running_loop(), asyncio.Event()

        def send(kind: _FrameKind, data: bytes = b"") -> None:
            self._send(kind, number, data)

        async def inward() -> None:
            while data := await connection.received.get():
                await loop.sock_sendall(near, data)
                send(_FrameKind.TAKEN)
            near.shutdown(socket.SHUT_WR)

        async def outward() -> None:
            with suppress(ConnectionResetError):
                while data := await loop.sock_recv(near, _PIECE):
                    await connection.room.acquire()
                    send(_FrameKind.DATA, data)
            send(_FrameKind.BROKEN if is_reset.is_set() else _FrameKind.DATA)
            if is_reset.is_set():
                connection.received.put_nowait(b"")

        try:
            near, far = socket.socketpair()
            with near:
                near.setblocking(False)
                await loop.connect_accepted_socket(lambda: self._accept(opening, is_reset.set), far)
                # Both run to their end: a reply must arrive even if the request was not all read.
                if any(await asyncio.gather(inward(), outward(), return_exceptions=True)):
                    send(_FrameKind.BROKEN)
        except OSError:
            send(_FrameKind.BROKEN)
        finally:
            self._connections.pop(number, None)


class RouterTunnel(Tunnel):
    """This tunnel carries a namespace's queued packets and redirected connections to a router."""

    def __init__(self, stream: Stream, uplink: Uplink, policy: NetworkPolicy) -> None:
        from terminalbench.sandbox.network.router import Router

        def sender(kind: _FrameKind) -> Callable[[bytes], None]:
            return lambda data: self._send(kind, netlink.FILTER, data)

        def accept(opening: bytes, reset: Callable[[], None]) -> asyncio.Protocol:
            return self.router.accept(ip_address(opening[2:]), int.from_bytes(opening[:2]), reset)

        super().__init__(stream, accept)
        self.router = Router(uplink, policy, sender(_FrameKind.NETLINK), sender(_FrameKind.PACKET))

    @staticmethod
    def arguments(steps: Sequence[netlink.NetlinkStep]) -> list[str]:
        """The arguments that make the script serve a router."""
        return [
            str(netlink.PORT),
            *(
                ",".join(
                    [f"{step.protocol},{step.is_optional:d}", *map(bytes.hex, step.alternatives)]
                )
                for step in steps
            ),
        ]

    def switch_device(self, *, up: bool) -> None:
        self._send(_FrameKind.NETLINK, netlink.ROUTING, netlink.switch_device(up=up))

    def close(self) -> None:
        self.router.close()
        super().close()

    def _netlink_received(self, datagram: bytes) -> None:
        self.router.queued(datagram)
