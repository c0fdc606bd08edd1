"""This reads the reply to one try, judges it, and counts its cost while it comes."""

import asyncio
import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace

import aiohttp

from terminalbench.core.timers import running_time
from terminalbench.models.endpoint import ModelEndpoint
from terminalbench.models.failures import Cause, Failure, finish_cause
from terminalbench.models.model import Reply
from terminalbench.models.providers import ApiProtocol
from terminalbench.models.request import Listener
from terminalbench.models.usage import Tokens, Usage
from terminalbench.models.wire import DIALECTS
from terminalbench.models.wire.dialect import Answer, error_in, load

MAX_STREAM_BYTES = 128 * 2**20
MAX_TEXT_CHARACTERS = 1_000_000
"""About twice the longest answer that any model may give. The rest counts as cut off."""
CHARACTERS_A_TOKEN = 4

_CHARACTERS_BETWEEN_CHECKS = 200
_LONGEST_DOUBT = 600
"""Seconds after which pings are taken for a model at work."""
_WAIT_FOR_END, _WAIT_AFTER_HANG_UP = 10, 2
"""Seconds that we wait for the counts, which come last."""


class Reception:
    """This is one try at one request."""

    def __init__(
        self,
        endpoint: ModelEndpoint,
        protocol: ApiProtocol,
        listener: Listener | None,
        on_alive: Callable[[], None] | None,
        on_cost: Callable[[float], None] | None,
    ) -> None:
        """`on_cost` is told the least that the reply has cost so far, and raises at a limit."""
        self._endpoint, self._protocol, self._listener = endpoint, protocol, listener
        self._on_alive, self._on_cost = on_alive, on_cost
        self._dialect = DIALECTS[protocol]
        self._assembly = self._dialect.assembly()
        self._prompt_guess = 0

    async def run(
        self, path: str, headers: Mapping[str, str], body: bytes, *, is_reply: bool
    ) -> Reply | None:
        """Raises `Failure`. None if the agent hung up first: `unfinished` then has the rest."""
        self._prompt_guess = len(body) // CHARACTERS_A_TOKEN
        response = await self._endpoint.post(path, headers, body)
        try:
            if self._listener:
                self._listener.expect(self._protocol, response.headers)
            if response.content_type == "text/event-stream":
                return await self._stream(response)
            return self._whole(await self._endpoint.read(response), response.headers, is_reply)
        except (aiohttp.ClientError, TimeoutError) as error:
            raise self._endpoint.breakage(error) from None
        finally:
            response.release()  # Before its end, this hangs up, which stops the model.

    def unfinished(self) -> Reply | None:
        """What has come of a stream that we left, with estimated counts."""
        if not self._assembly.characters:
            return None
        answer = Answer()
        with suppress(ValueError):
            answer = self._dialect.read(self._assembly.body())
        if self._assembly.complete:
            return self._priced(answer)
        known = answer.tokens or Tokens(self._prompt_guess, 0)
        completion = self._assembly.characters // CHARACTERS_A_TOKEN
        return self._priced(replace(answer, tokens=replace(known, completion=completion)))

    def _whole(self, content: bytes, headers: Mapping[str, str], is_reply: bool) -> Reply:
        reply = Reply("", Usage())
        try:
            body = load(content)
            if error := error_in(body):
                raise self._endpoint.failure(200, json.dumps(error).encode(), headers)
            if is_reply:
                reply = self._judged(self._dialect.read(body))
        except (ValueError, RecursionError):
            said = self._endpoint.quote(content)
            raise Failure(Cause.TRANSIENT, f"sent something that is not a reply: {said}") from None
        if self._listener:
            self._listener.receive_whole(self._endpoint.redactor.content(content))
        return reply

    async def _stream(self, response: aiohttp.ClientResponse) -> Reply | None:
        assembly, patience = self._assembly, asyncio.timeout(None)
        try:
            async with patience:
                await self._follow(response, patience)
        except (aiohttp.ClientError, TimeoutError):
            if patience.expired() and not assembly.complete:
                return None
            if not assembly.complete:
                raise
        if not assembly.complete:
            raise Failure(Cause.TRANSIENT, "ended a stream before the reply was whole")
        try:
            return self._judged(self._dialect.read(assembly.body()))
        except ValueError:
            raise Failure(Cause.TRANSIENT, "streamed something that is not a reply") from None

    async def _follow(self, response: aiohttp.ClientResponse, patience: asyncio.Timeout) -> None:
        assembly, size, checked, data = self._assembly, 0, 0, b"."
        is_heard, began = True, running_time()
        while data:
            data = await response.content.readany()
            if (size := size + len(data)) > MAX_STREAM_BYTES:
                raise Failure(Cause.TRANSIENT, f"streamed over {size >> 20} MiB")
            events = assembly.events(data)
            if assembly.error:
                error = json.dumps(assembly.error).encode()
                raise self._endpoint.failure(200, error, response.headers)
            _refuse_failed(assembly.finish_reason)
            # A provider sends pings while a request is stuck, but also while its model thinks.
            has_news = any(event and event.get("type") != "ping" for _, event in events)
            if self._on_alive and (has_news or running_time() - began > _LONGEST_DOUBT):
                self._on_alive()
            grown = assembly.characters - checked >= _CHARACTERS_BETWEEN_CHECKS
            if self._on_cost and grown and not assembly.complete:
                checked = assembly.characters
                written = Tokens(0, checked // CHARACTERS_A_TOKEN)
                self._on_cost(self._endpoint.prices.cost(written) or 0)
            try:
                if self._listener and events and is_heard:
                    await self._listener.receive(events, assembly)
            except ConnectionError:
                is_heard = False
            assembly.pieces.clear()
            if patience.when() is None and (assembly.complete or not is_heard):
                seconds = _WAIT_FOR_END if assembly.complete else _WAIT_AFTER_HANG_UP
                patience.reschedule(asyncio.get_running_loop().time() + seconds)

    def _judged(self, answer: Answer) -> Reply:
        _refuse_failed(answer.finish_reason)
        return self._priced(answer)

    def _priced(self, answer: Answer) -> Reply:
        cause = finish_cause(answer.finish_reason)
        usage = self._endpoint.prices.usage(answer.tokens, lambda: self._guess(answer))
        return Reply(
            answer.text[:MAX_TEXT_CHARACTERS],
            usage,
            answer.reasoning[:MAX_TEXT_CHARACTERS],
            cause is Cause.OUTPUT_LIMIT or len(answer.text) > MAX_TEXT_CHARACTERS,
            answer.verbatim,
            () if cause is Cause.GARBLED else answer.calls,
            answer.sampled,
            refused=cause is Cause.REFUSAL,
            garbled=cause is Cause.GARBLED,
            id=answer.id,
        )

    def _guess(self, answer: Answer) -> Tokens:
        written = (answer.text, answer.reasoning, *(str(call.arguments) for call in answer.calls))
        return Tokens(self._prompt_guess, sum(map(len, written)) // CHARACTERS_A_TOKEN + 1)


def _refuse_failed(finish_reason: str | None) -> None:
    if finish_cause(finish_reason) is Cause.TRANSIENT:
        raise Failure(Cause.TRANSIENT, f"ended its reply with the reason {finish_reason!r}")
