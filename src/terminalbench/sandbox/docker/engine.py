"""The Engine API. All use of aiodocker, its private parts included, is in this file."""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import IO, Any, cast

import aiodocker
import aiohttp
from aiodocker.stream import Stream as _Hijacked
from yarl import URL

from terminalbench.errors import Fault, Party, UsageError
from terminalbench.sandbox.docker.endpoint import NO_DAEMON_FIX, Endpoint

_OPEN_TIMEOUT = 20
# The newest version whose requests we know. A daemon that has dropped it gets its own oldest.
_API = (1, 44)
_ARCHITECTURES = {"amd64": "x86_64", "arm64": "aarch64"}


class EngineError(Fault):
    """The daemon refused a request, or could not be reached."""

    def __init__(self, status: int, said: str) -> None:
        full = "no space left on device" in said.lower()
        message = f"Docker's disk is full. Free some space. ({said})" if full else f"Docker: {said}"
        super().__init__(Party.HARNESS if full else Party.SANDBOX, message, stops_run=full)
        self.status, self.said = status, said


class Stream:
    """The standard streams of an exec or a container."""

    def __init__(self, hijacked: _Hijacked) -> None:
        self._hijacked = hijacked
        self._response = cast(Any, hijacked._resp)
        self._transport = self._response.connection.transport
        self._ending: asyncio.Task[None] | None = None

    async def read(self) -> tuple[int, bytes] | None:
        """The number of a stream and its next piece. None at the end."""
        with suppress(aiohttp.ClientError, OSError):
            return await self._hijacked.read_out()
        return None

    def write(self, data: bytes) -> None:
        if data and not self._ending and not self._transport.is_closing():
            self._transport.write(data)

    async def send(self, file: IO[bytes]) -> None:
        """Write a whole file, holding little of it at a time."""
        while (piece := file.read(2**18)) and not self._transport.is_closing():
            self.write(piece)
            with suppress(aiohttp.ClientError, OSError):
                await self._hijacked.write_in(b"")

    def close_input(self) -> None:
        self._ending = self._ending or asyncio.create_task(self._half_close())

    def close(self) -> None:
        if self._ending:
            self._ending.cancel()
        self._hijacked._closed = True
        self._transport.abort()
        self._response.close()

    async def _half_close(self) -> None:
        transport = self._transport
        if not transport.can_write_eof():  # asyncio's TLS cannot, but the socket below it can.
            while not transport.is_closing() and transport.get_write_buffer_size():
                await asyncio.sleep(0.01)
            if not transport.is_closing():
                transport = transport._ssl_protocol._transport
        with suppress(OSError):
            if not transport.is_closing():
                transport.write_eof()


class Engine:
    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.info: dict[str, Any] = {}
        self.version: dict[str, Any] = {}
        scheme, _, address = endpoint.url.partition("://")
        # No limit on connections: each trial holds several for as long as it lasts.
        self._connector: aiohttp.BaseConnector
        if scheme == "unix":
            self._connector, url = aiohttp.UnixConnector(address, limit=0), "http://docker"
        elif scheme in ("tcp", "http"):
            self._connector = aiohttp.TCPConnector(ssl=endpoint.tls or False, limit=0)
            port = "" if URL(endpoint.url).explicit_port else ":2376" if endpoint.tls else ":2375"
            url = f"{'https' if endpoint.tls else 'http'}://{address.rstrip('/')}{port}"
        else:
            raise UsageError(
                f"The Docker endpoint {endpoint} is not unix:// or tcp://. For ssh, forward the "
                "socket (`ssh -NL /tmp/docker.sock:/var/run/docker.sock HOST`) and name that."
            )
        self._docker = aiodocker.Docker(url, connector=self._connector)

    @classmethod
    async def open(cls, endpoint: Endpoint) -> "Engine":
        engine = cls(endpoint)
        try:
            async with asyncio.timeout(_OPEN_TIMEOUT):
                await engine._greet()
        except BaseException as error:
            await engine.close()
            if not isinstance(error, EngineError | TimeoutError | LookupError | ValueError):
                raise
            said = error.said if isinstance(error, EngineError) else "no answer as from Docker"
            denied = "Join the group that owns its socket." if "Permission denied" in said else ""
            raise UsageError(
                f"The Docker daemon at {endpoint} cannot be used: {said}. {denied or NO_DAEMON_FIX}"
            ) from None
        return engine

    @property
    def is_podman(self) -> bool:
        return any("Podman" in part["Name"] for part in self.version.get("Components") or ())

    @property
    def machine(self) -> str:
        """The daemon's architecture, as Linux names it."""
        return _ARCHITECTURES.get(self.version["Arch"], str(self.version["Arch"]))

    async def call(self, method: str, path: str, body: object = None, /, **params: object) -> Any:
        """`body` is a file to send, or else JSON. A parameter that is a dictionary is JSON too."""
        with _translated():
            async with await self._request(method, path, body, params) as response:
                content = await response.read()
        return json.loads(content) if content.strip() else None

    async def find(self, path: str) -> Any:
        """None if there is no such thing."""
        try:
            return await self.call("GET", path)
        except EngineError as error:
            if error.status != 404:
                raise
            return None

    async def remove(self, path: str, **params: object) -> None:
        try:
            await self.call("DELETE", path, **params)
        except EngineError as error:
            if error.status != 404:
                raise

    async def follow(
        self,
        method: str,
        path: str,
        body: object = None,
        headers: Mapping[str, str] | None = None,
        **params: object,
    ) -> AsyncGenerator[dict[str, Any], None]:
        """Each line of a reply that reports progress. A failure may come in any of them."""
        with _translated():
            async with await self._request(method, path, body, params, headers) as response:
                async for line in response.content:
                    report = json.loads(line.strip() or b"{}")
                    if report.get("error"):
                        raise EngineError(500, report["error"])
                    yield report

    async def connect(self, path: str, body: object = None) -> Stream:
        async def request() -> tuple[URL, bytes | None, bool]:
            return URL(path), None if body is None else json.dumps(body).encode(), False

        hijacked = _Hijacked(self._docker, request)
        try:
            with _translated():
                await hijacked._init()
        except BaseException:
            hijacked._closed = True
            raise
        return Stream(hijacked)

    async def close(self) -> None:
        await self._docker.close()
        await self._connector.close()

    async def _greet(self) -> None:
        with _translated():
            self.version = await self._docker._query_json("version", versioned_api=False)
        oldest, newest = (
            tuple(map(int, self.version[key].split("."))) for key in ("MinAPIVersion", "ApiVersion")
        )
        self._docker.api_version = "v{}.{}".format(*max(oldest, min(newest, _API)))
        self.info = await self.call("GET", "info")

    async def _request(
        self,
        method: str,
        path: str,
        body: object,
        params: Mapping[str, object],
        headers: Mapping[str, str] | None = None,
    ) -> aiohttp.ClientResponse:
        query = {
            name: json.dumps(value) if isinstance(value, dict | bool) else str(value)
            for name, value in params.items()
            if value is not None
        }
        if hasattr(body, "read"):
            headers, body = {"Content-Type": "application/x-tar", **(headers or {})}, _pieces(body)
        elif body is not None:
            body = json.dumps(body)
        return await self._docker._do_query(path, method, params=query, data=body, headers=headers)


async def _pieces(file: Any) -> AsyncIterator[bytes]:
    file.seek(0)
    while piece := file.read(2**18):
        yield piece


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except aiodocker.DockerError as error:
        said = error.message.strip()
        if error.status == 900:  # aiodocker's own, which names our stand-in for the address.
            said = str(error.__context__ or said).removeprefix("Cannot connect to ")
            said = f"no connection to {said.replace(' ssl:default', '')}"
        raise EngineError(error.status, said) from None
    except aiohttp.ClientError as error:
        raise EngineError(900, f"the connection broke: {error}") from None
