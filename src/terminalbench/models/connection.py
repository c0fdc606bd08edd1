"""One try at one request, through the provider's SDK. Importing this module is slow."""

import json
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import aiohttp
import httpx2
from pydantic_core import to_json

from terminalbench import timers
from terminalbench.models import http
from terminalbench.models.failures import Cause, Failure, diagnose, quote, retry_after
from terminalbench.models.model import Message, Reply, Tool
from terminalbench.models.pricing import PriceList
from terminalbench.models.settings import ENDPOINTS, ModelParams, ModelSettings
from terminalbench.models.wire import DIALECTS, load


class Connection:
    def __init__(self, settings: ModelSettings, params: ModelParams) -> None:
        self.prices = PriceList(settings.name, settings.base_url, params.prices)
        self._params = params
        self._dialect = DIALECTS[settings.protocol]
        self._endpoint = ENDPOINTS[settings.protocol]
        self._key = settings.api_key.get_secret_value() if settings.api_key else None
        self._sdk, client_class = _import_sdk(settings)
        self._client = client_class(
            # Given no key, an SDK refuses to start or looks for one of its own.
            api_key=self._key or "EMPTY",
            base_url=settings.base_url,
            max_retries=0,
            timeout=None,
            http_client=self._sdk.DefaultAsyncHttpxClient(transport=_Transport(settings.base_url)),
        )

    async def ask(self, name: str, messages: Sequence[Message], tools: Sequence[Tool]) -> Reply:
        """Raises `Failure`."""
        request = self._dialect.write(messages, tools, self._params) | {"model": name}
        response = await self._post(to_json(request))
        try:
            body = load(response.text)
            if isinstance(body, dict) and body.get("error"):
                raise self._refusal(response, json.dumps({"error": body["error"]}))
            answer = self._dialect.read(body)
        except (ValueError, RecursionError):
            said = quote(response.text, self._key) or "an empty body"
            raise Failure(Cause.TRANSIENT, f"sent something that is not a reply: {said}") from None
        return answer.priced(self.prices)

    async def aclose(self) -> None:
        await self._client.close()

    async def _post(self, content: bytes) -> httpx2.Response:
        # The SDKs' errors carry the request, key included, so none is kept as a cause.
        seconds = self._params.request_timeout
        try:
            async with timers.timeout(seconds):
                response: httpx2.Response = await self._client.post(
                    self._endpoint, content=content, cast_to=httpx2.Response
                )
                return response
        except self._sdk.APIStatusError as error:
            failure = self._refusal(error.response, error.response.text)
        except (self._sdk.APIConnectionError, aiohttp.ClientError, Failure) as error:
            # Whether the transport's errors come wrapped differs from one SDK to the other.
            reason = (isinstance(error, self._sdk.APIConnectionError) and error.__cause__) or error
            failure = reason if isinstance(reason, Failure) else http.breakage(reason, self._key)
        except TimeoutError:
            failure = Failure(Cause.TRANSIENT, f"did not reply in {seconds:g} s (request_timeout)")
        raise failure

    def _refusal(self, response: httpx2.Response, body: str) -> Failure:
        return Failure(
            diagnose(response.status_code, body, self._params.body),
            f"answered {response.status_code}: {quote(body, self._key) or response.reason_phrase}",
            retry_after(response.headers),
        )


def _import_sdk(settings: ModelSettings) -> tuple[ModuleType, Any]:
    if settings.protocol == "anthropic":
        import anthropic

        return anthropic, anthropic.AsyncAnthropic
    import openai

    return openai, openai.AsyncOpenAI


class _Transport(httpx2.AsyncBaseTransport):
    """The SDKs' own takes longer than the rest of a turn, and longer with each open connection."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._session: aiohttp.ClientSession | None = None

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        self._session = self._session or http.open_session(self._url)
        response = await self._session.request(
            request.method,
            str(request.url),
            headers=request.headers.multi_items(),
            data=await request.aread(),
            allow_redirects=False,
        )
        content = await http.read_reply(response)
        # It is decoded by now.
        headers = [pair for pair in response.raw_headers if pair[0].lower() != b"content-encoding"]
        return httpx2.Response(response.status, headers=headers, content=content)

    async def aclose(self) -> None:
        if self._session:
            await self._session.close()
