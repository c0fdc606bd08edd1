"""This opens a session with an MCP server, and matches its answers with our requests."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any

from terminalbench import __version__
from terminalbench.agents.mcp.stdio import stdio
from terminalbench.agents.mcp.transport import START_TIMEOUT, Declined, McpError, Send, Unreachable
from terminalbench.core import timers
from terminalbench.core.aio import BackgroundTasks
from terminalbench.core.errors import Fault, Party
from terminalbench.core.json_type import Json
from terminalbench.models.wire.dialect import load
from terminalbench.tasks.task import McpServer
from terminalbench.trial.trial import Trial

_GREETING = {
    "protocolVersion": "2025-06-18",
    "capabilities": {},
    "clientInfo": {"name": "terminalbench", "version": __version__},
}
_NO_SUCH_METHOD = {"code": -32601, "message": "Method not found"}
_BETWEEN_TRIES = 0.5
_MAX_SENDING = 16


class McpSession:
    """This asks one server one thing at a time."""

    def __init__(self) -> None:
        self.send: Send
        self.about: Json = {}
        """What the server said of itself."""
        self._number = 0
        self._answer: asyncio.Future[Json | McpError] | None = None
        self._ending: McpError | None = None
        self._sending = BackgroundTasks()

    async def request(self, method: str, params: Json) -> Json:
        """Raises `McpError`."""
        if self._ending:
            raise self._ending
        self._number += 1
        self._answer = waiting = asyncio.get_running_loop().create_future()
        message = {"id": self._number, "method": method, "params": params}
        sending = self._begin_sending(message, waiting)
        try:
            answer = await waiting
        except asyncio.CancelledError:
            sending.cancel()
            raise
        match answer:
            case McpError():
                raise answer
            case {"result": dict(result)}:
                return result
            case {"error": {"message": str(problem)}}:
                raise Declined(problem)
        raise McpError("its answer has neither a result nor an error")

    def receive(self, data: bytes | str) -> None:
        """What is no message, such as a line of a log, is passed over."""
        message: Any = None
        with suppress(ValueError, RecursionError):
            message = load(data)
        match message:
            case {"method": method, "id": number} if len(self._sending) < _MAX_SENDING:
                reply = {"result": {}} if method == "ping" else {"error": _NO_SUCH_METHOD}
                self._begin_sending({"id": number, **reply})
            case {"id": number} if number == self._number and "method" not in message:
                _settle(self._answer, message)

    def close(self, why: McpError) -> None:
        self._ending = self._ending or why
        _settle(self._answer, why)
        self._sending.cancel()

    def _begin_sending(
        self, message: Json, answer: "asyncio.Future[Json | McpError] | None" = None
    ) -> asyncio.Task[None]:
        """Over HTTP, sending lasts for as long as the server keeps its response open."""

        async def send() -> None:
            try:
                await self.send({"jsonrpc": "2.0", **message})
            except McpError as error:
                _settle(answer, error)

        return self._sending.start(send())


def _settle(answer: "asyncio.Future[Json | McpError] | None", outcome: Json | McpError) -> None:
    if answer and not answer.done():
        answer.set_result(outcome)


@asynccontextmanager
async def connect(trial: Trial, server: McpServer) -> AsyncIterator[McpSession]:
    """Raises `McpError`."""
    session, channel = McpSession(), None
    if server.transport == "stdio":
        opening = stdio(trial, server, session.receive, session.close)
    else:
        from terminalbench.agents.mcp.http import HttpChannel

        channel = HttpChannel(server, session.receive, session.close)
        opening = channel.open(trial)
    async with AsyncExitStack() as stack:
        try:
            async with timers.timeout(START_TIMEOUT):
                session.send = await stack.enter_async_context(opening)
                stack.callback(session.close, McpError("the session is over"))
                session.about = await session.request("initialize", _GREETING)
                if channel:
                    channel.agree_on(str(session.about.get("protocolVersion")))
                await session.send({"jsonrpc": "2.0", "method": "notifications/initialized"})
        except TimeoutError:
            raise McpError(f"it gave no answer in {START_TIMEOUT} s") from None
        yield session


async def await_server(trial: Trial, server: McpServer) -> None:
    """Wait until it answers: a service with no health check may still be starting."""
    last_try, url = timers.running_time() + START_TIMEOUT, (server.url or "").lower()
    while True:
        try:
            async with connect(trial, server):
                return
        except Declined:  # The agent may speak a version of the protocol that we do not.
            return
        except McpError as error:
            refused = [one.advice for one in await trial.sandbox.refusals() if one.host in url]
            may_come = isinstance(error, Unreachable) and not refused
            if not may_come or timers.running_time() > last_try:
                raise server_fault(server, ". ".join([str(error), *refused[:1]])) from None
        await asyncio.sleep(_BETWEEN_TRIES)


def server_fault(server: McpServer, why: object) -> Fault:
    return Fault(Party.SANDBOX, f"The MCP server {server.name!r} cannot be used: {why}.")
