"""This speaks OpenAI's Responses."""

from collections.abc import Iterator
from typing import Any

from pydantic import AliasChoices, BaseModel, Field

from terminalbench.core.json_type import Json
from terminalbench.models.model import Media, Message, Prompt, ToolCall
from terminalbench.models.usage import Tokens
from terminalbench.models.wire.dialect import (
    Answer,
    Assembly,
    Block,
    Count,
    Dialect,
    arguments_of,
    at,
    nest,
    read_call,
    rename,
    text_of,
)


def _spell(options: Json, _: str) -> Json:
    body = dict(options)
    rename(body, ("max_tokens", "max_completion_tokens"), "max_output_tokens")
    nest(body, "reasoning_effort", "reasoning", "effort")
    nest(body, "verbosity", "text", "verbosity")
    match body.get("response_format"):
        case {"json_schema": dict(schema)}:
            body["response_format"] = {"type": "json_schema", **schema}
    nest(body, "response_format", "text", "format")
    match body.get("tool_choice"):
        case {"function": {"name": name}}:
            body["tool_choice"] = {"type": "function", "name": name}
    return body


def _write(prompt: Prompt, model: str, _: bool) -> Json:
    body = {"stream": True} | _spell(prompt.options, model)
    if prompt.tools:
        # Strict, which is the default here, would make every argument a required one.
        body["tools"] = [{"type": "function", **vars(tool)} for tool in prompt.tools]
    return body | {"input": [item for message in prompt.messages for item in _items(message)]}


def _items(message: Message) -> Iterator[Json]:
    content = [*map(_part, message.parts)] or message.text
    if message.verbatim:
        yield from message.verbatim
    elif message.role == "tool":
        yield {"type": "function_call_output", "call_id": message.call_id, "output": content}
    else:
        if content or not message.calls:
            # OpenAI infers the type of an assistant's message, but llama.cpp does not.
            yield {"type": "message", "role": message.role, "content": content}
        yield from map(_written_call, message.calls)


def _written_call(call: ToolCall) -> Json:
    arguments = arguments_of(call)
    return {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": arguments}


def _part(part: str | Media) -> Json:
    if isinstance(part, str):
        return {"type": "input_text", "text": part}
    if not part.filename:
        return {"type": "input_image", "image_url": part.url, "detail": "auto"}
    if part.url.startswith("data:"):
        return {"type": "input_file", "filename": part.filename, "file_data": part.url}
    return {"type": "input_file", "file_url": part.url}


class _Item(BaseModel):
    """This is one item of a reply's output."""

    type: str
    content: list[Block] | None = None
    summary: list[Block] | None = None
    call_id: str | None = Field(default=None, validation_alias=AliasChoices("call_id", "id"))
    name: str | None = None
    arguments: Any = Field(
        default={}, validation_alias=AliasChoices("arguments", "input", "action", "operation")
    )

    @property
    def call(self) -> ToolCall:
        name = self.name or self.type.removesuffix("_call")
        if self.type == "custom_tool_call":  # Its input is free text.
            return ToolCall(self.call_id or "", name, {"input": self.arguments})
        return read_call(self.call_id, name, self.arguments)


class _Response(BaseModel):
    """This is the body of a reply."""

    id: str | None = None
    output: list[_Item]
    status: str | None = None
    incomplete: str | None = at("incomplete_details", "reason")
    prompt: Count | None = at("usage", "input_tokens")
    completion: Count | None = at("usage", "output_tokens")
    total: Count | None = at("usage", "total_tokens")
    cache_read: Count | None = at("usage", "input_tokens_details", "cached_tokens")
    cache_write: Count | None = at("usage", "input_tokens_details", "cache_write_tokens")

    def tokens(self) -> Tokens | None:
        if not self.prompt or self.completion is None:
            return None
        completion = max(self.completion, (self.total or 0) - self.prompt)
        return Tokens(self.prompt, completion, self.cache_read or 0, self.cache_write or 0)


def _read(body: Json) -> Answer:
    reply = _Response.model_validate(body)
    said = [item.content or [] for item in reply.output if item.type == "message"]
    thoughts = [
        block.text or ""
        for item in reply.output
        if item.type == "reasoning"
        for block in item.content or item.summary or ()
    ]
    calls, verbatim = [], []
    for item, original in zip(reply.output, body["output"], strict=True):
        if item.type.endswith("_call"):
            calls.append(item.call)
            if calls[-1].is_malformed:
                original = original | {"arguments": arguments_of(calls[-1])}
        verbatim.append(original)
    has_refused = any(block.refusal for content in said for block in content)
    return Answer(
        "\n".join(map(text_of, said)),
        "\n".join(thoughts),
        reply.tokens(),
        "refusal" if has_refused else reply.incomplete or reply.status,
        tuple(verbatim),
        tuple(calls),
        id=reply.id,
    )


class _ResponsesAssembly(Assembly):
    """This puts events of Responses together."""

    def __init__(self) -> None:
        super().__init__()
        self._response: Json = {}
        self._items: list[Json] = []
        self._unfinished: list[str] = []

    def _add(self, event: Json) -> None:
        match event["type"].removeprefix("response."):
            case "output_text.delta" | "refusal.delta":
                self._note(self._unfinished, event["delta"], "text")
            case "reasoning_summary_text.delta" | "reasoning_text.delta":
                self._note([], event["delta"], "reasoning")
            case "output_item.done":
                self._items.append(event["item"])
                self._unfinished.clear()
            case "completed" | "incomplete":
                self._response, self.complete = dict(event["response"]), True
            case kind if kind.endswith(".delta"):
                self._note([], event["delta"])

    def body(self) -> Json:
        begun = {"type": "message", "content": [{"text": "".join(self._unfinished)}]}
        streamed = [*self._items, begun] if self._unfinished else self._items
        return self._response | {"output": self._response.get("output") or streamed}


_LACKS = ("stop", "seed", "top_k", "presence_penalty", "frequency_penalty")
DIALECT = Dialect("/responses", _spell, _write, _read, _ResponsesAssembly, _LACKS)
