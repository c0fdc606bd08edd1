"""Reading the host that a client names, from TLS's first message or from plain HTTP requests."""

import re
import ssl
from collections.abc import Callable

_MAX_HELD = 2**16
_HANDSHAKE = b"\x16\x03"
_REQUEST = re.compile(rb"[\r\n]*[A-Za-z-]{1,20} ")
_NAMED = re.compile(
    rb"(?im)^(?:host[ \t]*:[ \t]*|[a-z-]+ +\w+://(?:[^/@\s]*@)?)(\[[^\]]*\]|[^:/\s]*)"
)


class Unnamed(Exception):
    """The client began to name a host, in a way that cannot be read."""


class NameReader:
    """Takes what a client sends, and holds back any part that names a host until that is whole."""

    def __init__(self, found: Callable[[str], None]) -> None:
        """`found` gets each name before its bytes are released, and may raise."""
        self._found = found
        self._held = b""
        self._step: Callable[[bytes], bytes] = self._begin

    def feed(self, data: bytes) -> bytes:
        """What may be passed on now."""
        released = self._step(data)
        if len(self._held) > _MAX_HELD:
            raise Unnamed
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
            raise Unnamed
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
