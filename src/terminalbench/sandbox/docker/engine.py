"""This module is a small client for Docker's Engine API."""

import json
from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from socket import gethostname
from typing import IO, Any, cast
from urllib.parse import quote, urlencode

from terminalbench.core import timers
from terminalbench.core.errors import Party, UsageError
from terminalbench.sandbox.docker.connection import BROKEN, DaemonStream, HttpConnection
from terminalbench.sandbox.docker.endpoint import NO_DAEMON_FIX, DaemonEndpoint
from terminalbench.sandbox.docker.platforms import machine_for
from terminalbench.sandbox.remote.provider import RequestRefused

UNREACHABLE = 900
"""The status of an error that the daemon did not send."""
CONTROLLERS = {"cpu": "CpuCfsQuota", "memory": "MemoryLimit", "pids": "PidsLimit"}
"""For each controller of control groups, the key by which a daemon says that it has it."""

_OPEN_TIMEOUT = 20
# The newest version whose requests we know. A daemon that has dropped it gets its own oldest.
_API = (1, 44)
_PLATFORMS_API = (1, 49)


class EngineError(RequestRefused):
    """The daemon refused a request, or could not be reached."""

    def __init__(self, status: int, said: str) -> None:
        full = "no space left on device" in said.lower()
        message = f"Docker's disk is full. Free some space. ({said})" if full else f"Docker: {said}"
        super().__init__(Party.HARNESS if full else Party.SANDBOX, message, said, stops_run=full)
        self.status, self.is_outage = status, status == UNREACHABLE


class Engine:
    """This client sends requests to one daemon, and knows its version and abilities."""

    def __init__(self, endpoint: DaemonEndpoint) -> None:
        self.endpoint = endpoint
        self.info: dict[str, Any] = {}
        self.version: dict[str, Any] = {}
        self._prefix = ""
        if endpoint.url.partition("://")[0] not in ("unix", "tcp", "http"):
            raise UsageError(
                f"The Docker endpoint {endpoint} is not unix:// or tcp://. For ssh, forward the "
                "socket (`ssh -NL /tmp/docker.sock:/var/run/docker.sock HOST`) and name that."
            )

    @classmethod
    async def open(cls, endpoint: DaemonEndpoint) -> "Engine":
        engine = cls(endpoint)
        try:
            async with timers.timeout(_OPEN_TIMEOUT):
                await engine._negotiate()
        except (EngineError, TimeoutError, LookupError, ValueError) as error:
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
    def is_here(self) -> bool:
        """Whether the daemon runs on this machine."""
        return self.info.get("Name") == gethostname()

    @property
    def machine(self) -> str:
        """The daemon's architecture, as Linux names it."""
        return machine_for(self.version["Arch"])

    @property
    def controllers(self) -> list[str]:
        return [name for name, key in CONTROLLERS.items() if self.info.get(key)]

    @property
    def has_containerd_store(self) -> bool:
        """There, one name and one id may stand for an image's forms for several platforms."""
        return ["driver-type", "io.containerd.snapshotter.v1"] in (
            self.info.get("DriverStatus") or ()
        )

    @property
    def inspects_platforms(self) -> bool:
        newest = tuple(map(int, self.version["ApiVersion"].split(".")))
        return self.has_containerd_store and newest >= _PLATFORMS_API

    async def call(self, method: str, path: str, body: object = None, /, **params: object) -> Any:
        """`body` is a file to send, or else JSON. A parameter that is a dictionary is JSON too."""
        with _translated(), closing(await self._request(method, path, body, params)) as reply:
            content = await reply.content()
        # Podman may answer with a plain OK.
        return json.loads(content) if content.lstrip().startswith((b"{", b"[")) else None

    async def save(self, path: str, file: IO[bytes]) -> None:
        with _translated(), closing(await self._request("GET", path, None, {})) as reply:
            async for piece in reply.pieces():
                file.write(piece)

    async def inspect_image(self, name: str, **params: object) -> Any:
        """With the parameters `platform` and `manifests`, if `inspects_platforms`."""
        return await self.find("/v{}.{}/images/{}/json".format(*_PLATFORMS_API, name), **params)

    async def find(self, path: str, **params: object) -> Any:
        """None if there is no such thing."""
        try:
            return await self.call("GET", path, **params)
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
        request = self._request(method, path, body, params, headers)
        with _translated(), closing(await request) as reply:
            unfinished = b""
            async for piece in reply.pieces():
                *lines, unfinished = (unfinished + piece).split(b"\n")
                for line in lines:
                    yield _report(line)
            if unfinished.strip():
                yield _report(unfinished)

    async def connect(self, path: str, body: object = None, /, **params: object) -> DaemonStream:
        upgrade = {"Connection": "Upgrade", "Upgrade": "tcp"}
        with _translated():
            return (await self._request("POST", path, body, params, upgrade)).stream()

    async def _negotiate(self) -> None:
        self.version = await self.call("GET", "version")
        oldest, newest = (
            tuple(map(int, self.version[key].split("."))) for key in ("MinAPIVersion", "ApiVersion")
        )
        self._prefix = "/v{}.{}".format(*max(oldest, min(newest, _API)))
        self.info = await self.call("GET", "info")
        if self.is_podman and self.info.get("CgroupVersion") == "2":
            # Its account for Docker's clients looks for this controller in version 1 alone.
            controllers = (await self.call("GET", "libpod/info"))["host"]["cgroupControllers"]
            self.info["CpuCfsQuota"] = "cpu" in (controllers or ())

    async def _request(
        self,
        method: str,
        path: str,
        body: object,
        params: Mapping[str, object],
        headers: Mapping[str, str] | None = None,
    ) -> HttpConnection:
        query = {
            name: json.dumps(value) if isinstance(value, dict | bool) else str(value)
            for name, value in params.items()
            if value is not None
        }
        path = path if path.startswith("/") else f"{self._prefix}/{path}"
        target = f"{quote(path, '/:@')}?{urlencode(query)}"
        content: bytes | IO[bytes]
        if hasattr(body, "read"):
            kind, content = "x-tar", cast(IO[bytes], body)
        else:
            kind, content = "json", b"" if body is None else json.dumps(body).encode()
        try:
            connection = await HttpConnection.open(self.endpoint)
        except OSError as error:
            raise EngineError(UNREACHABLE, f"no connection ({error.strerror or error})") from None
        try:
            fields = {"Content-Type": f"application/{kind}", **(headers or {})}
            if (status := await connection.request(method, target, fields, content)) >= 400:
                said = (await connection.content()).decode(errors="replace")
                with suppress(ValueError, LookupError, TypeError):
                    said = json.loads(said)["message"]
                raise EngineError(status, said.strip())
        except BaseException:
            connection.close()
            raise
        return connection


def _report(line: bytes) -> dict[str, Any]:
    report: dict[str, Any] = json.loads(line.strip() or b"{}")
    if said := (report.get("errorDetail") or {}).get("message") or report.get("error"):
        raise EngineError(500, said)
    return report


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except BROKEN as error:
        raise EngineError(UNREACHABLE, f"the connection broke: {error}") from None
