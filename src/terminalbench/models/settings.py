"""This works out which model is meant, where it is, and with which protocol and key."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from ipaddress import ip_address
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, SecretStr, ValidationError

from terminalbench.core.errors import UsageError, suggest
from terminalbench.models.providers import (
    ANTHROPIC,
    GEMINI,
    OPENAI,
    PROTOCOLS,
    PROVIDERS,
    ApiProtocol,
    KnownProvider,
    maker_of,
    provider_at,
)

ENDPOINTS: Mapping[ApiProtocol, str] = {
    "openai-chat": "/chat/completions",
    "openai-responses": "/responses",
    "anthropic": "/v1/messages",
}
"""What each protocol appends to a base URL."""

_ACCOUNT_HEADERS = {"OPENAI_ORG_ID": "openai-organization", "OPENAI_PROJECT_ID": "openai-project"}
_REFUSED_PARAMS = {
    "model": "name the model as the MODEL argument",
    "messages": "the agent writes the messages",
    "input": "the agent writes the messages",
    "stream": "replies are streamed wherever the server can",
    "api_key": "use --model-api-key, which is never stored",
    "api_base": "use --model-base-url",
    "base_url": "use --model-base-url",
    "extra_headers": "set OPENAI_CUSTOM_HEADERS or ANTHROPIC_CUSTOM_HEADERS to 'Name: value' lines",
}

_Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Prices(BaseModel):
    """These are US dollars per million tokens. Cached tokens cost what input does unless given."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    input: _Amount
    output: _Amount
    cache_read: _Amount | None = None
    cache_write: _Amount | None = None


class ModelParams(BaseModel):
    """These are `--model-params`. Any key that is not named here goes into the request's body."""

    model_config = ConfigDict(frozen=True, extra="allow")

    request_timeout: _Amount = Field(
        default=600, gt=0, validation_alias=AliasChoices("request_timeout", "timeout")
    )
    """Seconds for which the server may send nothing."""
    max_retries: int = Field(default=6, ge=0, le=100)
    retry_delay: _Amount = 1
    """Seconds before the first retry. Each later wait is twice as long."""
    prices: Prices | None = None
    context_limit: int | None = Field(default=None, gt=0)
    """In tokens, in place of the listed size."""
    prompt_caching: bool = True
    """Anthropic's, which must be asked for. OpenAI's is automatic."""
    extra_body: dict[str, Any] = {}
    """More of the body, as users of the SDKs write it."""

    @property
    def body(self) -> dict[str, Any]:
        return (self.model_extra or {}) | self.extra_body


class ModelSettings(BaseModel):
    """`resolve_model` makes these. The key and the headers are in no repr and no dump."""

    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)

    name: str
    protocol: ApiProtocol
    base_url: str
    params: dict[str, Any] = {}
    other_protocols: tuple[ApiProtocol, ...] = ()
    """The server may speak these too."""
    served_as: tuple[str, ...] = Field(exclude=True)
    """The names that the server may know the model by, the likeliest first."""
    api_key: SecretStr | None = Field(default=None, repr=False, exclude=True)
    key_advice: str = Field(exclude=True)
    """What to do if the server refuses the key."""
    headers: dict[str, SecretStr] = Field(default={}, repr=False, exclude=True)

    @property
    def url(self) -> str:
        return self.base_url + ENDPOINTS[self.protocol]

    @property
    def root(self) -> str:
        """The URL below which every protocol has its route."""
        return self.base_url + ("/v1" if self.protocol == "anthropic" else "")


def resolve_model(
    name: str,
    *,
    protocol: str | None = None,
    base_url: str | None = None,
    api_key: str | None = None,
    params: Mapping[str, Any] | None = None,
    agent_protocol: ApiProtocol | None = None,
    environ: Mapping[str, str] | None = None,
) -> ModelSettings:
    """Complete what the user gave from the providers' usual variables, or raise `UsageError`."""
    environ = os.environ if environ is None else environ
    name = name.strip()
    if not name:
        raise UsageError("The model's name is empty. Give it after the harness: terminus2 MODEL.")
    stated = _checked_protocol(protocol) if protocol else None
    prefix, _, bare = name.partition("/")
    named = PROVIDERS.get(prefix) if bare else None
    if base_url is None:
        provider = _provider_for(name, named, stated or agent_protocol, environ)
        base_url = _url_of(provider, environ)
    else:
        base_url = _checked_url(base_url, "--model-base-url")
        spoken_there = stated or _protocol_in(base_url) or agent_protocol
        family = ANTHROPIC if spoken_there == "anthropic" else OPENAI
        provider = _provider_behind(base_url, named, family, environ)

    is_hosted = urlsplit(base_url).hostname == provider.host
    spoken = _protocols(stated or _protocol_in(base_url), provider, base_url, environ)
    if is_hosted and provider in (OPENAI, ANTHROPIC):
        name = _makers_own_name(name, provider)
    wanted = agent_protocol or provider.protocols[0]
    # OpenAI serves these families over Responses only.
    if is_hosted and provider is OPENAI and {"codex", "pro"} & set(name.split("-")):
        wanted = "openai-responses"
    chosen = wanted if wanted in spoken else spoken[0]
    key, advice = _find_key(api_key, provider, base_url, environ)
    return ModelSettings(
        name=name,
        protocol=chosen,
        other_protocols=tuple(other for other in spoken if other != chosen),
        base_url=_base_of(base_url, chosen, provider),
        served_as=_served_as(name, named, provider, base_url, environ),
        api_key=key,
        key_advice=advice,
        headers=_headers(provider, base_url, environ),
        params=_checked_params(params or {}),
    )


def _provider_for(
    name: str, named: KnownProvider | None, protocol: ApiProtocol | None, environ: Mapping[str, str]
) -> KnownProvider:
    """Whose address to take, where the user gave none."""
    family = ANTHROPIC if protocol == "anthropic" else OPENAI
    provider = named or maker_of(name) or family
    is_set_up = _first_set(provider.url_variables + provider.key_variables, environ)
    if protocol and provider in (OPENAI, ANTHROPIC):
        is_set_up = None  # The protocol says which of these two is meant.
    # A gateway serves other makers' models under such names.
    has_gateway = provider.is_maker and _first_set(family.url_variables, environ)
    return family if has_gateway and not is_set_up else provider


def _url_of(provider: KnownProvider, environ: Mapping[str, str]) -> str:
    if variable := _first_set(provider.url_variables, environ):
        return _checked_url(environ[variable], variable)
    if provider.url is None:
        raise UsageError(
            f"{provider.name}/ names a server of your own. Give its address with --model-base-url "
            f"or in {provider.url_variables[-1]}."
        )
    return provider.url


def _provider_behind(
    url: str, named: KnownProvider | None, family: KnownProvider, environ: Mapping[str, str]
) -> KnownProvider:
    """Whose variables apply to an address that the user gave."""
    candidates = (*filter(None, [named]), family, *PROVIDERS.values())
    if owner := provider_at(url) or next((p for p in candidates if _names(p, url, environ)), None):
        return owner
    is_family = named in (None, OPENAI, ANTHROPIC)
    if named and not is_family and (not named.is_maker or _first_set(named.key_variables, environ)):
        return named
    return family


def _names(provider: KnownProvider, url: str, environ: Mapping[str, str]) -> bool:
    """Whether one of the provider's variables names the server at `url`."""
    origins = (environ.get(name, "").strip().split("/")[:3] for name in provider.url_variables)
    return url.split("/")[:3] in origins


def _is_trusted(provider: KnownProvider, url: str, environ: Mapping[str, str]) -> bool:
    """Whether the provider's key may go to `url`."""
    host = urlsplit(url).hostname or ""
    with suppress(ValueError):
        if ip_address(host).is_loopback:
            return True
    is_own_server = not provider.url and not _first_set(provider.url_variables, environ)
    is_its_own = host == provider.host and url.startswith("https:")
    return host == "localhost" or is_its_own or is_own_server or _names(provider, url, environ)


def _served_as(
    name: str,
    named: KnownProvider | None,
    provider: KnownProvider,
    url: str,
    environ: Mapping[str, str],
) -> tuple[str, ...]:
    bare = name.removeprefix(f"{named.name}/") if named else name
    if bare == name or not named:
        return (name,)
    # Gateways, which the variables of OpenAI and Anthropic often name, keep a maker's prefix.
    is_direct = named is provider and provider not in (OPENAI, ANTHROPIC)
    is_direct = is_direct and (provider_at(url) is provider or _names(provider, url, environ))
    return (bare, name) if is_direct or not named.is_maker else (name, bare)


def _first_set(variables: tuple[str, ...], environ: Mapping[str, str]) -> str | None:
    return next((name for name in variables if environ.get(name, "").strip()), None)


def _checked_protocol(protocol: str) -> ApiProtocol:
    if protocol not in PROTOCOLS:
        raise UsageError(
            f"--model-api-protocol: {protocol!r} is not one of {', '.join(PROTOCOLS)}."
            + suggest(protocol, PROTOCOLS)
        )
    return protocol


def _protocols(
    stated: ApiProtocol | None, provider: KnownProvider, url: str, environ: Mapping[str, str]
) -> tuple[ApiProtocol, ...]:
    """Those that the server may speak. Any kind of server may stand in for OpenAI's."""
    if stated:
        return (stated,)
    is_unknown = provider is OPENAI or (
        provider is ANTHROPIC and not _names(provider, url, environ)
    )
    return PROTOCOLS if is_unknown and not provider_at(url) else provider.protocols


def _protocol_in(url: str) -> ApiProtocol | None:
    if urlsplit(url).path.removesuffix("/v1").endswith("/anthropic"):
        return "anthropic"
    return next((protocol for protocol in PROTOCOLS if url.endswith(ENDPOINTS[protocol])), None)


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


def _base_of(url: str, protocol: ApiProtocol, provider: KnownProvider) -> str:
    """Accept the URL with or without `/v1`, and with the endpoint already on it."""
    if url.endswith(ENDPOINTS[protocol]):
        return url.removesuffix(ENDPOINTS[protocol])
    if protocol == "anthropic":
        return url.removesuffix("/v1")
    if provider is GEMINI and url.endswith("/v1beta"):  # Its variable names the native API.
        return f"{url}/openai"
    if urlsplit(url).path:
        return url
    return provider.url if provider.url and provider_at(url) else f"{url}/v1"


def _makers_own_name(name: str, provider: KnownProvider) -> str:
    own = name.removeprefix(f"{provider.name}/")
    if not own or "/" in own:
        raise UsageError(
            f"{name!r} is not a model of {provider.host}. For another provider or your own server, "
            "give its address with --model-base-url and the name that it knows the model by."
            + suggest(name.partition("/")[0], PROVIDERS)
        )
    return own


def _find_key(
    given: str | None, provider: KnownProvider, url: str, environ: Mapping[str, str]
) -> tuple[SecretStr | None, str]:
    """The key, and what to do if the server refuses it."""
    source, key = "--model-api-key", (given or "").strip()
    is_trusted = _is_trusted(provider, url, environ)
    variable = _first_set(provider.key_variables, environ)
    if not key and variable and is_trusted:
        source, key = variable, environ[variable].strip()
    if not (key.isascii() and key.isprintable()):
        raise UsageError(f"{source} holds a line break or a character that is not ASCII.")
    withheld = ""
    if not is_trusted and (headers := _first_set((provider.variable("CUSTOM_HEADERS"),), environ)):
        withheld = f" To send it {headers}, put its URL in {provider.url_variables[0]}."
    if key:
        return SecretStr(key), f"Check the key in {source}.{withheld}"
    usual = variable or provider.key_variables[0]
    if provider_at(url):
        raise UsageError(
            f"{provider.host} needs an API key. Set {usual} or pass --model-api-key. "
            "For a server of your own, pass --model-base-url."
        )
    if is_trusted:
        return None, f"No key was given: set --model-api-key or {usual}."
    return None, (
        f"No key was sent, since {usual} goes only to {provider.host or 'its own server'}, to the "
        f"URL in {provider.url_variables[0]} and to loopback. Give this server's key with "
        "--model-api-key, which also takes a variable: --model-api-key '${MY_KEY}'." + withheld
    )


def _headers(provider: KnownProvider, url: str, environ: Mapping[str, str]) -> dict[str, SecretStr]:
    """Those that the providers' SDKs would take from the environment. They may hold keys."""
    if not _is_trusted(provider, url, environ):
        return {}
    headers = {}
    if provider is OPENAI:
        headers = {name: environ.get(variable, "") for variable, name in _ACCOUNT_HEADERS.items()}
    for line in environ.get(provider.variable("CUSTOM_HEADERS"), "").splitlines():
        name, _, value = line.partition(":")
        headers[name.strip().lower()] = value.strip()
    return {name: SecretStr(value) for name, value in headers.items() if value}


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
