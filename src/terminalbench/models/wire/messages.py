"""This speaks Anthropic's Messages."""

import re
from collections import defaultdict

from pydantic import BaseModel

from terminalbench.core.json_type import Json
from terminalbench.models.model import Media, Message, Prompt
from terminalbench.models.providers import ANTHROPIC, maker_of
from terminalbench.models.usage import Tokens
from terminalbench.models.wire.dialect import (
    Answer,
    Assembly,
    Block,
    Count,
    Dialect,
    at,
    nest,
    read_call,
    rename,
    text_of,
)

THINKING_BUDGETS = {"low": 1024, "medium": 4096, "high": 16_384, "xhigh": 24_576, "max": 31_999}
"""What an effort means to a model that takes only a budget."""

_BEFORE_4_6 = re.compile(r"claude-(3|[a-z]+-4([-.][015])?(?![-.]?\d{1,2}\b))")
_TOOL_CHOICES = {"auto": "auto", "none": "none", "required": "any"}


def _spell(options: Json, model: str) -> Json:
    body = dict(options)
    rename(body, ("max_output_tokens", "max_completion_tokens"), "max_tokens")
    if isinstance(stop := body.pop("stop", None), str | list):
        body["stop_sequences"] = [stop] if isinstance(stop, str) else stop
    match body.get("response_format"):
        case {"json_schema": {"schema": schema}}:
            body["response_format"] = {"type": "json_schema", "schema": schema}
    nest(body, "response_format", "output_config", "format")
    _spell_effort(body, model)
    match body.get("tool_choice"):
        case {"function": {"name": name}}:
            body["tool_choice"] = {"type": "tool", "name": name}
        case str(word):
            body["tool_choice"] = {"type": _TOOL_CHOICES.get(word, word)}
    choice = body.get("tool_choice") or {"type": "auto"}
    if body.pop("parallel_tool_calls", True) is False and choice != {"type": "none"}:
        body["tool_choice"] = choice | {"disable_parallel_tool_use": True}
    return body


def _spell_effort(body: Json, model: str) -> None:
    """An effort alone does not turn thinking on."""
    effort = body.pop("reasoning_effort", "none")
    effort = "low" if effort == "minimal" else effort
    if effort == "none":
        return
    if _BEFORE_4_6.search(model) and effort in THINKING_BUDGETS:
        body.setdefault("thinking", {"type": "enabled", "budget_tokens": THINKING_BUDGETS[effort]})
    else:
        body.setdefault("thinking", {"type": "adaptive"})
        body["reasoning_effort"] = effort
        nest(body, "reasoning_effort", "output_config", "effort")


def _longest_reply(model: str) -> int:
    """The protocol requires a limit. A server that finds this one too high says what it allows."""
    if maker_of(model) is not ANTHROPIC:
        return 32_000
    return 64_000 if _BEFORE_4_6.search(model) else 128_000


def _write(prompt: Prompt, model: str, caching: bool) -> Json:
    body = {"stream": True, "max_tokens": _longest_reply(model)} | _spell(prompt.options, model)
    match body:
        case {"thinking": {"budget_tokens": int(budget)}, "max_tokens": int(most)} if (
            most <= budget
        ):
            body["max_tokens"] += budget
    if prompt.tools:
        body["tools"] = [
            {"name": tool.name, "description": tool.description, "input_schema": tool.parameters}
            | ({"strict": True} if tool.strict else {})
            for tool in prompt.tools
        ]
    messages = list(prompt.messages)
    system = []
    while messages and messages[0].role == "system":
        system.append(messages.pop(0).text)
    if any(system):
        body["system"] = "\n\n".join(system)
    turns: list[Json] = []
    for message in messages:
        role = "assistant" if message.role == "assistant" else "user"
        blocks = message.verbatim[0]["content"] if message.verbatim else _blocks(message)
        if turns and turns[-1]["role"] == role:
            turns[-1]["content"] += blocks
        elif blocks:
            turns.append({"role": role, "content": [*blocks]})
    if caching and turns and turns[-1]["role"] == "user":
        # One mark is enough: the server looks back from it to the previous turn's entry.
        turns[-1]["content"][-1]["cache_control"] = {"type": "ephemeral"}
    return body | {"messages": turns}


def _blocks(message: Message) -> list[Json]:
    content = [_block(part) for part in message.parts or [message.text] if part]
    if message.role == "tool":
        result = content if message.parts else message.text
        return [{"type": "tool_result", "tool_use_id": message.call_id, "content": result}]
    return content + [
        {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments}
        for call in message.calls
    ]


def _block(part: str | Media) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    source = {"type": "url", "url": part.url}
    if part.url.startswith("data:"):
        kind, _, data = part.url.removeprefix("data:").partition(",")
        source = {"type": "base64", "media_type": kind.partition(";")[0], "data": data}
    return {"type": "document" if part.filename else "image", "source": source}


class _Usage(BaseModel):
    """These are a reply's counts of tokens."""

    type: str | None = None
    input_tokens: Count | None = None
    output_tokens: Count | None = None
    cache_read_input_tokens: Count | None = None
    cache_creation_input_tokens: Count | None = None


class _Message(BaseModel):
    """This is the body of a reply."""

    id: str | None = None
    content: list[Block]
    stop_reason: str | None = None
    usage: _Usage | None = None
    iterations: list[_Usage] | None = at("usage", "iterations")

    def tokens(self) -> Tokens | None:
        if not self.usage:
            return None
        # What the server spent on compacting the conversation is billed, but is not in the totals.
        parts = [self.usage, *(part for part in self.iterations or () if part.type == "compaction")]
        uncached = sum(part.input_tokens or 0 for part in parts)
        completion = sum(part.output_tokens or 0 for part in parts)
        read = sum(part.cache_read_input_tokens or 0 for part in parts)
        write = sum(part.cache_creation_input_tokens or 0 for part in parts)
        prompt = uncached + read + write
        return Tokens(prompt, completion, read, write) if prompt else None


def _read(body: Json) -> Answer:
    reply = _Message.model_validate(body)
    calls, content = [], []
    for block, original in zip(reply.content, body["content"], strict=True):
        if block.type.endswith("tool_use"):
            calls.append(read_call(block.id, block.name, block.input))
            original = original | {"input": calls[-1].arguments}
        if block.type != "text" or block.text:  # An empty one is refused when it comes back.
            content.append(original)
    return Answer(
        text_of(reply.content),
        "\n".join(str(block.thinking) for block in reply.content if block.thinking),
        reply.tokens(),
        reply.stop_reason,
        ({"role": "assistant", "content": content},),
        tuple(calls),
        id=reply.id,
    )


class _MessagesAssembly(Assembly):
    """This puts events of Messages together."""

    def __init__(self) -> None:
        super().__init__()
        self._blocks: dict[object, tuple[Json, dict[str, list[str]]]] = {}
        self._message: Json = {"usage": {}}

    def _add(self, event: Json) -> None:
        match event["type"]:
            case "message_start":
                self._message = event["message"] | {"usage": event["message"].get("usage") or {}}
            case "content_block_start":
                self._blocks[event["index"]] = (dict(event["content_block"]), defaultdict(list))
            case "content_block_delta":
                streamed, delta = self._blocks[event["index"]][1], event["delta"]
                self._note(streamed["text"], delta.get("text"), "text")
                self._note(streamed["thinking"], delta.get("thinking"), "reasoning")
                self._note(streamed["input"], delta.get("partial_json"))
                if delta.get("signature"):
                    streamed["signature"].append(delta["signature"])
            case "message_delta":
                self._message["stop_reason"] = event["delta"].get("stop_reason")
                self.complete = True
                self._message["usage"] |= {name: n for name, n in event["usage"].items() if n}

    def body(self) -> Json:
        content = [
            block | {field: "".join(pieces) for field, pieces in streamed.items() if pieces}
            for block, streamed in self._blocks.values()
        ]
        return self._message | {"content": content}


_LACKS = ("seed", "presence_penalty", "frequency_penalty", "verbosity")
DIALECT = Dialect("/messages", _spell, _write, _read, _MessagesAssembly, _LACKS)
