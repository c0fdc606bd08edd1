"""The three protocols have these parts in common."""

import json
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import AliasPath, BaseModel, Field
from pydantic_core import from_json

from terminalbench.core.json_type import Json
from terminalbench.models.model import Prompt, Sampled, ToolCall, encodable
from terminalbench.models.usage import Tokens

Count = Annotated[int, Field(ge=0, lt=2**53)]
Piece = tuple[Literal["text", "reasoning"], str]

_END_OF_EVENT = re.compile(rb"\n\r?\n")


@dataclass(frozen=True)
class Answer:
    """This is a reply as it was read, before it is judged and priced."""

    text: str = ""
    reasoning: str = ""
    tokens: Tokens | None = None
    finish_reason: str | None = None
    """In the server's own word."""
    verbatim: tuple[Json, ...] = ()
    calls: tuple[ToolCall, ...] = ()
    sampled: Sampled | None = None
    id: str | None = None


class Assembly:
    """This puts a streamed reply together, into the body that it would have had if sent whole."""

    def __init__(self) -> None:
        self.complete = False
        self.finish_reason: str | None = None
        self.error: Json | None = None
        self.characters = 0
        """Of all that the model has written so far."""
        self.pieces: list[Piece] = []
        """The text and the reasoning, as they came. A reader may empty it."""
        self._held = bytearray()

    def events(self, data: bytes) -> list[tuple[bytes, Json]]:
        """Each event that `data` completes, as it came and as read. Empty data ends the stream."""
        searched = max(len(self._held) - 2, 0)
        self._held += data or (b"\n\n" if self._held else b"")
        events, start = [], 0
        while end := _END_OF_EVENT.search(self._held, max(start, searched)):
            raw, start = bytes(self._held[start : end.end()]), end.end()
            events.append((raw, self._read(raw)))
        del self._held[:start]
        return events

    def body(self) -> Json:
        raise NotImplementedError

    def _add(self, event: Json) -> None:
        raise NotImplementedError

    def _read(self, raw: bytes) -> Json:
        data = b"\n".join(line[5:] for line in raw.splitlines() if line.startswith(b"data:"))
        if not data.lstrip().startswith(b"{"):
            self.complete |= data.strip() == b"[DONE]" and self.characters > 0
            return {}
        # An event of a shape that we do not know is for the agent to make sense of.
        with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
            event: Json = load(data)
            self.error = self.error or error_in(event)
            self._add(event)
            return event
        return {}

    def _note(
        self, pieces: list[str], piece: object, kind: Literal["text", "reasoning"] | None = None
    ) -> None:
        if piece and isinstance(piece, str):
            pieces.append(piece)
            self.characters += len(piece)
            if kind:
                self.pieces.append((kind, piece))


@dataclass(frozen=True)
class Dialect:
    """This gathers the functions that speak one protocol."""

    path: str
    spell: Callable[[Json, str], Json]
    """Gives options under this protocol's names, for the named model."""
    write: Callable[[Prompt, str, bool], Json]
    """Gives a streamed request to the named model, which may be asked to cache it."""
    read: Callable[[Json], Answer]
    """Raises `ValueError` for a body that is not a reply."""
    assembly: Callable[[], Assembly]
    lacks: Collection[str] = ()
    """The options of Chat Completions for which it has nothing."""


class Block(BaseModel):
    """This is one part of a reply's content."""

    type: str = "text"
    text: str | None = None
    refusal: str | None = None
    thinking: Any = None
    id: str | None = None
    name: str | None = None
    input: Any = None


def at(*path: str) -> Any:
    """A field that stands deeper in the body."""
    return Field(default=None, validation_alias=AliasPath(*path))


def load(text: str | bytes) -> Any:
    """A model can stop in the middle of a character, and some servers then escape half of it."""
    with suppress(ValueError):
        return from_json(text)
    return json.loads(encodable(json.dumps(json.loads(text), ensure_ascii=False)))


def error_in(body: object) -> Json | None:
    """The error within a reply or an event that came with the status 200."""
    match body:
        case {"error": error} | {"response": {"error": error}} if error:
            return {"error": error}
        case {"choices": [{"error": error}, *_]} if error:
            return {"error": error}
        case {"type": "error" | "response.failed"} | {"object": "error"}:
            return {"error": body}
    return None


def read_call(id: str | None, name: str | None, arguments: object) -> ToolCall:
    parsed = {} if arguments is None else arguments
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            parsed = load(arguments.strip() or "{}")
    if isinstance(parsed, dict):
        return ToolCall(id or "", name or "", parsed)
    return ToolCall(id or "", name or "", {"input": arguments}, is_malformed=True)


def arguments_of(call: ToolCall) -> str:
    return json.dumps(call.arguments, ensure_ascii=False)


def text_of(content: str | list[Block] | None) -> str:
    if isinstance(content, list):
        return "".join(block.text or block.refusal or "" for block in content)
    return content or ""


def nest(body: Json, flat: str, parent: str, key: str) -> None:
    """Move an option from its name in Chat Completions to where another protocol has it."""
    if flat in body and isinstance(body.get(parent, {}), dict):
        body[parent] = {key: body.pop(flat), **body.get(parent, {})}


def rename(body: Json, old_names: tuple[str, ...], new: str) -> None:
    for old in old_names:
        if old in body:
            body.setdefault(new, body.pop(old))
