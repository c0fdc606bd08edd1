"""This speaks MCP's two transports over HTTP: the streamable one, and the older `sse`."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager

import httpx2

from terminalbench.agents.mcp.transport import (
    MAX_MESSAGE,
    Close,
    McpError,
    Receive,
    Send,
    Unreachable,
)
from terminalbench.agents.mcp.tunnel import tunnel
from terminalbench.core.json_type import Json
from terminalbench.tasks.task import McpServer
from terminalbench.trial.trial import Trial

_EVENTS = "text/event-stream"
_SESSION = "mcp-session-id"
_VERSION = "mcp-protocol-version"
_MAX_REDIRECTS = 3
_LIMITS = httpx2.Limits(keepalive_expiry=1)  # Before any server closes an idle connection.


class HttpChannel:
    """This is the way to one server. Whatever a URL says, a request goes to that server's port."""

    def __init__(self, server: McpServer, receive: Receive, close: Close) -> None:
        self._server, self._receive, self._close = server, receive, close
        self._headers = {"accept": f"application/json, {_EVENTS}", "accept-encoding": "identity"}
        self._obstacle = ""

    def agree_on(self, version: str) -> None:
        self._headers[_VERSION] = version

    @asynccontextmanager
    async def open(self, trial: Trial) -> AsyncIterator[Send]:
        try:
            self._url = url = httpx2.URL(self._server.url or "")
        except httpx2.InvalidURL:
            raise McpError("its url cannot be read") from None
        if url.scheme not in ("http", "https") or not url.host:
            raise McpError("its url does not begin with http:// or https://")
        is_secure = url.scheme == "https"
        port = url.port or (443 if is_secure else 80)
        headers = [(k.encode(), v.strip().encode()) for k, v in self._server.headers.items()]
        async with tunnel(trial.sandbox, url.raw_host.decode(), port, self._note) as path:
            # Without TLS, no time goes on loading certificates.
            transport = httpx2.AsyncHTTPTransport(uds=path, verify=is_secure, limits=_LIMITS)
            self._client = httpx2.AsyncClient(transport=transport, headers=headers, timeout=None)
            async with self._client:
                if self._server.transport == "sse":
                    async with self._listening():
                        yield self._post
                else:
                    yield self._post

    def _note(self, obstacle: str) -> None:
        self._obstacle = obstacle

    @asynccontextmanager
    async def _listening(self) -> AsyncIterator[None]:
        """Keep open the one stream that brings every answer with `sse`.

        Its first event says where to ask.
        """
        opened: asyncio.Future[McpError | None] = asyncio.get_running_loop().create_future()

        async def listen() -> None:
            ending = McpError("it closed its stream of events")
            try:
                async with self._request("GET") as response:
                    async for event in httpx2.EventSource(response, MAX_MESSAGE):
                        if event.event != "endpoint":
                            self._receive(event.data)
                        elif not opened.done():
                            self._url = response.url.join(event.data)
                            opened.set_result(None)
            except McpError as error:
                ending = error
            self._close(ending)
            if not opened.done():
                opened.set_result(ending)

        listening = asyncio.create_task(listen())
        try:
            if error := await opened:
                raise error
            yield
        finally:
            listening.cancel()
            await asyncio.wait([listening])

    async def _post(self, message: Json) -> None:
        async with self._request("POST", message) as response:
            if session := response.headers.get(_SESSION):
                self._headers[_SESSION] = session
            if response.headers.get("content-type", "").startswith(_EVENTS):
                async for event in httpx2.EventSource(response, MAX_MESSAGE):
                    self._receive(event.data)
            else:
                self._receive(await _content(response))

    @asynccontextmanager
    async def _request(
        self, method: str, message: Json | None = None
    ) -> AsyncIterator[httpx2.Response]:
        self._obstacle = ""
        try:
            request = self._client.build_request(
                method, self._url, json=message, headers=self._headers
            )
            for _ in range(_MAX_REDIRECTS):  # The library would read each one's body, however long.
                async with aclosing(await self._client.send(request, stream=True)) as response:
                    if response.next_request is None:
                        await self._check(response)
                        yield response
                        return
                    request = response.next_request
                if request.url.scheme != self._url.scheme:
                    break
            raise McpError("it redirected too often, or to another scheme")
        except (httpx2.HTTPError, httpx2.InvalidURL, UnicodeError) as error:
            if self._obstacle:
                raise Unreachable(f"the sandbox cannot connect to it: {self._obstacle}") from None
            raise McpError(f"the connection failed: {error!r}") from None

    async def _check(self, response: httpx2.Response) -> None:
        if response.headers.get("content-encoding", "identity") != "identity":
            raise McpError("it compressed its answer unasked")
        if not response.is_success:
            said = await _content(response)
            self._receive(said)
            status = f"{response.status_code} {said[:300].decode(errors='replace')}".strip()
            raise McpError(f"it answered with the HTTP status {status}")


async def _content(response: httpx2.Response) -> bytes:
    content = bytearray()
    async for piece in response.aiter_raw():
        content += piece
        if len(content) > MAX_MESSAGE:
            raise McpError(f"it sent a message of over {MAX_MESSAGE >> 20} MiB")
    return bytes(content)
