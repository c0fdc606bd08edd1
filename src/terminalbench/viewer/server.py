"""This serves the page and its documents on loopback. No request ever names a file."""

import fcntl
import json
import os
import secrets
import threading
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from terminalbench.core.errors import UsageError
from terminalbench.core.paths import cache_dir
from terminalbench.viewer.catalogue import Catalogue
from terminalbench.viewer.html import page

_NAMES = ("127.0.0.1", "localhost")
_REFUSAL = "Open the whole address that `tbench view` printed."


class Viewer(ThreadingHTTPServer):
    """This is the HTTP server of `tbench view`."""

    def __init__(self, catalogue: Catalogue, port: int) -> None:
        super().__init__((_NAMES[0], port), _Handler)
        self.catalogue, self.page, self.reading = catalogue, page(), threading.Lock()
        # In the path and not in a cookie, which a browser would send to every port of this host.
        self.token, self.ticket = _token(), secrets.token_hex(16)
        self._origin = f"http://{_NAMES[0]}:{self.server_port}"
        self.url = f"{self._origin}/{self.token}/"

    @property
    def launch_url(self) -> str:
        """It leads to `url` once. Every user can read the command line that starts a browser."""
        return f"{self._origin}/{self.ticket}/"


def _token() -> str:
    """It is kept in a private file where that is possible, so that links outlast a restart."""
    fresh, path = secrets.token_hex(16), cache_dir() / f"viewer-token-{os.getuid()}"
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "r+b") as file:
            if (found := os.fstat(file.fileno())).st_uid != os.getuid() or found.st_mode & 0o077:
                return fresh
            fcntl.flock(file, fcntl.LOCK_EX)
            if (kept := file.read(len(fresh))).isalnum() and len(kept) == len(fresh):
                return kept.decode()
            file.seek(0)
            file.write(fresh.encode())
    return fresh


class _Handler(BaseHTTPRequestHandler):
    """This answers one request of the page."""

    server: Viewer

    def do_GET(self) -> None:
        address = urlsplit(self.path)
        server, (first, slash, rest) = self.server, address.path[1:].partition("/")
        has_token, has_ticket = (
            secrets.compare_digest(first.encode(), one.encode())
            for one in (server.token, server.ticket)
        )
        # Another site could otherwise point its own name at us.
        is_ours = self.headers.get("Host", "").partition(":")[0] in _NAMES
        if not (is_ours and (has_token or has_ticket)):
            self._send(HTTPStatus.FORBIDDEN, "text/plain", _REFUSAL)
        elif has_ticket or not slash:
            if has_ticket:
                server.ticket = secrets.token_hex(16)
            self._send(HTTPStatus.SEE_OTHER, "text/plain", "", Location=f"/{server.token}/")
        elif not rest:
            self._send(HTTPStatus.OK, "text/html", server.page)
        elif rest == "document":
            self._send_document([value for _, value in parse_qsl(address.query)])
        else:
            self._send(HTTPStatus.NOT_FOUND, "text/plain", "There is no such page.")

    def log_message(self, format: str, *args: object) -> None:
        pass

    def _send_document(self, request: list[str]) -> None:
        try:
            with self.server.reading:
                document = self.server.catalogue.document(*request)
        except (UsageError, OSError, LookupError, TypeError, ValueError) as error:
            said = f"A file of this run cannot be read: {error!r}"
            self._send(HTTPStatus.INTERNAL_SERVER_ERROR, "text/plain", said)
        else:
            self._send(HTTPStatus.OK, "application/json", json.dumps(document))

    def _send(self, status: HTTPStatus, kind: str, text: str, **headers: str) -> None:
        body = text.encode(errors="replace")
        self.send_response(status)
        for name, value in {
            "Content-Type": f"{kind}; charset=utf-8",
            "Content-Length": str(len(body)),
            "Cache-Control": "no-store",
            "X-Content-Type-Options": "nosniff",
            "X-Frame-Options": "DENY",
            "Referrer-Policy": "no-referrer",
            **headers,
        }.items():
            self.send_header(name, value)
        with suppress(ConnectionError):
            self.end_headers()
            self.wfile.write(body)
