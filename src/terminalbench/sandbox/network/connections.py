"""Opening an admitted TCP connection, directly or through the machine's proxy, and carrying it."""

import asyncio
import base64
import re
import socket
import struct
from asyncio import StreamReader, StreamWriter
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import SplitResult, unquote

from terminalbench.sandbox.network.admission import Admission, Route
from terminalbench.sandbox.network.server_names import NameReader, Unnamed
from terminalbench.sandbox.protocol import RefusedConnection

PIECE = 2**20

_END_OF_HEAD = b"\r\n\r\n"
_REQUEST_LINE = re.compile(rb"([A-Z-]+) (\S+) (HTTP/1\.[01])\r\n")
_TARGET = re.compile(rb"(?:http://)?(\[[\da-fA-F:.]+\]|[\w.-]+)(?::(\d{1,5}))?(?:[/?].*)?")
_CONNECTION = re.compile(rb"(?im)^(?:proxy-)?connection:.*\n")
_BROKEN = (OSError, EOFError, asyncio.LimitOverrunError, Unnamed)


class Reader(StreamReader):
    """Gives what arrived before a reset, which its base class would drop."""

    def __init__(self) -> None:
        super().__init__(PIECE)
        self.was_reset = False

    def set_exception(self, _: BaseException) -> None:
        self.was_reset = True
        self.feed_eof()


class Ends(NamedTuple):
    reader: Reader
    writer: StreamWriter
    on_reset: Callable[[], None] | None = None
    """For a connection that is no TCP socket of this machine's."""

    def reset(self) -> None:
        """So that the peer does not take a broken stream for a whole one."""
        if self.on_reset:
            self.on_reset()
        elif not self.writer.is_closing():
            at_once = struct.pack("ii", 1, 0)
            self.writer.get_extra_info("socket").setsockopt(
                socket.SOL_SOCKET, socket.SO_LINGER, at_once
            )
        self.writer.transport.abort()


async def _connect(host: str, port: int) -> Ends:
    loop, reader = asyncio.get_running_loop(), Reader()
    protocol = asyncio.StreamReaderProtocol(reader)
    transport, _ = await loop.create_connection(lambda: protocol, host, port)
    return Ends(reader, StreamWriter(transport, protocol, reader, loop))


async def open_route(route: Route) -> Ends:
    """Raises OSError."""
    if proxy := route.proxy:
        reader, writer, _ = ends = await _connect(proxy.hostname or "", proxy.port or 80)
        if route.port == 80:  # Most proxies take only requests for that port.
            return ends
        try:
            target = _authority(route)
            writer.write(
                b"CONNECT %b HTTP/1.1\r\nHost: %b\r\n%b\r\n" % (target, target, _login(proxy))
            )
            if not re.match(rb"HTTP/\S+ 2", await reader.readuntil(_END_OF_HEAD)):
                raise ConnectionRefusedError
        except BaseException as error:
            writer.close()
            if isinstance(error, _BROKEN):
                raise ConnectionRefusedError from None
            raise
        return ends
    for address in route.addresses:
        with suppress(OSError):
            return await _connect(str(address), route.port)
    raise ConnectionRefusedError


async def carry(inside: Ends, outside: Ends, route: Route, admission: Admission) -> None:
    """Until both directions have ended. If either breaks, both connections are reset."""

    def check(name: str) -> None:
        if not (admission.allows(name) or name.strip("[]") in map(str, route.addresses)):
            admission.refuse(RefusedConnection(re.sub(r"[^\w.:-]", "?", name[:253]), route.port))
            raise Unnamed

    async def outward() -> None:
        review = NameReader(check).feed if route.checks_names else None
        if route.is_proxy or (route.proxy and route.port == 80):
            head = await inside.reader.readuntil(_END_OF_HEAD)
            outside.writer.write(
                await _for_proxy(review(head) if review else head, route, admission)
            )
        await _pour(inside.reader, outside.writer, review)

    directions = [
        asyncio.create_task(work) for work in (outward(), _pour(outside.reader, inside.writer))
    ]
    try:
        await asyncio.gather(*directions)
        for ends in (inside, outside):
            ends.writer.close()
            await ends.writer.wait_closed()
    except _BROKEN:
        if outside.writer.is_closing():  # A server may say why before it resets.
            await asyncio.wait(directions, timeout=1)
    finally:
        for direction in directions:
            direction.cancel()
            direction.add_done_callback(lambda done: done.cancelled() or done.exception())
        for ends in (inside, outside):
            if not ends.writer.is_closing():
                ends.reset()


async def _pour(
    reader: Reader, writer: StreamWriter, review: Callable[[bytes], bytes] | None = None
) -> None:
    while data := await reader.read(PIECE):
        if writer.is_closing():
            raise ConnectionResetError
        writer.write(review(data) if review else data)
        await writer.drain()
    if reader.was_reset:
        raise ConnectionResetError
    if not writer.is_closing():
        writer.write_eof()


async def _for_proxy(head: bytes, route: Route, admission: Admission) -> bytes:
    """A request as a proxy takes it. It is the connection's last, so that no other goes unread."""
    if not (line := _REQUEST_LINE.match(head)):
        raise Unnamed
    method, target, version = line.groups()
    added = b"" if method == b"CONNECT" else b"Connection: close\r\n"
    if route.proxy and target.startswith(b"/"):
        target, added = b"http://" + _authority(route) + target, added + _login(route.proxy)
    else:
        named = _TARGET.fullmatch(target)
        host = named[1].decode().lower().removesuffix(".") if named else ""
        if not (named and await admission.route_by_name(host, int(named[2] or 80))):
            raise Unnamed
    return b"%b %b %b\r\n%b%b" % (
        method,
        target,
        version,
        added,
        _CONNECTION.sub(b"", head[line.end() :]),
    )


def _authority(route: Route) -> bytes:
    return (f"[{route.host}]" if ":" in route.host else route.host).encode() + b":%d" % route.port


def _login(proxy: SplitResult) -> bytes:
    if proxy.username is None:
        return b""
    pair = f"{unquote(proxy.username)}:{unquote(proxy.password or '')}".encode()
    return b"Proxy-Authorization: Basic %b\r\n" % base64.b64encode(pair)
