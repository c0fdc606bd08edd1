"""This talks to a run's model server, and alone holds the real key."""

import ssl
import urllib.request
from collections.abc import Mapping
from contextlib import suppress
from urllib.parse import urljoin, urlsplit

import aiohttp

from terminalbench.core.errors import Fault, Party
from terminalbench.core.redaction import Redactor
from terminalbench.core.timers import running_time
from terminalbench.models.failures import Cause, Failure, diagnose, quote, retry_after
from terminalbench.models.pricing import PriceList
from terminalbench.models.providers import ANTHROPIC, OPENAI, ApiProtocol, provider_at
from terminalbench.models.settings import ModelParams, ModelSettings
from terminalbench.models.usage import Meter
from terminalbench.models.wire.dialect import load

MAX_REPLY_BYTES = 8 * 2**20

_ANTHROPIC_VERSION = "2023-06-01"
_CONNECT_TIMEOUT = 30
_LISTING_TIMEOUT = 10
_MAX_REDIRECTS = 3
_ALREADY_CLOSED = 1
"""A connection that breaks within these seconds, with no response, is taken for a stale one."""


class ModelEndpoint:
    """This is the server, with what a run has learnt of it. Make it in the event loop."""

    def __init__(self, settings: ModelSettings, prices: PriceList, meter: Meter) -> None:
        self.settings, self.prices, self.meter = settings, prices, meter
        self.params = ModelParams.model_validate(settings.params)
        self.provider = provider_at(settings.base_url)
        self.context_limit = self.params.context_limit or prices.context_limit
        self.was_reached = self.has_answered = False
        self.names = settings.served_as
        self.protocols: dict[tuple[ApiProtocol, bool], ApiProtocol] = {}
        """For the protocol that was wanted, with or without tools, the one that was answered."""
        self.tries_begun = self.tries_ended = 0
        self.announced: set[str] = set()
        """The adjustments that the user has been told of."""
        self._key = settings.api_key.get_secret_value() if settings.api_key else None
        self._own_headers = {name: v.get_secret_value() for name, v in settings.headers.items()}
        self.redactor = Redactor([self._key or "", *self._own_headers.values()])
        self._session = _open_session(settings.root, self.params.request_timeout)

    def protocols_for(self, agents: ApiProtocol | None, *, has_tools: bool) -> list[ApiProtocol]:
        """Those to try in turn, for an agent that speaks that one, or for one of ours."""
        spoken = [self.settings.protocol, *self.settings.other_protocols]
        wanted = agents or self.settings.protocol
        if settled := self.protocols.get((wanted, has_tools)):
            return [settled]
        # OpenAI's newer models take tools over Responses only.
        if not agents and has_tools and self.provider is OPENAI:
            wanted = "openai-responses"
        return sorted(spoken, key=lambda protocol: protocol != wanted)

    async def post(
        self, path: str, headers: Mapping[str, str], body: bytes
    ) -> aiohttp.ClientResponse:
        """Gives a response with the status 200, unread. Raises `Failure`."""
        url, headers = self.settings.root + path, self._headers(headers, path)
        try:
            for redirects in range(_MAX_REDIRECTS + 1):
                response = await self._post(url, headers, body)
                self.was_reached = True
                if response.status == 200:
                    return response
                content = await self.read(response)
                moved = urljoin(url, response.headers.get("location", ""))
                is_moved = response.status in (307, 308) and redirects < _MAX_REDIRECTS
                # The key must not follow to another host.
                if not is_moved or urlsplit(moved)[:2] != urlsplit(url)[:2]:
                    break
                url = moved
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            # These errors carry the request, key included, so none is kept as a cause.
            raise self.breakage(error) from None
        raise self.failure(response.status, content, response.headers)

    async def _post(
        self, url: str, headers: Mapping[str, str], body: bytes
    ) -> aiohttp.ClientResponse:
        """A server may close a connection unannounced, as llama.cpp does after each stream."""

        async def send() -> aiohttp.ClientResponse:
            data = aiohttp.BytesPayload(body, content_type="application/json")
            return await self._session.post(url, data=data, headers=headers, allow_redirects=False)

        began = running_time()
        try:
            return await send()
        except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError, ConnectionResetError):
            if not self.was_reached or running_time() - began > _ALREADY_CLOSED:
                raise
        return await send()

    async def read(self, response: aiohttp.ClientResponse) -> bytes:
        async with response:
            content = await read_bounded(response.content, MAX_REPLY_BYTES)
        if content is None:
            raise Failure(Cause.TRANSIENT, f"sent a reply of over {MAX_REPLY_BYTES >> 20} MiB")
        return content

    async def served_context(self) -> int | None:
        """The context's size, as vLLM, SGLang and llama.cpp list it. They may set less than the
        model has."""
        if self.params.context_limit or self.provider:
            return self.context_limit
        timeout, headers = aiohttp.ClientTimeout(_LISTING_TIMEOUT), self._headers({}, "/models")
        with suppress(aiohttp.ClientError, OSError, Failure, ValueError, LookupError, TypeError):
            url = f"{self.settings.root}/models"
            response = await self._session.get(
                url, headers=headers, timeout=timeout, allow_redirects=False
            )
            models = load(await self.read(response))["data"]
            for model in models:
                match model:
                    case {"max_model_len": int(size)} | {"meta": {"n_ctx": int(size)}} if size > 0:
                        if len(models) == 1 or model["id"] in self.names:
                            return size
        return self.context_limit

    def failure(self, status: int, content: bytes, headers: Mapping[str, str]) -> Failure:
        text, wait = content.decode(errors="replace"), retry_after(headers)
        cause = diagnose(status, text, self.params.body, wait)
        detail = f"answered {status}: {self.quote(content)}"
        content = self.redactor.content(content)
        return Failure(cause, detail, status=status, content=content, retry_after=wait)

    def quote(self, content: bytes) -> str:
        said = quote(content.decode(errors="replace"), self._key)
        return self.redactor.text(said) or "an empty body"

    def breakage(self, error: Exception) -> Failure:
        if isinstance(error, aiohttp.ClientHttpProxyError):  # Its text may have the proxy's login.
            return Failure(
                Cause.UNREACHABLE, f"could not be reached: the proxy said {error.status}"
            )
        said = quote(str(error), self._key) or type(error).__name__
        if isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
            return Failure(Cause.UNREACHABLE, f"could not be reached: {said}")
        self.was_reached = True
        if isinstance(error, TimeoutError):
            seconds = self.params.request_timeout
            return Failure(Cause.TRANSIENT, f"sent nothing for {seconds:g} s (request_timeout)")
        return Failure(Cause.TRANSIENT, f"broke off: {said}")

    def fault(self, failure: Failure, tries: int = 1) -> Fault:
        """A fault that every other trial would meet too stops the run, and says what to fix."""
        settings = self.settings
        used_up = "The account's credit or quota is used up: add to it, or use another key."
        address = (
            "Check the model's name, --model-base-url and "
            f"--model-api-protocol (now {settings.protocol})."
        )
        fixes = {
            **dict.fromkeys((Cause.KEY, Cause.FORBIDDEN), settings.key_advice),
            **dict.fromkeys((Cause.QUOTA, Cause.THROTTLED_OR_QUOTA), used_up),
            **dict.fromkeys((Cause.UNKNOWN_MODEL, Cause.NO_ROUTE), address),
            Cause.PARAMETER: "Check --model-params.",
        }
        if not self.has_answered:
            fixes[Cause.REQUEST] = "It has accepted no request. Check how the server was started."
        if not self.was_reached:
            fixes[Cause.UNREACHABLE] = "Check --model-base-url, and that the server is running."
        fix = fixes.get(failure.cause)
        sentences = (
            f"Model {settings.name!r} at {settings.url} {failure.detail}.",
            f"Gave up after {tries} tries." if tries > 1 else None,
            fix,
        )
        return Fault(Party.MODEL, " ".join(filter(None, sentences)), stops_run=fix is not None)

    async def aclose(self) -> None:
        await self._session.close()

    def _headers(self, theirs: Mapping[str, str], path: str) -> dict[str, str]:
        headers, to_messages = (
            {"accept-encoding": "identity", **theirs},
            path.startswith("/messages"),
        )
        if to_messages:
            headers.setdefault("anthropic-version", _ANTHROPIC_VERSION)
        if self._key and to_messages:
            headers["x-api-key"] = self._key
        # Other servers of Anthropic's protocol differ in which of the two they read.
        if self._key and not (to_messages and self.provider is ANTHROPIC):
            headers["authorization"] = f"Bearer {self._key}"
        return headers | self._own_headers


async def read_bounded(stream: aiohttp.StreamReader, limit: int) -> bytes | None:
    """None if there is more than `limit`."""
    content = bytearray()
    async for piece in stream.iter_any():
        content += piece
        if len(content) > limit:
            return None
    return bytes(content)


def _open_session(url: str, longest_silence: float) -> aiohttp.ClientSession:
    address = urlsplit(url)
    proxies = {} if urllib.request.proxy_bypass(address.netloc) else urllib.request.getproxies()
    proxy = proxies.get(address.scheme) or proxies.get("all")
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, ssl=address.scheme != "https" or _trust()),
        cookie_jar=aiohttp.DummyCookieJar(),
        proxy=proxy and (proxy if "://" in proxy else f"http://{proxy}"),
        timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_TIMEOUT, sock_read=longest_silence),
    )


def _trust() -> ssl.SSLContext:
    """As the SDKs have it: the system's certificates on every platform, or SSL_CERT_FILE's."""
    import httpx2

    return httpx2.create_ssl_context()
