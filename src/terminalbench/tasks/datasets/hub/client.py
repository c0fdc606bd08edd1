"""This module sends requests to the hub, which is PostgREST and Supabase's file storage."""

import io
import json
import os
import re
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any
from urllib.parse import quote, urlencode, urlsplit

from terminalbench.core.errors import UsageError
from terminalbench.tasks.datasets.transfer import (
    SILENCE_TIMEOUT,
    TransferError,
    download,
    plain_line,
)
from terminalbench.tasks.walk import MAX_TREE_BYTES

URL_VARIABLE = "HARBOR_SUPABASE_URL"
LOGIN_VARIABLE = "HARBOR_API_KEY"
MAX_ROWS = 200_000

_DEFAULT_URL = "https://ofhuhcpkvzjlejydnvyd.supabase.co"
# Public: it names the service, and every client sends it.
_PUBLISHABLE_KEY = "sb_publishable_Z-vuQbpvpG-PStjbh4yE0Q_e-d3MTIH"
_KEY_VARIABLE = "HARBOR_SUPABASE_PUBLISHABLE_KEY"
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_PAGE = 1000
_MAX_ANSWER_BYTES = 16 << 20
_ANSWER_TIMEOUT, _ARCHIVE_TIMEOUT, _BRIEF_TIMEOUT = 120, 3600, 5
_BACK_OFF = (0.5, 2.0)
_TOKEN_MARGIN = 60


class HubError(UsageError):
    """The hub gave no usable answer, so a stored one may stand in."""


def hub_url() -> str:
    return (os.environ.get(URL_VARIABLE, "").strip() or _DEFAULT_URL).rstrip("/")


class HubClient:
    """This client only reads, and threads may share it. A `brief` one gives up at once."""

    def __init__(self, *, brief: bool = False) -> None:
        self.url = hub_url()
        self._key = os.environ.get(_KEY_VARIABLE, "").strip() or _PUBLISHABLE_KEY
        self._login = os.environ.get(LOGIN_VARIABLE, "").strip()
        self._silence = _BRIEF_TIMEOUT if brief else SILENCE_TIMEOUT
        self._back_off = () if brief else _BACK_OFF
        self._token, self._token_ends, self._token_lock = "", 0.0, threading.Lock()
        self._is_stopped = threading.Event()

    def rows(self, table: str, query: Mapping[str, object]) -> list[Any]:
        with self.reading():
            return [*self._json(f"rest/v1/{table}?{urlencode(query)}")]

    def all_rows(self, table: str, query: Mapping[str, object]) -> list[Any]:
        rows: list[Any] = []
        while len(rows) <= MAX_ROWS:
            rows += (page := self.rows(table, {**query, "offset": len(rows), "limit": _PAGE}))
            if len(page) < _PAGE:
                return rows
        raise HubError(f"The hub lists more than the limit of {MAX_ROWS:,} entries.")

    def call(self, function: str, arguments: Mapping[str, str]) -> Any:
        return self._json(f"rest/v1/rpc/{function}", arguments)

    def save(self, stored_at: str, file: Path) -> None:
        if {".", ".."} & {*stored_at.split("/")}:
            raise ValueError("a path that leads outside its storage")
        with file.open("wb") as stream:
            path = f"storage/v1/object/packages/{quote(stored_at.lstrip('/'))}"
            self._send(path, None, self._bearer(), stream, MAX_TREE_BYTES, _ARCHIVE_TIMEOUT)

    def stop(self) -> None:
        """Makes the requests of other threads fail."""
        self._is_stopped.set()

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Around code that takes an answer apart."""
        try:
            yield
        except (LookupError, TypeError, ValueError, AttributeError, RecursionError):
            raise HubError(
                f"{self.url} did not answer as Harbor's hub does. Check {URL_VARIABLE}, and "
                "whether a proxy is in the way."
            ) from None

    def _json(self, path: str, body: object = None, bearer: str | None = None) -> Any:
        answer = io.BytesIO()
        bearer = bearer or self._bearer()
        self._send(path, body, bearer, answer, _MAX_ANSWER_BYTES, _ANSWER_TIMEOUT)
        with self.reading():
            return json.loads(answer.getvalue())

    def _bearer(self) -> str:
        """A personal key is exchanged for a token, which lasts some minutes."""
        if not re.fullmatch(r"https?://[^/@?#\s\[\]]*(\[[\w:]+\](:\d+)?)?(/[^?#\s]*)?", self.url):
            raise HubError(
                f"{URL_VARIABLE} must be an http or https address with no login. Correct it."
            )
        if not self._login:
            return self._key
        if self.url.startswith("http:") and urlsplit(self.url).hostname not in _LOOPBACK:
            raise UsageError(
                f"{LOGIN_VARIABLE} is not sent to {self.url}, which is not encrypted. "
                f"Use https in {URL_VARIABLE}, or unset the key."
            )
        with self._token_lock, self.reading():
            if time.monotonic() >= self._token_ends:
                asked = {"api_key": self._login}
                granted = self._json("functions/v1/api-key-exchange", asked, self._key)
                self._token = granted["access_token"]
                lifetime = float(granted.get("expires_in") or 0)
                self._token_ends = time.monotonic() + lifetime - _TOKEN_MARGIN
            return self._token

    def _send(
        self, path: str, body: object, bearer: str, sink: IO[bytes], limit: int, seconds: float
    ) -> None:
        from urllib.request import Request

        content = None if body is None else json.dumps(body).encode()
        request = Request(f"{self.url}/{path}", content, {"Content-Type": "application/json"})
        # Files may be on another host, which must not get these.
        request.add_unredirected_header("apikey", self._key)
        request.add_unredirected_header("Authorization", f"Bearer {bearer}")
        for pause in (*self._back_off, None):
            sink.seek(0)
            sink.truncate()
            try:
                for chunk in download(request, limit=limit, seconds=seconds, silence=self._silence):
                    if self._is_stopped.is_set():
                        raise TransferError("it was interrupted", is_final=True)
                    sink.write(chunk)
                return
            except TransferError as error:
                if error.is_final or pause is None or self._is_stopped.wait(pause):
                    raise HubError(self._explained(error)) from None

    def _explained(self, error: TransferError) -> str:
        fix = "Check the network, and try again."
        if error.status in (401, 403):
            fix = f"Check {LOGIN_VARIABLE if self._login else _KEY_VARIABLE}."
        return f"The request to Harbor's hub at {self.url} failed: {plain_line(error)}. {fix}"
