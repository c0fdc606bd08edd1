"""This speaks OpenAI's Chat Completions, as its many servers do."""

import json
import secrets
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from typing import Annotated, Any

from pydantic import AliasChoices, AliasPath, BaseModel, Field, WrapValidator

from terminalbench.core.json_type import Json
from terminalbench.models.model import Media, Message, Prompt, Reply, Sampled, ToolCall
from terminalbench.models.providers import ANTHROPIC, OPENAI, maker_of
from terminalbench.models.usage import Tokens
from terminalbench.models.wire.dialect import (
    Answer,
    Assembly,
    Block,
    Count,
    Dialect,
    arguments_of,
    at,
    read_call,
    rename,
    text_of,
)

OPENING_TAG, CLOSING_TAG = "<think>", "</think>"

_SENT_BACK = ("content", "reasoning_content", "reasoning", "reasoning_details", "extra_content")


def _spell(options: Json, model: str) -> Json:
    body = dict(options)
    rename(body, ("max_output_tokens",), "max_tokens")
    # OpenAI's reasoning models refuse the old name, and Ollama ignores the new one.
    if maker_of(model) is OPENAI:
        rename(body, ("max_tokens",), "max_completion_tokens")
    return body


def _write(prompt: Prompt, model: str, caching: bool) -> Json:
    turns = list(_turns(prompt.messages))
    if caching and maker_of(model) is ANTHROPIC and turns and turns[-1]["role"] != "assistant":
        last = turns[-1]["content"]
        *parts, end = last if isinstance(last, list) else [_part(last)]
        turns[-1]["content"] = [*parts, end | {"cache_control": {"type": "ephemeral"}}]
    body = {"stream": True, "stream_options": {"include_usage": True}}
    body |= _spell(prompt.options, model)
    if prompt.tools:
        body["tools"] = [tool.definition for tool in prompt.tools]
    return body | {"messages": turns}


def _turns(messages: Sequence[Message]) -> Iterator[Json]:
    """Many chat templates take one system message, at the start, and no two of the user's in a row.

    A tool's result can hold only text, so its images follow as the user's.
    """
    ordered: list[Message] = []
    media: list[Message] = []
    for message in messages:
        if message.role != "tool":
            ordered += media
            media = []
        elif message.parts:
            shown = (part for part in message.parts if isinstance(part, Media))
            media.append(Message("user", "", parts=(f"From the call {message.call_id}:", *shown)))
        is_late = message.role == "system" and ordered and ordered[-1].role != "system"
        ordered.append(replace(message, role="user") if is_late else message)
    for role, run in groupby(ordered + media, lambda message: message.role):
        if role == "tool":
            yield from ({"role": role, "tool_call_id": m.call_id, "content": m.text} for m in run)
        elif role == "assistant":
            yield from (turn for message in run for turn in message.verbatim or [_said(message)])
        else:
            parts = [part for message in run for part in message.parts or [message.text]]
            texts = [part for part in parts if isinstance(part, str)]
            content = "\n\n".join(texts) if len(texts) == len(parts) else [*map(_part, parts)]
            yield {"role": role, "content": content}


def _part(part: str | Media) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if part.filename:
        return {"type": "file", "file": {"filename": part.filename, "file_data": part.url}}
    return {"type": "image_url", "image_url": {"url": part.url}}


def _said(message: Message) -> Json:
    turn: Json = {"role": "assistant", "content": message.text}
    if message.reasoning:
        turn["reasoning_content"] = message.reasoning
    if message.calls:
        turn["tool_calls"] = [*map(written_call, message.calls)]
    return turn


def written_call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": arguments_of(call)}
    return {"id": call.id, "type": "function", "function": function}


def with_new_call_ids(reply: Reply, used: set[str]) -> Reply:
    """Some servers give the calls of every reply the same ids. `used` gains this reply's."""
    calls = []
    for call in reply.calls:
        calls.append(replace(call, id=_new_id()) if call.id in used else call)
        used.add(calls[-1].id)
    match reply.verbatim:
        case ({"tool_calls": list(written)} as turn,):
            renamed = [one | {"id": call.id} for one, call in zip(written, calls, strict=True)]
            return replace(reply, calls=tuple(calls), verbatim=({**turn, "tool_calls": renamed},))
    return reply


def _new_id() -> str:
    return f"call_{secrets.token_hex(8)}"


def _either(*paths: AliasPath) -> Any:
    return Field(default=None, validation_alias=AliasChoices(*paths))


class _Call(BaseModel):
    """This is a tool call in a reply."""

    id: str | None = None
    name: str | None = _either(AliasPath("function", "name"), AliasPath("custom", "name"))
    arguments: Any = _either(AliasPath("function", "arguments"), AliasPath("custom", "input"))


class _ChatMessage(BaseModel):
    """This is the message of a choice."""

    tool_calls: list[_Call] | None = None
    content: str | list[Block] | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class _Logprob(BaseModel):
    """This is one sampled token's entry."""

    logprob: float


def _or_none(value: object, validate: Callable[[object], object]) -> object:
    """Servers differ in these extras, and a reply is still good without them."""
    with suppress(ValueError):
        return validate(value)
    return None


_Ids = Annotated[list[int] | None, WrapValidator(_or_none)]


class _Choice(BaseModel):
    """This is one of a reply's answers."""

    token_ids: _Ids = None
    prompt_token_ids: _Ids = None
    logprobs: Annotated[list[_Logprob] | None, WrapValidator(_or_none)] = at("logprobs", "content")
    message: _ChatMessage | None = None
    """Gemini leaves it out of a reply that it has blocked."""
    finish_reason: str | None = None


class _Completion(BaseModel):
    """This is the body of a reply."""

    choices: list[_Choice] = Field(min_length=1)
    prompt_token_ids: _Ids = None
    prompt: Count | None = at("usage", "prompt_tokens")
    completion: Count | None = at("usage", "completion_tokens")
    total: Count | None = at("usage", "total_tokens")
    cache_read: Count | None = at("usage", "prompt_tokens_details", "cached_tokens")
    cache_hit: Count | None = at("usage", "prompt_cache_hit_tokens")
    cache_write: Count | None = at("usage", "prompt_tokens_details", "cache_write_tokens")
    cache_creation: Count | None = at("usage", "cache_creation_input_tokens")

    def tokens(self) -> Tokens | None:
        if not self.prompt or self.completion is None:  # No prompt is empty.
            return None
        # Gemini and xAI count thinking in the total alone.
        completion = max(self.completion, (self.total or 0) - self.prompt)
        read, write = self.cache_read or self.cache_hit, self.cache_write or self.cache_creation
        return Tokens(self.prompt, completion, read or 0, write or 0)


def _read(body: Json) -> Answer:
    reply = _Completion.model_validate(body)
    choice = reply.choices[0]
    if not (choice.message or choice.finish_reason):
        raise ValueError("the choice is empty")
    message, original = choice.message or _ChatMessage(), body["choices"][0].get("message") or {}
    text = text_of(message.content) or message.refusal or ""
    reasoning = message.reasoning_content or message.reasoning or ""
    if not reasoning:
        reasoning, text = split_thoughts(text)
    calls = tuple(
        read_call(call.id or _new_id(), call.name, call.arguments)
        for call in message.tool_calls or ()
    )
    verbatim = {"role": "assistant"} | {
        key: original[key] for key in _SENT_BACK if original.get(key)
    }
    if calls:
        verbatim["tool_calls"] = [*map(_sent_back, original["tool_calls"], calls)]
    else:
        verbatim.setdefault("content", message.refusal or "")
    logprobs = [each.logprob for each in choice.logprobs] if choice.logprobs else None
    ids = (reply.prompt_token_ids or choice.prompt_token_ids, choice.token_ids, logprobs)
    reason = "refusal" if message.refusal else choice.finish_reason
    sampled = Sampled(*ids) if any(ids) else None
    return Answer(text, reasoning, reply.tokens(), reason, (verbatim,), calls, sampled)


def _sent_back(original: Json, call: ToolCall) -> Json:
    """Many servers refuse a history whose arguments are not a JSON object."""
    match original:
        case {"custom": dict()}:
            return original
        case {"function": {"arguments": str(written)}} if written.strip() and not call.is_malformed:
            return original | {"id": call.id, "type": "function"}
    return original | written_call(call)


def split_thoughts(text: str) -> tuple[str, str]:
    """A server with no reasoning parser leaves the thoughts, draft answers included, in the text.

    Where its template opens them, the text has only the closing tag.
    """
    before, tag, after = text.partition(CLOSING_TAG)
    if tag and before.lstrip().startswith(OPENING_TAG):
        return before.lstrip().removeprefix(OPENING_TAG), after
    return (before, after) if tag and not _mentions_tag(before, after, text) else ("", text)


def _mentions_tag(before: str, after: str, text: str) -> bool:
    """Whether the tag is part of the answer, as in a task about such tags."""
    is_in_command = before.rfind("<keystrokes") > before.rfind("</keystrokes>")
    is_in_command &= after.find("</keystrokes>") < (after + "<keystrokes").find("<keystrokes")
    is_in_command &= "</keystrokes>" in after
    if OPENING_TAG in before or after.startswith(("`", "'", '"', "\\")) or is_in_command:
        return True
    with suppress(ValueError, RecursionError):
        return json.JSONDecoder().raw_decode(text, before.index("{"))[1] > len(before)
    return False


class _ChatAssembly(Assembly):
    """This puts chunks of Chat Completions together."""

    def __init__(self) -> None:
        super().__init__()
        self._texts: dict[str, list[str]] = defaultdict(list)
        self._calls: list[tuple[Json, list[str]]] = []
        self._places: dict[object, int] = {}
        self._details: list[Json] = []
        self._message: Json = {}
        self._choice: Json = {"token_ids": [], "logprobs": {"content": []}}
        self._reply: Json = {}

    def _add(self, event: Json) -> None:
        self._reply |= {key: event[key] for key in ("usage", "prompt_token_ids") if event.get(key)}
        for choice in event.get("choices") or ():
            delta = choice.get("delta") or {}
            if choice.get("index"):  # Another choice is paid for, and not kept.
                self._note([], delta.get("content"))
                continue
            self._add_delta(delta)
            if choice.get("finish_reason"):
                self.finish_reason, self.complete = str(choice["finish_reason"]), True
            if choice.get("prompt_token_ids"):
                self._choice["prompt_token_ids"] = choice["prompt_token_ids"]
            self._choice["token_ids"] += choice.get("token_ids") or ()
            self._choice["logprobs"]["content"] += (choice.get("logprobs") or {}).get(
                "content"
            ) or ()

    def _add_delta(self, delta: Json) -> None:
        field = "reasoning_content" if delta.get("reasoning_content") else "reasoning"
        self._note(self._texts[field], delta.get(field), "reasoning")
        if isinstance(
            content := delta.get("content"), list
        ):  # As Mistral's thinking models have it.
            for part in (part for block in content for part in block.get("thinking") or ()):
                self._note(self._texts[field], part.get("text"), "reasoning")
            content = "".join(block.get("text") or "" for block in content)
        self._note(self._texts["content"], content, "text")
        self._note(self._texts["refusal"], delta.get("refusal"), "text")
        for call in delta.get("tool_calls") or ():
            self._add_call(call)
        for detail in delta.get("reasoning_details") or ():
            self._add_detail(detail)
        if delta.get("extra_content"):
            self._message["extra_content"] = delta["extra_content"]

    def _add_call(self, piece: Json) -> None:
        function = piece.get("function") or piece.get("custom") or {}
        place = self._places.get(piece.get("index"))
        # Some servers send each call whole, and number none of them, or all alike.
        is_another = function.get("name") and (
            "index" not in piece
            or (
                place is not None and piece.get("id") not in (None, "", self._calls[place][0]["id"])
            )
        )
        if place is None or is_another:
            place = self._places[piece.get("index")] = len(self._calls)
            self._calls.append(({"id": piece.get("id"), "function": {"name": ""}}, []))
        call, arguments = self._calls[place]
        call["function"]["name"] = call["function"]["name"] or function.get("name") or ""
        if piece.get("extra_content"):  # Gemini's signature, which it must get back.
            call["extra_content"] = piece["extra_content"]
        written = function.get("arguments", function.get("input"))
        self._note(arguments, json.dumps(written) if isinstance(written, dict) else written)

    def _add_detail(self, piece: Json) -> None:
        """OpenRouter streams a signed thought in fragments, and takes it back only whole."""
        field = {"reasoning.text": "text", "reasoning.summary": "summary"}.get(
            piece.get("type", "")
        )
        last = self._details[-1] if self._details else {}
        if field and last.get("type") == piece["type"] and not last.get("signature"):
            joined = (last.get(field) or "") + (piece.get(field) or "")
            last |= {key: value for key, value in piece.items() if value} | {field: joined}
        else:
            self._details.append(dict(piece))

    def body(self) -> Json:
        message: Json = {field: "".join(pieces) for field, pieces in self._texts.items()}
        message["reasoning_details"] = self._details
        message["tool_calls"] = [
            call | {"function": call["function"] | {"arguments": "".join(pieces)}}
            for call, pieces in self._calls
        ]
        choice = self._choice | {"token_ids": self._choice["token_ids"] or None}
        choice |= {"message": message | self._message, "finish_reason": self.finish_reason}
        return self._reply | {"choices": [choice]}


DIALECT = Dialect("/chat/completions", _spell, _write, _read, _ChatAssembly)
