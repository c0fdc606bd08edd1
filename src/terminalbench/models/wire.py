"""The body of a request and of a reply, in each protocol.

The SDKs' typed methods walk every message on every call, which doubles our time for a turn on a
long history, and they accept a reply of any shape. So bodies are built and checked here.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import AliasPath, BaseModel, Field

from terminalbench.models.model import Json, Message
from terminalbench.models.pricing import Tokens
from terminalbench.models.settings import ApiProtocol, ModelParams

ANTHROPIC_MAX_TOKENS = 16_384
"""That protocol requires a limit. This one is for the answer, on top of any thinking budget."""


@dataclass(frozen=True)
class Answer:
    text: str
    reasoning: str
    tokens: Tokens | None
    truncated: bool
    verbatim: tuple[Json, ...]


@dataclass(frozen=True)
class Dialect:
    write: Callable[[Sequence[Message], ModelParams], Json]
    read: Callable[[Json], Answer]
    """Raises `ValueError` for a body that is not a reply."""


_Count = Annotated[int, Field(ge=0, lt=2**53)]


def _at(*path: str) -> Any:
    return Field(default=None, validation_alias=AliasPath(*path))


class _Block(BaseModel):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None
    thinking: Any = None


def _text_of(content: str | list[_Block] | None) -> str:
    if isinstance(content, list):
        return "".join(block.text or block.refusal or "" for block in content)
    return content or ""


def _turns(messages: Sequence[Message], **fields: str) -> list[Json]:
    turns: list[Json] = []
    for message in messages:
        turns += message.verbatim or ({"role": message.role, "content": message.text, **fields},)
    return turns


def _nest(body: Json, flat: str, parent: str, key: str) -> None:
    """Move a parameter from its Chat Completions name to where another protocol has it."""
    if flat in body and isinstance(body.get(parent, {}), dict):
        body[parent] = {key: body.pop(flat), **body.get(parent, {})}


def _rename(body: Json, old_names: tuple[str, ...], new: str) -> None:
    for old in old_names:
        if old in body:
            body.setdefault(new, body.pop(old))


class _ChatMessage(BaseModel):
    content: str | list[_Block] | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class _ChatChoice(BaseModel):
    message: _ChatMessage
    finish_reason: str | None = None


class _Chat(BaseModel):
    choices: list[_ChatChoice] = Field(min_length=1)
    prompt: _Count | None = _at("usage", "prompt_tokens")
    completion: _Count | None = _at("usage", "completion_tokens")
    cache_read: _Count | None = _at("usage", "prompt_tokens_details", "cached_tokens")
    cache_write: _Count | None = _at("usage", "prompt_tokens_details", "cache_write_tokens")


def _write_chat(messages: Sequence[Message], params: ModelParams) -> Json:
    return params.body | {"messages": _turns(messages)}


def _read_chat(body: Json) -> Answer:
    reply = _Chat.model_validate(body)
    choice = reply.choices[0]
    text = _text_of(choice.message.content) or choice.message.refusal or ""
    reasoning = choice.message.reasoning_content or choice.message.reasoning or ""
    # A server with no reasoning parser leaves the thoughts, draft answers included, in the text.
    if text.lstrip().startswith("<think>") and "</think>" in text:
        reasoning, _, text = text.lstrip().removeprefix("<think>").partition("</think>")
    kept = ("content", "reasoning_content", "reasoning", "reasoning_details")
    original = body["choices"][0]["message"]
    verbatim = {"role": "assistant"} | {key: original[key] for key in kept if original.get(key)}
    return Answer(text, reasoning, _tokens(reply), choice.finish_reason == "length", (verbatim,))


class _OutputItem(BaseModel):
    type: str
    content: list[_Block] | None = None
    summary: list[_Block] | None = None


class _Response(BaseModel):
    output: list[_OutputItem]
    incomplete: str | None = _at("incomplete_details", "reason")
    prompt: _Count | None = _at("usage", "input_tokens")
    completion: _Count | None = _at("usage", "output_tokens")
    cache_read: _Count | None = _at("usage", "input_tokens_details", "cached_tokens")
    cache_write: _Count | None = _at("usage", "input_tokens_details", "cache_write_tokens")


def _write_responses(messages: Sequence[Message], params: ModelParams) -> Json:
    body = params.body
    _rename(body, ("max_tokens", "max_completion_tokens"), "max_output_tokens")
    _nest(body, "reasoning_effort", "reasoning", "effort")
    # OpenAI infers the type of an assistant's message, but llama.cpp does not.
    return body | {"input": _turns(messages, type="message")}


def _read_responses(body: Json) -> Answer:
    reply = _Response.model_validate(body)
    texts = [_text_of(item.content) for item in reply.output if item.type == "message"]
    thoughts = [
        block.text or ""
        for item in reply.output
        if item.type == "reasoning"
        for block in item.content or item.summary or ()
    ]
    truncated = reply.incomplete == "max_output_tokens"
    return Answer(
        "\n".join(texts), "\n".join(thoughts), _tokens(reply), truncated, tuple(body["output"])
    )


def _tokens(reply: _Chat | _Response) -> Tokens | None:
    if reply.prompt is None or reply.completion is None:
        return None
    return Tokens(reply.prompt, reply.completion, reply.cache_read or 0, reply.cache_write or 0)


class _AnthropicMessage(BaseModel):
    content: list[_Block]
    stop_reason: str | None = None
    uncached: _Count | None = _at("usage", "input_tokens")
    completion: _Count | None = _at("usage", "output_tokens")
    cache_read: _Count | None = _at("usage", "cache_read_input_tokens")
    cache_write: _Count | None = _at("usage", "cache_creation_input_tokens")


def _write_anthropic(messages: Sequence[Message], params: ModelParams) -> Json:
    body = params.body
    _rename(body, ("max_output_tokens", "max_completion_tokens"), "max_tokens")
    _nest(body, "reasoning_effort", "output_config", "effort")
    match body:
        case {"thinking": {"budget_tokens": int(budget)}}:
            body.setdefault("max_tokens", ANTHROPIC_MAX_TOKENS + budget)
        case _:
            body.setdefault("max_tokens", ANTHROPIC_MAX_TOKENS)
    turns = _turns(messages)
    if params.prompt_caching:
        # One mark is enough: the server looks back from it to the previous turn's entry.
        block = {"type": "text", "text": messages[-1].text, "cache_control": {"type": "ephemeral"}}
        turns[-1] = {"role": messages[-1].role, "content": [block]}
    return body | {"messages": turns}


def _read_anthropic(body: Json) -> Answer:
    reply = _AnthropicMessage.model_validate(body)
    thoughts = [str(block.thinking) for block in reply.content if block.thinking]
    tokens = None
    if reply.uncached is not None and reply.completion is not None:
        read, write = reply.cache_read or 0, reply.cache_write or 0
        tokens = Tokens(reply.uncached + read + write, reply.completion, read, write)
    truncated = reply.stop_reason in ("max_tokens", "model_context_window_exceeded")
    verbatim = {"role": "assistant", "content": body["content"]}
    return Answer(_text_of(reply.content), "\n".join(thoughts), tokens, truncated, (verbatim,))


DIALECTS: Mapping[ApiProtocol, Dialect] = {
    "openai-chat": Dialect(_write_chat, _read_chat),
    "openai-responses": Dialect(_write_responses, _read_responses),
    "anthropic": Dialect(_write_anthropic, _read_anthropic),
}
