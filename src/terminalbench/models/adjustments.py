"""These are changes that a server asks for in refusing a request. None touches the user's keys."""

import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from terminalbench.core.json_type import Json
from terminalbench.models.failures import Cause, Failure
from terminalbench.models.wire.dialect import arguments_of, read_call

_SHORTEST_LIMIT = 2000
_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_HINTS = ("verbosity", "parallel_tool_calls", "reasoning_effort")
"""A server that lacks one of these answers as it would if it ignored it."""
_ANNOTATIONS = ("cache_control", "reasoning_content", "reasoning_details")
_NO_STREAM = re.compile(r"verified to stream|with stream|stream(ing)?\W* (is )?(not |un)supported")
_TOO_MANY = re.compile(r"max_tokens: \d+ > (\d+)|supports at most (\d+) completion tokens")
_ABOUT_OUTPUT = re.compile(r"max_(new_|completion_|output_)?tokens|output tokens|the completion")


@dataclass(frozen=True)
class Adjustment:
    """This is one such change, which is applied to the request's body."""

    apply: Callable[[Json], Json]
    description: str
    lasts: bool = True
    """Later requests need it too."""


def adjustment_for(
    failure: Failure, body: Json, users: Collection[str], *, is_ours: bool
) -> Adjustment | None:
    """`is_ours` if we wrote the body. An agent's own is changed only where it must be."""
    if not failure.content or failure.cause in (Cause.REFUSAL, Cause.KEY, Cause.QUOTA):
        return None
    found = [Adjustment(_with_valid_arguments, "malformed arguments are quoted", lasts=False)]
    if failure.cause not in (Cause.GARBLED, Cause.REQUEST, Cause.PARAMETER):
        found = []
    said = failure.content[:10_000].decode(errors="replace").lower()
    if "stream_options" in said:  # We add it to an agent's request too.
        found.append(Adjustment(partial(_without, ["stream_options"]), "no counts are asked for"))
    if is_ours and not failure.cause.passes:
        found += _asked_for(said, body, users, failure.cause is Cause.OVERFLOW)
    return next((one for one in found if one.apply(body) != body), None)


def _asked_for(
    said: str, body: Json, users: Collection[str], is_full: bool
) -> Iterator[Adjustment]:
    if limit := not any(name in users for name in _LIMITS) and _limit_name(body):
        if allowed := _TOO_MANY.search(said):
            most = int(allowed[1] or allowed[2])
            yield Adjustment(partial(_limited, most), f"a reply may have {most} tokens")
        elif is_full and _ABOUT_OUTPUT.search(said) and body[limit] > _SHORTEST_LIMIT:
            # The prompt alone may still fit.
            most = max(body[limit] // 4, _SHORTEST_LIMIT)
            yield Adjustment(partial(_limited, most), "the limit is lowered", lasts=False)
    if is_full:
        return
    if "max_completion_tokens" in said and "max_tokens" in said and "max_tokens" in body:
        yield Adjustment(_renamed, "max_tokens is sent as max_completion_tokens")
    if _NO_STREAM.search(said):
        yield Adjustment(partial(_without, ["stream", "stream_options"]), "nothing is streamed")
    for name in _HINTS:
        if name in said and name not in users and "v1/responses" not in said:
            yield Adjustment(partial(_without, [name]), f"{name} is left out")
    if "reasoning.effort" in said and not {"reasoning", "reasoning_effort"} & {*users}:
        yield Adjustment(partial(_without, ["reasoning"]), "reasoning is left out")
    for name in _ANNOTATIONS:
        if name in said:
            yield Adjustment(partial(_stripped, name), f"{name} is left out")
    if "signature" in said:  # Claude's thoughts are bound to the history that they had.
        yield Adjustment(_without_thoughts, "earlier thoughts are left out", lasts=False)


def _limit_name(body: Json) -> str | None:
    return next((name for name in _LIMITS if isinstance(body.get(name), int)), None)


def _limited(most: int, body: Json) -> Json:
    name = _limit_name(body)
    return body | {name: min(body[name], most)} if name else body


def _renamed(body: Json) -> Json:
    return {"max_completion_tokens" if key == "max_tokens" else key: body[key] for key in body}


def _without(names: Collection[str], body: Json) -> Json:
    return {key: value for key, value in body.items() if key not in names}


def _in_messages(body: Json, edit: Callable[[Json], Json]) -> Json:
    key = "messages" if "messages" in body else "input"
    if not isinstance(body.get(key), list):
        return body
    return body | {key: [edit(item) if isinstance(item, dict) else item for item in body[key]]}


def _stripped(name: str, body: Json) -> Json:
    def edit(message: Json) -> Json:
        if isinstance(content := message.get("content"), list):
            message = message | {"content": [_without([name], part) for part in content]}
        return _without([name], message)

    return _in_messages(body, edit)


def _without_thoughts(body: Json) -> Json:
    def edit(message: Json) -> Json:
        if not isinstance(content := message.get("content"), list):
            return message
        return message | {"content": [b for b in content if not b["type"].endswith("thinking")]}

    return _in_messages(body, edit)


def _with_valid_arguments(body: Json) -> Json:
    def edit(item: Any) -> Any:
        match item:
            case {"tool_calls": list(calls)}:
                return item | {"tool_calls": [*map(edit, calls)]}
            case {"function": dict(function)}:
                return item | {"function": edit(function)}
            case {"arguments": str(written)}:
                call = read_call(None, None, written)
                is_valid = written.strip() and not call.is_malformed
                return item if is_valid else item | {"arguments": arguments_of(call)}
        return item

    return _in_messages(body, edit)
