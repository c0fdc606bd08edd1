"""One agent's endpoint: who may ask, what is passed on, and when the agent must stop."""

import asyncio
import logging
import secrets
import time
from collections import deque
from collections.abc import Coroutine, Sequence
from typing import Any, Protocol, TypeVar

from aiohttp import web

from terminalbench.aio import uninterrupted
from terminalbench.errors import Fault, Party
from terminalbench.models.failures import Cause, Failure
from terminalbench.models.gateway import requests
from terminalbench.models.gateway.relay import Relay, reply_headers
from terminalbench.models.gateway.requests import ROUTES, Route
from terminalbench.models.gateway.upstream import Refusal, Upstream, Whole
from terminalbench.models.http import read_bounded
from terminalbench.models.model import Json, Message, Reply
from terminalbench.models.retries import OUTAGE
from terminalbench.models.usage import Usage
from terminalbench.models.wire import DIALECTS, load

T = TypeVar("T")

MAX_REQUEST_BYTES = 32 * 2**20
MAX_REQUESTS_AT_ONCE = 16
MAX_CONNECTIONS = 64
BURST_AT_ONCE, BURST_IN_A_ROW, BURST_SECONDS = 4, 10, 2
"""An agent that has sent so many requests at once, or so quickly, has caused its own 429s."""

_SILENT = logging.Logger("gateway", logging.CRITICAL + 1)
"""An agent that sends nonsense must not be able to write to the user's terminal."""


class Ledger(Protocol):
    """The record and the limits of a trial."""

    def admit(self, turns_under_way: int) -> None:
        """Raise if no further request may be made."""

    def check_cost(self, under_way: float) -> None:
        """Raise if the replies that are streaming have used up the money."""

    def asked(self, messages: Sequence[Message]) -> None: ...

    def answered(self, reply: Reply, cut_off: bool) -> None: ...

    def charge(self, usage: Usage) -> None: ...


class Gateway:
    """Serves until `supervise` ends, and from then on refuses its own token too."""

    def __init__(self, upstream: Upstream, ledger: Ledger, *, online: bool) -> None:
        """Unless `online`, the provider's tools that reach the network are withheld."""
        self.token = f"tbench-{secrets.token_hex(24)}"
        self.requests = 0
        self.refusal: Failure | None = None
        """Why the latest request was refused, if the request itself was the cause."""
        self._upstream, self._ledger, self._online = upstream, ledger, online
        self._server = web.Server(self._handle, access_log=None, logger=_SILENT)
        self._open = True
        self._stopping = False
        self._ended: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()
        self._handlers: set[asyncio.Task[Any]] = set()
        self._room = asyncio.Semaphore(MAX_REQUESTS_AT_ONCE)
        self._relays: set[Relay] = set()
        self._turns_under_way = 0
        self._was_answered = False
        self._failures: list[Failure] = []
        """Since the last reply."""
        self._arrivals: deque[float] = deque(maxlen=BURST_IN_A_ROW)
        self._has_burst = False

    def accept(self) -> asyncio.Protocol:
        is_full = len(self._server.connections) >= MAX_CONNECTIONS
        return _HangUp() if is_full else self._server()

    async def supervise(self, work: Coroutine[Any, Any, T]) -> T:
        """The result of the agent's `work`, unless a limit or a fault ends it first.

        Cancelled during an outage, it gives the cancellation that `Fault` as its cause.
        """
        task = asyncio.create_task(work)
        try:
            watched: list[asyncio.Future[Any]] = [task, self._ended]
            await asyncio.wait(watched, return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError as cancelled:
            if len(self._failures) >= OUTAGE and not self._is_provoked(self._failures):
                raise cancelled from self._upstream.retrier.fault(self._failures)
            raise
        finally:
            self._stopping = True
            await uninterrupted(self._close(task))
        if self._ended.done():
            raise self._ended.result()
        # The agent gave up on the provider, and not on the task.
        if self._failures and not self._is_provoked(self._failures):
            raise self._upstream.retrier.fault(self._failures)
        if self.refusal and not self._was_answered:
            settings = self._upstream.settings
            raise Fault(
                Party.MODEL,
                f"No request of the agent was accepted: {settings.base_url} {self.refusal.detail}. "
                f"Check that it serves {settings.name!r} with all that this agent asks for.",
            )
        return task.result()

    async def _close(self, work: asyncio.Task[Any]) -> None:
        # The agent goes first, or it would see its stream break and act on that.
        work.cancel()
        await asyncio.gather(work, return_exceptions=True)
        self._open = False
        for handler in self._handlers:
            handler.cancel()
        await asyncio.gather(*self._handlers, return_exceptions=True)
        for connection in self._server.connections:
            connection.force_close()

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        if not self._holds_token(request):
            return _error(401, "This token is not that of a running trial here.")
        path = request.path.removeprefix("/v1")
        if request.method == "GET" and path == "/models":
            model = {"id": self._upstream.settings.name, "object": "model", "type": "model"}
            return web.json_response({"object": "list", "data": [model], "has_more": False})
        if request.method != "POST" or path not in ROUTES:
            return _error(404, f"The gateway serves only POST to /v1 + {', '.join(ROUTES)}.")
        handler = asyncio.current_task()
        assert handler
        self._handlers.add(handler)
        try:
            try:
                async with self._room:
                    if not self._stopping:
                        return await self._serve(request, path)
            except Exception as ending:
                if not self._stopping:
                    self._ended.set_result(ending)
                self._stopping = True
            # Told of an error, the agent would act on it. It waits to be stopped instead.
            return await asyncio.Future[web.StreamResponse]()
        finally:
            self._handlers.discard(handler)

    def _holds_token(self, request: web.BaseRequest) -> bool:
        values = (request.headers.get(name, "") for name in ("authorization", "x-api-key"))
        offered = (value.rpartition(" ")[2].encode(errors="replace") for value in values)
        return self._open and any(secrets.compare_digest(o, self.token.encode()) for o in offered)

    async def _serve(self, request: web.BaseRequest, path: str) -> web.StreamResponse:
        route = ROUTES[path]
        try:
            content = await read_bounded(request.content, MAX_REQUEST_BYTES)
            if content is None:
                return _error(413, f"The request is over {MAX_REQUEST_BYTES >> 20} MiB.")
            if not isinstance(body := load(content), dict):
                raise ValueError("it is not a JSON object")
            messages = requests.conversation(body)
            params = DIALECTS[route.protocol].spell(self._upstream.params)
            confined = requests.confine(body, route, params, online=self._online)
            sent = requests.encode(confined)
        except Exception as error:  # Whatever is wrong with it, the agent has not ended the trial.
            return _error(400, f"The request cannot be read: {str(error)[:200]}.")

        self.requests += 1
        self._note_arrival()
        if route.is_turn:
            self._ledger.asked(messages)
        if route.is_billed:
            self._upstream.meter.check()
            self._ledger.admit(self._turns_under_way)
        if request.query.get("beta") == "true":
            path += "?beta=true"
        hide_usage = route.protocol == "openai-chat" and not requests.wants_usage(body)
        self._turns_under_way += route.is_turn
        try:
            return await self._forward(request, route, path, sent, hide_usage)
        finally:
            self._turns_under_way -= route.is_turn

    async def _forward(
        self, request: web.BaseRequest, route: Route, path: str, body: bytes, hide_usage: bool
    ) -> web.StreamResponse:
        def record(reply: Reply, cut_off: bool = False) -> None:
            self._upstream.meter.charge(reply.usage.cost_usd)
            self._failures.clear()
            self._was_answered, self.refusal = True, None
            if route.is_turn:
                self._ledger.answered(reply, cut_off)
            else:
                self._ledger.charge(reply.usage)

        upstream, headers = self._upstream, requests.passed_headers(request.headers)
        try:
            # An agent manages without a count of tokens, so a server may well lack that route.
            failures = self._failures if route.is_billed else []
            reply = await upstream.send(path, headers, body, failures)
        except Failure as failure:
            if route.is_billed:
                await self._blame(failure, tried_enough=True)
            if isinstance(failure, Refusal):
                status, content = failure.status, failure.content
                return web.Response(status=status, body=content, content_type="application/json")
            return _error(502, f"The model's server {failure.detail}.")
        if isinstance(reply, Whole):
            if reply.answer:
                record(reply.answer.priced(upstream.prices))
            return web.Response(body=reply.content, headers=reply_headers(reply.headers))

        sink = web.StreamResponse(headers=reply_headers(reply.headers))
        relay = Relay(upstream, route.protocol, len(body))
        self._relays.add(relay)
        try:
            await relay.run(
                reply, request, sink, hide_usage=hide_usage, check=self._check_cost, record=record
            )
        except Failure as failure:
            # Part of it may have gone out, so it is for the agent to ask again.
            self._failures.append(failure)
            tried_enough = len(self._failures) > upstream.params.max_retries
            await self._blame(failure, tried_enough=tried_enough)
            if not isinstance(failure, Refusal) and request.transport:
                request.transport.close()
        finally:
            self._relays.discard(relay)
        return sink

    def _note_arrival(self) -> None:
        self._arrivals.append(now := time.monotonic())
        is_rapid = len(self._arrivals) == BURST_IN_A_ROW and now - self._arrivals[0] < BURST_SECONDS
        self._has_burst |= is_rapid or len(self._handlers) >= BURST_AT_ONCE

    def _is_provoked(self, failures: Sequence[Failure]) -> bool:
        return self._has_burst and all(isinstance(f, Refusal) and f.status == 429 for f in failures)

    def _check_cost(self) -> None:
        under_way = sum(relay.cost for relay in self._relays)
        self._upstream.meter.check(under_way)
        self._ledger.check_cost(under_way)

    async def _blame(self, failure: Failure, *, tried_enough: bool) -> None:
        """Raise the provider's `Fault` if the agent cannot get past `failure`."""
        if failure.cause.passes:
            if tried_enough and not self._is_provoked([failure]):
                raise self._upstream.retrier.fault(self._failures or [failure])
            return
        if failure.cause not in (Cause.REQUEST, Cause.OVERFLOW):
            usage = await self._upstream.control()
            self._upstream.meter.charge(usage.cost_usd)
            self._ledger.charge(usage)
        self._failures.clear()
        self.refusal = failure


class _HangUp(asyncio.Protocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        transport.close()


def _error(status: int, message: str) -> web.Response:
    """In a shape that the clients of all three protocols read."""
    kind = "authentication_error" if status == 401 else "invalid_request_error"
    body: Json = {"type": "error", "error": {"type": kind, "message": message}}
    return web.json_response(body, status=status)
