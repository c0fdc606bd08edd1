"""These types are what an agent knows of a model, whichever protocol lies behind it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from terminalbench.core.json_type import Json
from terminalbench.models.usage import Usage


@dataclass(frozen=True)
class Tool:
    """This declares a function that the model may call."""

    name: str
    description: str
    parameters: Mapping[str, Any]
    """A JSON Schema of its arguments."""
    strict: bool = False

    @property
    def definition(self) -> Json:
        """The tool as Chat Completions declares it, which is also how trajectories keep it."""
        function = {name: value for name, value in vars(self).items() if value is not False}
        return {"type": "function", "function": function}


@dataclass(frozen=True)
class ToolCall:
    """This is the model's call of a tool."""

    id: str
    name: str
    arguments: Json
    """What is not a JSON object stands under the key `input`, as the model wrote it."""
    is_malformed: bool = False
    """The model did not write a JSON object."""


@dataclass(frozen=True)
class Media:
    """This is an image or a document in a message."""

    url: str
    """A `data:` URL holds the content itself."""
    filename: str | None = None
    """Only a document has one."""


@dataclass(frozen=True)
class Message:
    """This is one turn of a conversation."""

    role: Literal["system", "user", "assistant", "tool"]
    text: str
    verbatim: tuple[Json, ...] = ()
    """A reply's `verbatim`. It is sent in place of the rest, so the model sees its reasoning."""
    call_id: str | None = None
    """The call that a `tool` message answers."""
    parts: tuple[str | Media, ...] = ()
    """The whole content, in order, if there is more to it than `text`."""
    calls: tuple[ToolCall, ...] = ()
    reasoning: str = ""

    def __post_init__(self) -> None:
        object.__setattr__(self, "text", encodable(self.text))


@dataclass(frozen=True)
class Prompt:
    """This is a request in no particular protocol."""

    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    options: Json = field(default_factory=dict)
    """Sampling and the like, under their names in Chat Completions."""
    untranslatable: Sequence[str] = ()
    """The names of whatever else the agent's request had."""
    follows: str | None = None
    """The id of an earlier reply, whose conversation the provider has stored."""


@dataclass(frozen=True)
class Sampled:
    """These are a reply's tokens as the server gave them. Tokenising again could give others."""

    prompt_token_ids: list[int] | None
    completion_token_ids: list[int] | None
    logprobs: list[float] | None


@dataclass(frozen=True)
class Reply:
    """This is what the model answered, and what that cost."""

    text: str
    usage: Usage
    reasoning: str = ""
    truncated: bool = False
    """The model reached its output limit before it had finished."""
    verbatim: tuple[Json, ...] = ()
    """The reply in its protocol's own form, with signed or encrypted reasoning."""
    calls: tuple[ToolCall, ...] = ()
    sampled: Sampled | None = None
    refused: bool = False
    """The model, or its provider's filter, declined to answer."""
    garbled: bool = False
    """The server could not parse what the model wrote."""
    id: str | None = None
    replayed_from: str | None = None
    """The model that gave it in a stored attempt. Its usage was paid for there."""

    @property
    def message(self) -> Message:
        """The reply as it goes back to the model, its tool calls included."""
        if self.verbatim:
            return Message("assistant", self.text, self.verbatim)
        return Message("assistant", self.text, calls=self.calls, reasoning=self.reasoning)


class ContextOverflow(Exception):
    """The messages do not fit the model's context. Shorter ones may."""


def encodable(text: str) -> str:
    """`text` without lone surrogates, which JSON can spell but UTF-8 and the providers refuse."""
    return text if text.isascii() else text.encode("utf-8", "replace").decode()
