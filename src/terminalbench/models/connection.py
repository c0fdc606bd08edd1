"""One try at one request, through the provider's SDK. Importing this module is slow."""

import asyncio
import json
from collections.abc import AsyncIterator, Sequence
from types import ModuleType
from typing import Any

import httpx2
from pydantic_core import to_json

from terminalbench.models.failures import Cause, Failure, diagnose, quote, retry_after
from terminalbench.models.model import Message, Reply, Tool
from terminalbench.models.pricing import PriceList
from terminalbench.models.settings import ENDPOINTS, ModelParams, ModelSettings
from terminalbench.models.wire import DIALECTS, load

MAX_BODY_BYTES = 8 * 2**20
CONNECT_TIMEOUT = 30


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
            timeout=httpx2.Timeout(None, connect=CONNECT_TIMEOUT),
            # Uncompressed, the bytes that we count are the bytes that we hold.
            default_headers={"Accept-Encoding": "identity"},
            http_client=self._sdk.DefaultAsyncHttpxClient(
                limits=httpx2.Limits(max_connections=None, max_keepalive_connections=100),
                event_hooks={"response": [_bound]},
            ),
        )

    async def ask(self, name: str, messages: Sequence[Message], tools: Sequence[Tool]) -> Reply:
        """Raises `Failure`."""
        request = self._dialect.write(messages, tools, self._params) | {"model": name}
        response = await self._post(to_json(request))
        if len(response.content) > MAX_BODY_BYTES:
            raise Failure(Cause.REQUEST, f"sent a reply of over {MAX_BODY_BYTES >> 20} MiB")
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
            async with asyncio.timeout(seconds):
                response: httpx2.Response = await self._client.post(
                    self._endpoint, content=content, cast_to=httpx2.Response
                )
                return response
        except TimeoutError:
            failure = Failure(Cause.TRANSIENT, f"did not reply in {seconds:g} s (request_timeout)")
        except self._sdk.APIStatusError as error:
            failure = self._refusal(error.response, error.response.text)
        except (self._sdk.APIConnectionError, httpx2.HTTPError) as error:
            reason = error.__cause__ or error
            said = quote(str(reason), self._key) or type(reason).__name__
            if isinstance(reason, httpx2.ConnectError | httpx2.ConnectTimeout):
                failure = Failure(Cause.UNREACHABLE, f"could not be reached: {said}")
            else:
                failure = Failure(Cause.TRANSIENT, f"broke off: {said}")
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


class _BoundedStream(httpx2.AsyncByteStream):
    """Ends just past the limit. The SDKs read any body whole, an error's too."""

    def __init__(self, stream: httpx2.AsyncByteStream) -> None:
        self._stream = stream

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for chunk in self._stream:
            yield chunk
            size += len(chunk)
            if size > MAX_BODY_BYTES:
                return

    async def aclose(self) -> None:
        await self._stream.aclose()


async def _bound(response: httpx2.Response) -> None:
    assert isinstance(response.stream, httpx2.AsyncByteStream)
    response.stream = _BoundedStream(response.stream)
