"""This is one agent's endpoint. It decides who may ask, and when the agent must stop."""

import asyncio
import logging
import math
import secrets
from collections import deque
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, Protocol, TypeVar

from aiohttp import web

from terminalbench.core.aio import uninterrupted
from terminalbench.core.errors import Fault, Party
from terminalbench.core.json_type import Json
from terminalbench.core.timers import running_time
from terminalbench.models.endpoint import ModelEndpoint, read_bounded
from terminalbench.models.failures import Cause, Failure
from terminalbench.models.gateway import requests
from terminalbench.models.gateway.relay import SIDES, Relay, error_body
from terminalbench.models.gateway.requests import ROUTES
from terminalbench.models.model import Prompt, Reply
from terminalbench.models.request import Original, Request
from terminalbench.models.sender import MAX_BACKOFF, Account, Sender
from terminalbench.models.wire.chat import with_new_call_ids
from terminalbench.models.wire.dialect import load

T = TypeVar("T")

MAX_REQUEST_BYTES = 32 * 2**20
MAX_REQUESTS_AT_ONCE = 16
MAX_CONNECTIONS = 64
MAX_REFUSALS = 3
"""In a row. A program hears of the ones before, as it would from the provider."""
BURST_AT_ONCE, BURST_IN_A_ROW, BURST_SECONDS = 4, 10, 2
"""An agent that has sent so many requests at once, or so quickly, has caused its own 429s."""

_GRADED = (Cause.REFUSAL, Cause.GARBLED)
_SILENT = logging.Logger("gateway", logging.CRITICAL + 1)
"""An agent that sends nonsense must not be able to write to the user's terminal."""


class Recorder(Protocol):
    """This records the reply to one request, or why it got none."""

    def __call__(self, reply: Reply | Failure, *, cut_off: bool = False) -> None: ...


class TrialRecorder(Account, Protocol):
    """This is the record and the limits of a trial whose agent makes its own requests."""

    def admit(self, turns_under_way: int) -> None:
        """Raise if no further request may be made."""

    def asked(self, prompt: Prompt) -> Recorder:
        """Record a request, and give what will record its reply."""

    def end_for_refusals(self) -> None:
        """Raise what ends the agent's work."""


class Gateway:
    """This serves until `supervise` ends, and from then on refuses its own token too."""

    def __init__(self, endpoint: ModelEndpoint, recorder: TrialRecorder, *, online: bool) -> None:
        """Unless `online`, the provider's tools that reach the network are withheld."""
        self.token = f"tbench-{secrets.token_hex(24)}"
        self.requests = 0
        self.failure: Failure | None = None
        """Why the latest request got no answer, if the request itself was the cause."""
        self._sender, self._recorder, self._online = Sender(endpoint, recorder), recorder, online
        self._server = web.Server(self._handle, access_log=None, logger=_SILENT)
        self._open = True
        self._stopping = False
        self._ended: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()
        self._handlers: set[asyncio.Task[Any]] = set()
        self._room = asyncio.Semaphore(MAX_REQUESTS_AT_ONCE)
        self._replies: dict[tuple[str, ...], tuple[Json, ...]] = {}
        self._call_ids: set[str] = set()
        self._turns_under_way = self._refusals = 0
        self._was_answered = False
        self._arrivals: deque[float] = deque(maxlen=BURST_IN_A_ROW)
        self._burst_at = -math.inf
        self._broken: tuple[Prompt, float] | None = None
        """The request whose stream the provider broke off, and when, until another comes."""

    def accept(self) -> asyncio.Protocol:
        is_full = len(self._server.connections) >= MAX_CONNECTIONS
        return HangUp() if is_full else self._server()

    async def supervise(
        self, work: Coroutine[Any, Any, T], has_failed: Callable[[T], bool] = lambda _: False
    ) -> T:
        """The result of the agent's `work`, unless a limit or a fault ends it first."""
        task = asyncio.create_task(work)
        try:
            watched: list[asyncio.Future[Any]] = [task, self._ended]
            await asyncio.wait(watched, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._stopping = True
            await uninterrupted(self._close(task))
        if self._ended.done():
            raise self._ended.result()
        # The agent gave up on the provider, and not on the task.
        has_given_up = self._broken or task.exception() or has_failed(task.result())
        if has_given_up and (outage := self._sender.outage):
            raise self._sender.endpoint.fault(outage[-1], len(outage))
        if self.failure and self.failure.cause not in _GRADED and not self._was_answered:
            settings = self._sender.endpoint.settings
            raise Fault(
                Party.MODEL,
                f"No request of the agent was accepted: {settings.base_url} {self.failure.detail}. "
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
            model = {"id": self._sender.endpoint.settings.name, "object": "model", "type": "model"}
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

    async def _serve(self, incoming: web.BaseRequest, path: str) -> web.StreamResponse:
        route = ROUTES[path]
        try:
            content = await read_bounded(incoming.content, MAX_REQUEST_BYTES)
            if content is None:
                return _error(413, f"The request is over {MAX_REQUEST_BYTES >> 20} MiB.")
            if not isinstance(asked := load(content), dict):
                raise ValueError("it is not a JSON object")
            body = requests.confine(asked, route, online=self._online)
            reader = SIDES[route.protocol][0](body)
        except Exception as error:  # Whatever is wrong with it, the agent has not ended the trial.
            return _error(400, f"The request cannot be read: {str(error)[:200]}.")

        self.requests += 1
        arrival = self._note_arrival()
        if route.is_turn:
            self._excuse_repeating(reader.prompt)
        record = self._recorder.asked(reader.prompt) if route.is_turn else self._charge
        if route.is_billed:
            self._recorder.admit(self._turns_under_way)
        relay = Relay(
            incoming,
            route.protocol,
            reader,
            self._sender.endpoint,
            hide_usage=route.protocol == "openai-chat" and not _wants_usage(asked),
            cut_off=partial(record, cut_off=True),
            has_provoked=partial(self._has_provoked, arrival),
        )
        if incoming.query.get("beta") == "true":
            path += "?beta=true"
        headers = requests.passed_headers(incoming.headers)
        original = Original(route.protocol, path, headers, body, route.is_turn, route.is_billed)
        self._turns_under_way += route.is_turn
        try:
            reply = await self._sender.send(Request(reader.prompt, original, relay, self._replies))
        except Failure as failure:
            record(failure)
            if route.is_billed and not failure.cause.passes:
                self._note_outcome(failure)
            elif failure.cause.passes and relay.has_begun:
                self._broken = (reader.prompt, running_time())
            return await relay.fail(failure, is_translated=failure.protocol != route.protocol)
        finally:
            self._turns_under_way -= route.is_turn
        if reply is None:
            return relay.hang_up()
        if relay.is_translating and reply.calls:
            reply = with_new_call_ids(reply, self._call_ids)
            self._replies[tuple(call.id for call in reply.calls)] = reply.verbatim
        if route.is_billed:
            record(reply)
            self._was_answered = True
            self._note_outcome(Failure(Cause.REFUSAL, "refused") if reply.refused else None)
        if relay.is_translating and reply.garbled:  # Or it would pass for the end of the work.
            unread = Failure(Cause.GARBLED, "could not read the model's tool call")
            return await relay.fail(unread, is_translated=True)
        return await relay.finish(reply)

    def _charge(self, reply: Reply | Failure, *, cut_off: bool = False) -> None:
        if isinstance(reply, Reply):
            self._recorder.charge(reply.usage)

    def _note_outcome(self, failure: Failure | None) -> None:
        self.failure = failure
        is_refusal = failure and failure.cause is Cause.REFUSAL
        self._refusals = self._refusals + 1 if is_refusal else 0
        if self._refusals >= MAX_REFUSALS:
            self._recorder.end_for_refusals()

    def _excuse_repeating(self, prompt: Prompt) -> None:
        """An agent waits a little before it asks again for a reply that broke off."""
        broken, self._broken = self._broken, None
        if broken and broken[0] == prompt and running_time() - broken[1] < MAX_BACKOFF:
            self._recorder.excuse(broken[1])

    def _note_arrival(self) -> float:
        self._arrivals.append(now := running_time())
        is_rapid = len(self._arrivals) == BURST_IN_A_ROW and now - self._arrivals[0] < BURST_SECONDS
        if is_rapid or len(self._handlers) >= BURST_AT_ONCE:
            self._burst_at = now
        return now

    def _has_provoked(self, arrival: float, failure: Failure) -> bool:
        return failure.status == 429 and self._burst_at > arrival - BURST_SECONDS


class HangUp(asyncio.Protocol):
    """This closes a connection that cannot be served."""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        transport.close()


def _error(status: int, message: str) -> web.Response:
    return web.json_response(error_body(status, message), status=status)


def _wants_usage(body: Json) -> bool:
    """Whether a client of Chat Completions expects the last chunk, which has no choices."""
    options = body.get("stream_options")
    return isinstance(options, dict) and bool(options.get("include_usage"))
