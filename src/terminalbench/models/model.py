"""What an agent knows of a model, whichever wire protocol lies behind it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from terminalbench.models.usage import Usage

Json = dict[str, Any]


@dataclass(frozen=True)
class Message:
    role: Literal["user", "assistant"]
    text: str
    verbatim: tuple[Json, ...] = ()
    """A reply's `verbatim`. It is sent in place of `text`, so the model sees its own reasoning."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "text", encodable(self.text))


@dataclass(frozen=True)
class Reply:
    text: str
    usage: Usage
    reasoning: str = ""
    truncated: bool = False
    """The model reached its output limit before it had finished."""
    verbatim: tuple[Json, ...] = ()
    """The reply in its protocol's own form, with signed or encrypted reasoning."""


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

    async def complete(self, messages: Sequence[Message]) -> Reply:
        """Raises `ContextOverflow`, or a `Fault` of the model once retrying is of no more use.

        Cancelled during an outage, it gives the cancellation that `Fault` as its cause.
        """

    async def aclose(self) -> None: ...


def encodable(text: str) -> str:
    """`text` without lone surrogates, which JSON can spell but UTF-8 and the providers refuse."""
    return text if text.isascii() else text.encode("utf-8", "replace").decode()
