"""The router opens an admitted TCP connection, directly or by proxy, and carries its data.

Under an allow-list it also checks the host that the client names, in TLS's first message or in
plain HTTP requests.
"""

import asyncio
import base64
import re
import socket
import ssl
import struct
from asyncio import StreamReader, StreamWriter
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import SplitResult, unquote

from terminalbench.sandbox.network.admission import Admission, Route
from terminalbench.sandbox.protocol import RefusedConnection

PIECE = 2**20

_END_OF_HEAD = b"\r\n\r\n"
_REQUEST_LINE = re.compile(rb"([A-Z-]+) (\S+) (HTTP/1\.[01])\r\n")
_TARGET = re.compile(rb"(?:http://)?(\[[\da-fA-F:.]+\]|[\w.-]+)(?::(\d{1,5}))?(?:[/?].*)?")
_CONNECTION = re.compile(rb"(?im)^(?:proxy-)?connection:.*\n")

_MAX_HELD = 2**16
_HANDSHAKE = b"\x16\x03"
_REQUEST = re.compile(rb"[\r\n]*[A-Za-z-]{1,20} ")
_NAMED = re.compile(
    rb"(?im)^(?:host[ \t]*:[ \t]*|[a-z-]+ +\w+://(?:[^/@\s]*@)?)(\[[^\]]*\]|[^:/\s]*)"
)


class BadServerName(Exception):
    """The client named a host that is not allowed, or in a way that cannot be read."""


_BROKEN = (OSError, EOFError, asyncio.LimitOverrunError, BadServerName)


class NameReader:
    """This reader holds back any part of a client's data that names a host until that is whole."""

    def __init__(self, found: Callable[[str], None]) -> None:
        """`found` gets each name before its bytes are released, and may raise."""
        self._found = found
        self._held = b""
        self._step: Callable[[bytes], bytes] = self._begin

    def feed(self, data: bytes) -> bytes:
        """Take more data, and return what may be passed on now."""
        released = self._step(data)
        if len(self._held) > _MAX_HELD:
            raise BadServerName
        return released

    def _begin(self, data: bytes) -> bytes:
        self._held += data
        if self._held == _HANDSHAKE[:1]:
            return b""
        data, self._held = self._held, b""
        self._step = self._tls if data.startswith(_HANDSHAKE) else self._http
        return self._step(data)

    def _tls(self, data: bytes) -> bytes:
        self._held += data
        names: list[str | None] = []
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.sni_callback = lambda _socket, name, _context: names.append(name)
        (incoming := ssl.MemoryBIO()).write(self._held)
        try:  # With no certificate, this gets as far as the name and no further.
            context.wrap_bio(incoming, ssl.MemoryBIO(), server_side=True).do_handshake()
        except ssl.SSLError as error:
            if not names and isinstance(error, ssl.SSLWantReadError):
                return b""
        if not names:
            raise BadServerName
        if names[0]:
            self._found(names[0].lower().removesuffix("."))
        data, self._held, self._step = self._held, b"", bytes
        return data

    def _http(self, data: bytes) -> bytes:
        """A line is read when it ends, which is before a server can act on it."""
        lines, newline, rest = (self._held + data).rpartition(b"\n")
        for name in _NAMED.findall(lines + newline):
            self._found(name.decode("ascii", "replace").lower().removesuffix("."))
        # Of a long line that is no header, such as a body, nothing more is needed.
        is_needed = (
            len(rest) < _MAX_HELD // 2 or rest[:4].lower() == b"host" or _REQUEST.match(rest)
        )
        self._held = rest if is_needed else b"."
        return data


class DrainingReader(StreamReader):
    """This reader gives what arrived before a reset, which its base class would drop."""

    def __init__(self) -> None:
        super().__init__(PIECE)
        self.was_reset = False

    def set_exception(self, _: BaseException) -> None:
        self.was_reset = True
        self.feed_eof()


class StreamPair(NamedTuple):
    """These are the reader and the writer of one connection."""

    reader: DrainingReader
    writer: StreamWriter
    on_reset: Callable[[], None] | None = None
    """For a connection that is no TCP socket of this machine's."""

    def reset(self) -> None:
        """Reset the connection, so that the peer does not take a broken stream as whole."""
        if self.on_reset:
            self.on_reset()
        elif not self.writer.is_closing():
            at_once = struct.pack("ii", 1, 0)
            self.writer.get_extra_info("socket").setsockopt(
                socket.SOL_SOCKET, socket.SO_LINGER, at_once
            )
        self.writer.transport.abort()


async def _connect(host: str, port: int) -> StreamPair:
    loop, reader = asyncio.get_running_loop(), DrainingReader()
    protocol = asyncio.StreamReaderProtocol(reader)
    transport, _ = await loop.create_connection(lambda: protocol, host, port)
    return StreamPair(reader, StreamWriter(transport, protocol, reader, loop))


async def open_route(route: Route) -> StreamPair:
    """Connect along the route, or raise OSError."""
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


async def carry(
    inside: StreamPair, outside: StreamPair, route: Route, admission: Admission
) -> None:
    """Copy data until both directions have ended. If either breaks, reset both connections."""

    def check(name: str) -> None:
        if not (admission.allows(name) or name.strip("[]") in map(str, route.addresses)):
            admission.refuse(RefusedConnection(re.sub(r"[^\w.:-]", "?", name[:253]), route.port))
            raise BadServerName

    async def outward() -> None:
        review = NameReader(check).feed if route.checks_names else None
        if route.is_proxy or (route.proxy and route.port == 80):
            head = await inside.reader.readuntil(_END_OF_HEAD)
            outside.writer.write(
                await _for_proxy(review(head) if review else head, route, admission)
            )
        await _pump(inside.reader, outside.writer, review)

    directions = [
        asyncio.create_task(work) for work in (outward(), _pump(outside.reader, inside.writer))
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


async def _pump(
    reader: DrainingReader, writer: StreamWriter, review: Callable[[bytes], bytes] | None = None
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
        raise BadServerName
    method, target, version = line.groups()
    added = b"" if method == b"CONNECT" else b"Connection: close\r\n"
    if route.proxy and target.startswith(b"/"):
        target, added = b"http://" + _authority(route) + target, added + _login(route.proxy)
    else:
        named = _TARGET.fullmatch(target)
        host = named[1].decode().lower().removesuffix(".") if named else ""
        if not (named and await admission.route_by_name(host, int(named[2] or 80))):
            raise BadServerName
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
