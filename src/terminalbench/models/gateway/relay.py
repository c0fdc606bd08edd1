"""This passes one reply on to a program while it comes, as it is or translated."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress

from aiohttp import web

from terminalbench.core.json_type import Json
from terminalbench.models.endpoint import ModelEndpoint
from terminalbench.models.failures import Cause, Failure
from terminalbench.models.gateway.chat import ChatReader, ChatWriter
from terminalbench.models.gateway.messages import MessagesReader, MessagesWriter
from terminalbench.models.gateway.responses import ResponsesReader, ResponsesWriter
from terminalbench.models.gateway.translation import ReplyWriter, RequestReader
from terminalbench.models.model import Reply
from terminalbench.models.providers import ApiProtocol
from terminalbench.models.wire.chat import OPENING_TAG
from terminalbench.models.wire.dialect import Assembly, Piece

SIDES: Mapping[ApiProtocol, tuple[type[RequestReader], type[ReplyWriter]]] = {
    "openai-chat": (ChatReader, ChatWriter),
    "openai-responses": (ResponsesReader, ResponsesWriter),
    "anthropic": (MessagesReader, MessagesWriter),
}

_LONGEST_QUIET = 15
"""Seconds for which a program hears nothing of a stream that is alive."""
_EVENTS = "text/event-stream"
_HEADERS = ("content-type", "request-id", "x-request-id", "openai-model", "x-reasoning-included")


class Relay:
    """This is the response to one request of a program.

    It holds a stream back until the model has written something, so that an early failure can be
    tried again unseen. It holds the end back too, until the reply is on record.
    """

    def __init__(
        self,
        request: web.BaseRequest,
        protocol: ApiProtocol,
        reader: RequestReader,
        endpoint: ModelEndpoint,
        *,
        hide_usage: bool,
        cut_off: Callable[[Reply], None],
        has_provoked: Callable[[Failure], bool],
    ) -> None:
        self._request, self._protocol, self._reader = request, protocol, reader
        self._endpoint, self._hide_usage = endpoint, hide_usage
        self.cut_off, self.has_provoked = cut_off, has_provoked
        self._sink: web.StreamResponse | None = None
        self.expect(protocol, {})

    @property
    def has_begun(self) -> bool:
        return self._sink is not None

    def expect(self, protocol: ApiProtocol | None, headers: Mapping[str, str]) -> None:
        self.is_translating = protocol != self._protocol
        self._headers = {
            name.lower(): value
            for name, value in headers.items()
            if name.lower() in _HEADERS or name.lower().startswith("x-codex-")
        }
        self._writer = SIDES[self._protocol][1](self._reader, self._endpoint.settings.name)
        self._opening = list(self._writer.begin())
        self._held = bytearray()
        self._whole: bytes | None = None
        self._first_words: str | None = ""
        self._flushed = time.monotonic()

    async def receive(self, events: Sequence[tuple[bytes, Json]], assembly: Assembly) -> None:
        is_due = time.monotonic() - self._flushed > _LONGEST_QUIET
        if not self.is_translating:
            self._held += b"".join(raw for raw, event in events if self._is_shown(event))
            is_due |= assembly.characters > 0 or self.has_begun
        elif self._reader.body.get("stream"):
            said = [e for piece in self._streamed(assembly.pieces) for e in self._writer.add(piece)]
            if is_due := is_due or bool(said):
                self._hold(said or [self._writer.keep_alive()])
        else:
            return
        if is_due and not assembly.complete:
            await self._flush()

    def receive_whole(self, content: bytes) -> None:
        self._whole = content

    async def finish(self, reply: Reply) -> web.StreamResponse:
        if self.is_translating:
            ending = list(self._writer.end(reply))
            if not self._reader.body.get("stream"):
                return web.json_response(self._endpoint.redactor.data(self._writer.body))
            self._hold(ending, is_last=True)
        elif self._whole is not None:
            return web.Response(body=self._whole, headers=self._headers)
        return await self._end()

    async def fail(self, failure: Failure, *, is_translated: bool) -> web.StreamResponse:
        """A full context is put in the words of the protocol's maker, which agents look for."""
        status, body = _error_for(failure, self._protocol)
        # Codex knows a full context only from a stream.
        is_codex = "originator" in self._request.headers and self._protocol == "openai-responses"
        if self.has_begun or (is_codex and failure.cause is Cause.OVERFLOW):
            if failure.cause.passes:  # Every client takes a broken connection for what it is.
                return self.hang_up()
            if not self.has_begun:
                self.expect(self._protocol, {})
            elif not self.is_translating:
                self._opening = []
            self._hold([self._writer.failure(body)])
            return await self._end()
        is_worded = (
            failure.cause is not Cause.OVERFLOW
            or _OVERFLOW_WORDS[self._protocol] in failure.content
        )
        if failure.status >= 400 and is_worded and not is_translated:
            status, content = failure.status, failure.content
            return web.Response(status=status, body=content, content_type="application/json")
        return web.json_response(body, status=status)

    def hang_up(self) -> web.StreamResponse:
        if self._request.transport:
            self._request.transport.close()
        return self._sink or web.Response()

    def _streamed(self, pieces: Iterable[Piece]) -> Iterable[Piece]:
        """Text that opens with inline thoughts waits for the end, where the two are told apart."""
        for kind, words in pieces:
            if kind == "text" and self._first_words is not None:
                if self._first_words.lstrip().startswith(OPENING_TAG):
                    continue
                words = self._first_words = self._first_words + words
                if OPENING_TAG.startswith(words.lstrip()[: len(OPENING_TAG)]):
                    continue
                self._first_words = None
            yield kind, words

    def _is_shown(self, event: Json) -> bool:
        return not (self._hide_usage and "usage" in event and event.get("choices") == [])

    def _hold(self, events: Iterable[Json], *, is_last: bool = False) -> None:
        shown, self._opening = [*self._opening, *filter(self._is_shown, events)], []
        self._held += self._writer.encode(shown, is_last=is_last)

    async def _flush(self) -> None:
        if self._sink is None:
            self._sink = web.StreamResponse(headers=self._headers | {"content-type": _EVENTS})
            await self._sink.prepare(self._request)
        content, self._held, self._flushed = bytes(self._held), bytearray(), time.monotonic()
        await self._sink.write(self._endpoint.redactor.content(content))

    async def _end(self) -> web.StreamResponse:
        with suppress(ConnectionError):
            await self._flush()
        assert self._sink is not None
        return self._sink


_OVERFLOW_WORDS: Mapping[ApiProtocol, bytes] = {
    "openai-chat": b"context_length_exceeded",
    "openai-responses": b"context_length_exceeded",
    "anthropic": b"prompt is too long",
}


def _error_for(failure: Failure, protocol: ApiProtocol) -> tuple[int, Json]:
    message, code = f"The model's server {failure.detail}.", None
    status = failure.status if failure.status >= 400 else 400
    if failure.cause is Cause.OVERFLOW:
        status, code = 400, "context_length_exceeded"
        opening = (
            "prompt is too long"
            if protocol == "anthropic"
            else "The maximum context length is exceeded"
        )
        message = f"{opening}. {message}"
    elif failure.cause is Cause.REFUSAL:
        status, code = 400, "invalid_prompt"
    elif (failure.cause.passes or failure.cause is Cause.GARBLED) and status == 400:
        status = 502
    return status, error_body(status, message, code)


def error_body(status: int, message: str, code: str | None = None) -> Json:
    """Write an error in a shape that the clients of all three protocols read."""
    kinds = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}
    kind = kinds.get(status, "api_error" if status >= 500 else "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message, "code": code}}
