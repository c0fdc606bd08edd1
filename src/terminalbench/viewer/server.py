"""This serves the page and its documents on loopback. No request ever names a file."""

import json
import threading
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from terminalbench.core.errors import UsageError
from terminalbench.viewer.catalogue import Catalogue
from terminalbench.viewer.html import page

_NAMES = ("127.0.0.1", "localhost")


class Viewer(ThreadingHTTPServer):
    """This is the HTTP server of `tbench view`."""

    def __init__(self, catalogue: Catalogue, port: int) -> None:
        super().__init__((_NAMES[0], port), _Handler)
        self.catalogue, self.page, self.reading = catalogue, page(), threading.Lock()
        self.url = f"http://{_NAMES[0]}:{self.server_port}/"


class _Handler(BaseHTTPRequestHandler):
    """This answers one request of the page."""

    server: Viewer

    def do_GET(self) -> None:
        address = urlsplit(self.path)
        # Another site could otherwise point its own name at us, and read the results.
        if self.headers.get("Host", "").partition(":")[0] not in _NAMES:
            self._send(HTTPStatus.FORBIDDEN, "text/plain", f"Open {self.server.url}")
        elif address.path == "/":
            self._send(HTTPStatus.OK, "text/html", self.server.page)
        elif address.path == "/document":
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

    def _send(self, status: HTTPStatus, kind: str, text: str) -> None:
        body = text.encode(errors="replace")
        self.send_response(status)
        for name, value in {
            "Content-Type": f"{kind}; charset=utf-8",
            "Content-Length": str(len(body)),
            "Cache-Control": "no-store",
            "X-Content-Type-Options": "nosniff",
            "X-Frame-Options": "DENY",
        }.items():
            self.send_header(name, value)
        with suppress(ConnectionError):
            self.end_headers()
            self.wfile.write(body)
