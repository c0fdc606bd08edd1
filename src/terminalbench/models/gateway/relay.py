"""Passing one streamed reply on, event by event, while counting what it costs."""

import asyncio
import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace

import aiohttp
from aiohttp import web

from terminalbench.models.failures import Cause, Failure
from terminalbench.models.gateway.streams import ASSEMBLIES, is_usage_chunk
from terminalbench.models.gateway.upstream import Upstream
from terminalbench.models.model import Reply
from terminalbench.models.pricing import Tokens
from terminalbench.models.settings import ApiProtocol
from terminalbench.models.wire import DIALECTS, Answer

MAX_STREAM_BYTES = 128 * 2**20
CHARACTERS_A_TOKEN = 4

_CHARACTERS_BETWEEN_CHECKS = 200
_PATIENCE = 2
"""Seconds that we wait for the counts, which come last, after the agent has hung up."""
_HEADERS = ("content-type", "request-id", "x-request-id", "openai-model", "x-reasoning-included")


def reply_headers(headers: Mapping[str, str]) -> dict[str, str]:
    return {
        name: value
        for name, value in headers.items()
        if name.lower() in _HEADERS or name.lower().startswith("x-codex-")
    }


class Relay:
    def __init__(self, upstream: Upstream, protocol: ApiProtocol, request_bytes: int) -> None:
        self._upstream, self._protocol = upstream, protocol
        self._request_bytes = request_bytes
        self._assembly = ASSEMBLIES[protocol]()
        self.cost = 0.0
        """The least that it has cost so far."""

    async def run(
        self,
        source: aiohttp.ClientResponse,
        request: web.BaseRequest,
        sink: web.StreamResponse,
        *,
        hide_usage: bool,
        check: Callable[[], None],
        record: Callable[[Reply, bool], None],
    ) -> None:
        """`check` raises at a limit. `record` gets the reply, and whether we cut it off.

        Raises `Failure` if the provider did not finish it. That is not recorded, or charged.
        """
        failed = False
        try:
            await self._copy(source, request, sink, hide_usage, check)
        except Failure:
            failed = True
            raise
        finally:
            source.release()  # Before its end, this hangs up, which stops the model.
            if not failed and (self._assembly.complete or self._assembly.characters):
                answer = self._answer()
                record(answer.priced(self._upstream.prices), not self._assembly.complete)

    async def _copy(
        self,
        source: aiohttp.ClientResponse,
        request: web.BaseRequest,
        sink: web.StreamResponse,
        hide_usage: bool,
        check: Callable[[], None],
    ) -> None:
        assembly, upstream = self._assembly, self._upstream
        checked = size = 0
        patience = asyncio.timeout(None)
        try:
            async with patience:
                while True:
                    data = await source.content.readany()
                    if (size := size + len(data)) > MAX_STREAM_BYTES:
                        raise Failure(Cause.TRANSIENT, f"streamed over {size >> 20} MiB")
                    ready = b"".join(
                        raw
                        for raw, event in assembly.events(data)
                        if not (hide_usage and is_usage_chunk(event))
                    )
                    grown = assembly.characters - checked >= _CHARACTERS_BETWEEN_CHECKS
                    if grown and not assembly.complete:
                        checked = assembly.characters
                        self.cost = upstream.prices.usage(self._so_far(0)).cost_usd or 0
                        check()
                    if ready and patience.when() is None:
                        try:
                            await sink.prepare(request)
                            await sink.write(upstream.redactor.content(ready))
                        except ConnectionError:
                            patience.reschedule(asyncio.get_running_loop().time() + _PATIENCE)
                    if not data:
                        break
        except (aiohttp.ClientError, TimeoutError) as error:
            if patience.expired() or assembly.complete:
                return
            raise upstream.breakage(error) from None
        if assembly.error:
            raise upstream.refusal(200, json.dumps(assembly.error).encode(), {})
        if not assembly.complete:
            raise Failure(Cause.TRANSIENT, "ended a stream before the reply was whole")

    def _answer(self) -> Answer:
        answer = Answer("", "", None, False, (), ())
        with suppress(ValueError):
            answer = DIALECTS[self._protocol].read(self._assembly.body())
        if self._assembly.complete:
            return answer
        return replace(answer, tokens=self._so_far(self._request_bytes // CHARACTERS_A_TOKEN))

    def _so_far(self, prompt_if_unknown: int) -> Tokens:
        completion = self._assembly.characters // CHARACTERS_A_TOKEN
        with suppress(ValueError):
            begun = {"content": [], "usage": self._assembly.prompt_usage | {"output_tokens": 0}}
            if reported := DIALECTS["anthropic"].read(begun).tokens:
                return replace(reported, completion=completion)
        return Tokens(prompt_if_unknown, completion)
