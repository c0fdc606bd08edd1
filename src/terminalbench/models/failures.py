"""This decides what a server's response means, for every protocol and every agent.

A response is a reply, a refusal, a full context, a passing failure, or a mistake in the settings.
The provider's codes decide first, then its status, and its words only where those say too little.
"""

import json
import math
import re
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from enum import Enum, auto

_QUOTED_CHARACTERS = 400
_READ_CHARACTERS = 10_000


class Cause(Enum):
    """This says why a try gave no ordinary reply."""

    # The model's own doing.
    REFUSAL = auto()
    OUTPUT_LIMIT = auto()
    GARBLED = auto()
    """The server could not parse what the model wrote."""

    CRASH = auto()
    """A program's request gets a 500 again and again, from a server that answers others."""

    # The context is full.
    OVERFLOW = auto()

    # It may pass.
    TRANSIENT = auto()
    UNREACHABLE = auto()
    THROTTLED_OR_QUOTA = auto()
    SHARED_CONTEXT = auto()
    """llama.cpp has one context for all the requests under way, and that is full."""

    # A mistake in the settings.
    KEY = auto()
    FORBIDDEN = auto()
    """A 403, which is about the key unless a request in other words is accepted."""
    QUOTA = auto()
    UNKNOWN_MODEL = auto()
    NO_ROUTE = auto()
    PARAMETER = auto()
    UNTRANSLATABLE = auto()
    REQUEST = auto()
    """No rule knows it. It is about the content if a request in other words is accepted."""

    @property
    def passes(self) -> bool:
        """Whether the same request may well succeed later."""
        return self in _PASSING


_PASSING = (Cause.TRANSIENT, Cause.UNREACHABLE, Cause.THROTTLED_OR_QUOTA, Cause.SHARED_CONTEXT)


class Failure(Exception):
    """One try failed. `detail` completes "The server ...", and is free of the key."""

    def __init__(
        self,
        cause: Cause,
        detail: str,
        *,
        status: int = 0,
        content: bytes = b"",
        retry_after: float = 0,
    ) -> None:
        super().__init__(detail)
        self.cause, self.detail, self.retry_after = cause, detail, retry_after
        self.status, self.content = status, content
        """The server's answer, if there was one."""
        self.protocol: str | None = None
        """The one in which that is written."""


def _patterns(*rules: tuple[Cause, str]) -> list[tuple[Cause, re.Pattern[str]]]:
    return [(cause, re.compile(pattern)) for cause, pattern in rules]


_FINISH_REASONS = _patterns(
    (Cause.OUTPUT_LIMIT, r"(model_)?length|max_(output_)?tokens|model_context_window_exceeded"),
    (Cause.REFUSAL, r"content_filter.*|refusal|safety|sensitive|guardrail_intervened|recitation"),
    (Cause.REFUSAL, r"prohibited_content"),
    (Cause.GARBLED, r".*malformed_function_call|schema_enforcement_failed"),
    (Cause.TRANSIENT, r"(network_)?error|abort(ed)?|insufficient_system_resource|failed|cancelled"),
)
_CODES = _patterns(
    (Cause.OVERFLOW, r"context_(length|window)_exceeded|exceed_context_size_error"),
    (Cause.OVERFLOW, r"request_too_large"),
    (Cause.REFUSAL, r"invalid_prompt|(bio|cyber)_policy|\w+_policy_violation|content_filter"),
    (Cause.REFUSAL, r"refusal|data_?inspection_?failed|responsibleaipolicyviolation"),
    (Cause.GARBLED, r"tool_use_failed"),
    (Cause.TRANSIENT, r"in_flight_budget_exhausted"),
    (Cause.QUOTA, r"billing_error|credit_balance_exhausted|budget_exceeded|arrearage"),
    (Cause.QUOTA, r"\w+_(spend|usage)_limit_(exceeded|reached)"),
    (Cause.THROTTLED_OR_QUOTA, r"insufficient_quota"),
    (Cause.TRANSIENT, r"rate_limit_(exceeded|error)|slow_down|server_is_overloaded"),
    (Cause.TRANSIENT, r"overloaded_error"),
    (Cause.KEY, r"invalid_api_key|authentication_error"),
    (Cause.UNKNOWN_MODEL, r"model_not_found|deploymentnotfound"),
)
_USED_UP = re.compile(
    r"credit balance|specified (workspace )?api usage limits|credits are depleted"
    r"|used all available credits|budget limit exceeded|insufficient (balance|credits)"
)
_OVERFLOW = re.compile(
    r"context.(length|window|size|limit)|(prompt|input)( is)? too long|input token count"
    r"|maximum (model|prompt|allowed) length|model token limit|range of input length"
    r"|`inputs`( tokens \+ `max_new_tokens` must be| must have less than)|exceeds max length"
    r"|reduce the length of the messages|current length is \d+ while limit"
)
# llama.cpp and Ollama give these the status 500, though they would recur.
_WORDS_OF_ANY_STATUS = _patterns(
    (Cause.SHARED_CONTEXT, r"context size has been exceeded"),
    (Cause.GARBLED, r"does not match the expected \S+ format|failed to parse input at pos"),
    (Cause.GARBLED, r"(error parsing|failed to parse|returned invalid) tool call"),
    (Cause.REQUEST, r"jinja exception|requires --jinja|image input is not supported"),
)
_WORDS = _patterns(
    (Cause.REFUSAL, r"moderation|content.(\w+ )?(polic|filter)|usage (polic|guidelines)"),
    (Cause.REFUSAL, r"(input|prompt|content|request|message) (was|has been) flagged"),
    (Cause.REFUSAL, r"content exists risk|inappropriate content|safety (system|check)"),
    (Cause.KEY, r"api key not valid|(incorrect|invalid) api key"),
    (Cause.NO_ROUTE, r"(use|only supported in) /?v1/responses|not a chat model"),
    (Cause.UNKNOWN_MODEL, r"model.not.(found|exist)|(invalid|unknown|not a valid) model"),
    (Cause.UNKNOWN_MODEL, r"model \S+ (not found|does not exist)|no endpoints found"),
)
_RECURS = re.compile(
    r"invalid_request(_error)?|data_residency_mismatch|(invalid|unsupported|empty)_\w*image\w*"
    r"|image_\w+"
)
_CODE_KEYS = ("code", "type", "error_type", "error_code", "reason")
_INNER_KEYS = ("error", "metadata", "details", "innererror", "inner_error")


def finish_cause(reason: str | None) -> Cause | None:
    """What a reply's reason for ending means, in any protocol. None for an ordinary ending."""
    word = (reason or "").lower()
    return next((cause for cause, rule in _FINISH_REASONS if rule.fullmatch(word)), None)


def diagnose(status: int, body: str, params: Collection[str], wait: float = 0) -> Cause:
    """`params` are the names that the user added to the request, and `wait` is `Retry-After`."""
    error, text = _parsed(body), body[:_READ_CHARACTERS].lower()
    codes = [str(code).lower() for code in _codes(error)]
    if status == 200:  # An error within a reply or a stream may carry its own.
        status = next((int(code) for code in codes if re.fullmatch(r"[45]\d\d", code)), 200)
    for cause, rule in _CODES:
        if any(map(rule.fullmatch, codes)):
            # OpenAI means it. Others answer so for a minute's allowance.
            is_final = cause is Cause.THROTTLED_OR_QUOTA and "openai.com" in text
            return Cause.QUOTA if is_final else cause
    match error:
        case {"error": {"metadata": {"flagged_input": _}}}:  # It quotes the task, in any words.
            return Cause.REFUSAL
    if status == 402:
        return Cause.THROTTLED_OR_QUOTA if wait or "in-flight" in text else Cause.QUOTA
    if status < 500 and _USED_UP.search(text):
        return Cause.QUOTA
    if status in (408, 409, 425, 429):
        return Cause.TRANSIENT
    if found := _search(_WORDS_OF_ANY_STATUS, text):
        return found
    if status == 413 or (status <= 500 and _OVERFLOW.search(text)):
        return Cause.OVERFLOW
    if status >= 500 and status != 501:
        return Cause.TRANSIENT
    if status == 401:
        return Cause.KEY
    if found := _search(_WORDS, text):
        return found
    if status == 200:
        return Cause.REQUEST if any(map(_RECURS.fullmatch, codes)) else Cause.TRANSIENT
    if status == 403:
        return Cause.FORBIDDEN
    if status in (404, 405, 501):
        is_about_model = status == 404 and "model" in text and "<html" not in text
        return Cause.UNKNOWN_MODEL if is_about_model else Cause.NO_ROUTE
    if any(re.search(rf"\b{re.escape(name.lower())}\b", text) for name in params):
        return Cause.PARAMETER
    return Cause.REQUEST


def _search(rules: list[tuple[Cause, re.Pattern[str]]], text: str) -> Cause | None:
    return next((cause for cause, rule in rules if rule.search(text)), None)


def _parsed(body: str) -> object:
    with suppress(ValueError, RecursionError):
        match json.loads(body):
            case [error, *_] | error:  # Gemini sends a list.
                return error
    return None


def _codes(error: object, depth: int = 3) -> Iterator[object]:
    if isinstance(error, dict) and depth:
        yield from (error[key] for key in _CODE_KEYS if isinstance(error.get(key), str | int))
        for key in _INNER_KEYS:
            yield from _codes(error.get(key), depth - 1)


def quote(body: str, key: str | None) -> str:
    """The server's own words, as one short printable line without the key, which some repeat."""
    match _parsed(body):
        case {"error": {"message": str(said), "metadata": {"raw": str(inner)}}}:
            body = f"{said}: {inner}"
        case {"error": {"message": str(said)} | str(said)} | {"message": str(said)}:
            body = said
    if key:
        # A short placeholder such as "x" is hidden only where it stands alone.
        pattern = re.escape(key) if len(key) >= 8 else rf"(?<!\w){re.escape(key)}(?!\w)"
        body = re.sub(pattern, "[key]", body)
    line = " ".join(body[:_QUOTED_CHARACTERS].split())
    return "".join(filter(str.isprintable, line)).rstrip(".")


def retry_after(headers: Mapping[str, str]) -> float:
    """The seconds that the server asked us to wait, or 0."""
    value = headers.get("retry-after", "")
    readings: tuple[Callable[[], float], ...] = (
        lambda: float(headers.get("retry-after-ms", "")) / 1000,
        lambda: float(value),
        lambda: parsedate_to_datetime(value).timestamp() - time.time(),
    )
    for read in readings:
        with suppress(ValueError, OverflowError):
            if math.isfinite(seconds := read()):
                return max(seconds, 0)
    return 0
