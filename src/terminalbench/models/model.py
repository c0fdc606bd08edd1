"""What an agent knows of a model, whichever wire protocol lies behind it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from terminalbench.models.usage import Usage

Json = dict[str, Any]


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: Mapping[str, Any]
    """A JSON Schema of its arguments."""


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: Json
    """What is not a JSON object stands under the key `input`, as the model wrote it."""


@dataclass(frozen=True)
class Message:
    role: Literal["system", "user", "assistant", "tool"]
    text: str
    verbatim: tuple[Json, ...] = ()
    """A reply's `verbatim`. It is sent in place of `text`, so the model sees its own reasoning."""
    call_id: str | None = None
    """The call that a `tool` message answers."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "text", encodable(self.text))


@dataclass(frozen=True)
class Sampled:
    """As the server gave them. Tokenising the text again could give other ids."""

    prompt_token_ids: list[int] | None
    completion_token_ids: list[int] | None
    logprobs: list[float] | None


@dataclass(frozen=True)
class Reply:
    text: str
    usage: Usage
    reasoning: str = ""
    truncated: bool = False
    """The model reached its output limit before it had finished."""
    verbatim: tuple[Json, ...] = ()
    """The reply in its protocol's own form, with signed or encrypted reasoning."""
    calls: tuple[ToolCall, ...] = ()
    sampled: Sampled | None = None

    @property
    def message(self) -> Message:
        """The reply as it goes back to the model, its tool calls included."""
        return Message("assistant", self.text, self.verbatim)


class ContextOverflow(Exception):
    """The messages do not fit the model's context. Shorter ones may."""


class Model(Protocol):
    """One instance serves all the trials of a run at once."""

    @property
    def name(self) -> str: ...

    @property
    def context_limit(self) -> int | None:
        """In tokens, if it is known. Valid after `load`."""

    @property
    def priced(self) -> bool:
        """Whether replies have a cost. Valid after `load`."""

    async def load(self) -> None:
        """Do now the seconds of importing that the first `complete` would otherwise do."""

    async def complete(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> Reply:
        """Raises `ContextOverflow`, or a `Fault` of the model once retrying is of no more use.

        Cancelled during an outage, it gives the cancellation that `Fault` as its cause.
        """

    async def aclose(self) -> None: ...


def encodable(text: str) -> str:
    """`text` without lone surrogates, which JSON can spell but UTF-8 and the providers refuse."""
    return text if text.isascii() else text.encode("utf-8", "replace").decode()
