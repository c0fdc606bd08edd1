"""Which model, where, over which protocol and with which key."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_args
from urllib.parse import urlsplit

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, SecretStr, ValidationError

from terminalbench.errors import UsageError, suggest

ApiProtocol = Literal["openai-chat", "openai-responses", "anthropic"]
PROTOCOLS: tuple[ApiProtocol, ...] = get_args(ApiProtocol)
ENDPOINTS: Mapping[ApiProtocol, str] = {
    "openai-chat": "/chat/completions",
    "openai-responses": "/responses",
    "anthropic": "/v1/messages",
}
"""What each protocol appends to a base URL."""


@dataclass(frozen=True)
class Provider:
    prefix: str
    host: str
    url_variables: tuple[str, ...]
    key_variables: tuple[str, ...]


OPENAI = Provider(
    "openai/", "api.openai.com", ("OPENAI_BASE_URL", "OPENAI_API_BASE"), ("OPENAI_API_KEY",)
)
ANTHROPIC = Provider(
    "anthropic/",
    "api.anthropic.com",
    ("ANTHROPIC_BASE_URL",),
    ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
)

_REFUSED_PARAMS = {
    "model": "name the model as the MODEL argument",
    "messages": "the agent writes the messages",
    "input": "the agent writes the messages",
    "stream": "replies are read whole",
    "api_key": "use --model-api-key, which is never stored",
    "api_base": "use --model-base-url",
    "base_url": "use --model-base-url",
    "extra_headers": "set OPENAI_CUSTOM_HEADERS or ANTHROPIC_CUSTOM_HEADERS to 'Name: value' lines",
}

_Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Prices(BaseModel):
    """US dollars for a million tokens. Cached tokens cost what input does unless given."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    input: _Amount
    output: _Amount
    cache_read: _Amount | None = None
    cache_write: _Amount | None = None


class ModelParams(BaseModel):
    """`--model-params`. The keys named here are ours; every other goes into the request's body."""

    model_config = ConfigDict(frozen=True, extra="allow")

    request_timeout: _Amount = Field(
        default=600, gt=0, validation_alias=AliasChoices("request_timeout", "timeout")
    )
    """Seconds for one try, from connecting to the reply's last byte."""
    max_retries: int = Field(default=6, ge=0, le=100)
    retry_delay: _Amount = 1
    """Seconds before the first retry. Each later wait is twice as long."""
    prices: Prices | None = None
    prompt_caching: bool = True
    """Anthropic's, which must be asked for. OpenAI's is automatic."""
    extra_body: dict[str, Any] = {}
    """More of the body, as users of the SDKs write it."""

    @property
    def body(self) -> dict[str, Any]:
        return (self.model_extra or {}) | self.extra_body


class ModelSettings(BaseModel):
    """Made by `resolve_model`. The key is in no repr and no dump."""

    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)

    name: str
    protocol: ApiProtocol
    base_url: str
    api_key: SecretStr | None = Field(default=None, repr=False, exclude=True)
    params: dict[str, Any] = {}

    @property
    def provider(self) -> Provider:
        """Whose protocol this is."""
        return _provider_of(self.protocol)

    @property
    def url(self) -> str:
        return self.base_url + ENDPOINTS[self.protocol]


def resolve_model(
    name: str,
    *,
    protocol: str | None = None,
    base_url: str | None = None,
    api_key: str | None = None,
    params: Mapping[str, Any] | None = None,
    environ: Mapping[str, str] | None = None,
) -> ModelSettings:
    """Complete what the user gave from the providers' usual variables, or raise `UsageError`."""
    environ = os.environ if environ is None else environ
    name = name.strip()
    if not name:
        raise UsageError("The model's name is empty. Give it after the harness: terminus2 MODEL.")
    if base_url is not None:
        base_url = _checked_url(base_url, "--model-base-url")
    chosen = _checked_protocol(protocol) if protocol else _infer_protocol(name, base_url, environ)
    provider = _provider_of(chosen)
    if base_url is None:
        variable = _first_set(provider.url_variables, environ)
        base_url = (
            _checked_url(environ[variable], variable) if variable else f"https://{provider.host}"
        )

    host = urlsplit(base_url).hostname
    if host == provider.host:
        name = _providers_own_name(name, provider)
    # OpenAI serves these families over Responses only.
    if not protocol and host == OPENAI.host and {"codex", "pro"} & set(name.split("-")):
        chosen = "openai-responses"
    return ModelSettings(
        name=name,
        protocol=chosen,
        base_url=_base_of(base_url, chosen),
        api_key=_find_key(api_key, provider, host, environ),
        params=_checked_params(params or {}),
    )


def _provider_of(protocol: ApiProtocol) -> Provider:
    return ANTHROPIC if protocol == "anthropic" else OPENAI


def _first_set(variables: tuple[str, ...], environ: Mapping[str, str]) -> str | None:
    return next((name for name in variables if environ.get(name, "").strip()), None)


def _checked_protocol(protocol: str) -> ApiProtocol:
    if protocol not in PROTOCOLS:
        raise UsageError(
            f"--model-api-protocol: {protocol!r} is not one of {', '.join(PROTOCOLS)}."
            + suggest(protocol, PROTOCOLS)
        )
    return protocol


def _infer_protocol(name: str, base_url: str | None, environ: Mapping[str, str]) -> ApiProtocol:
    if base_url:
        for protocol, endpoint in ENDPOINTS.items():
            if base_url.endswith(endpoint):
                return protocol
        is_anthropic = urlsplit(base_url).hostname == ANTHROPIC.host
        is_anthropic |= urlsplit(base_url).path.removesuffix("/v1").endswith("/anthropic")
    else:
        # A gateway may serve Anthropic's models over OpenAI's protocol.
        only_gateway = _first_set(OPENAI.url_variables, environ) and not _first_set(
            ANTHROPIC.url_variables + ANTHROPIC.key_variables, environ
        )
        is_anthropic = name.startswith((ANTHROPIC.prefix, "claude")) and not only_gateway
    return "anthropic" if is_anthropic else "openai-chat"


def _checked_url(url: str, source: str) -> str:
    """The URL is never quoted back: a mistaken one may hold a key."""
    url = url.strip().rstrip("/")
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or not url.isprintable() or " " in url:
        problem = "is not an http or https URL" if url else "is empty"
        raise UsageError(f"{source} {problem}. Write it like http://localhost:8000/v1.")
    if "@" in parts.netloc or "?" in url or "#" in url:
        raise UsageError(
            f"{source} may not hold a user, a password or a query, because it is stored with the "
            "results. Give the key with --model-api-key."
        )
    return url


def _base_of(url: str, protocol: ApiProtocol) -> str:
    """Accept the URL with or without `/v1`, and with the endpoint already on it."""
    if url.endswith(ENDPOINTS[protocol]):
        return url.removesuffix(ENDPOINTS[protocol])
    if protocol == "anthropic":
        return url.removesuffix("/v1")
    return url if urlsplit(url).path else f"{url}/v1"


def _providers_own_name(name: str, provider: Provider) -> str:
    own = name.removeprefix(provider.prefix)
    if not own or "/" in own:
        raise UsageError(
            f"{name!r} is not a model of {provider.host}. For another provider or your own server, "
            "give its address with --model-base-url and the name that it knows the model by."
        )
    return own


def _find_key(
    given: str | None, provider: Provider, host: str | None, environ: Mapping[str, str]
) -> SecretStr | None:
    hosted = host in (OPENAI.host, ANTHROPIC.host)
    variables = () if hosted and host != provider.host else provider.key_variables
    source, key = "--model-api-key", (given or "").strip()
    if not key and (variable := _first_set(variables, environ)):
        source, key = variable, environ[variable].strip()
    if not key and hosted:
        how = f"Set {variables[0]} or pass" if variables else "Pass"
        raise UsageError(
            f"{host} needs an API key. {how} --model-api-key. "
            "For a server of your own, pass --model-base-url."
        )
    if not (key.isascii() and key.isprintable()):
        raise UsageError(f"{source} holds a line break or a character that is not ASCII.")
    return SecretStr(key) if key else None


def _checked_params(params: Mapping[str, Any]) -> dict[str, Any]:
    try:
        json.dumps(dict(params), allow_nan=False, ensure_ascii=False).encode()
        body = ModelParams.model_validate(params).body
    except ValidationError as error:
        problems = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
        raise UsageError(f"--model-params: {'; '.join(problems)}.") from None
    except (TypeError, ValueError) as error:
        raise UsageError(f"--model-params must be plain JSON: {error}.") from None
    for key, instead in _REFUSED_PARAMS.items():
        if body.get(key):
            raise UsageError(f"--model-params cannot set {key!r}: {instead}.")
    return dict(params)
