"""These base classes read a program's request in one protocol, and write it a reply.

Every request is read, for the record. The writing is used only where the model's server speaks
another protocol. Nothing in a request can be trusted to have the documented shape.
"""

import json
import secrets
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, ClassVar

from terminalbench.core.json_type import Json
from terminalbench.models.model import Media, Message, Prompt, Reply, Tool
from terminalbench.models.usage import Tokens
from terminalbench.models.wire.dialect import Piece

MAX_MESSAGES = 100_000

_NO_PARAMETERS = {"type": "object", "properties": {}}
_CHARACTERS_A_TOKEN = 4


class RequestReader:
    """This makes a `Prompt` of one request, and names whatever does not fit into that."""

    options: ClassVar[Mapping[str, str]]
    """The keys that are plain options, each with its name in Chat Completions."""
    other_keys: ClassVar[Collection[str]]
    """Those that `read` deals with, and those that change nothing that the model writes."""

    def __init__(self, body: Json) -> None:
        self.body = body
        self._messages: list[Message] = []
        self._tools: dict[str, Tool] = {}
        self._options = {
            ours: body[theirs]
            for theirs, ours in self.options.items()
            if body.get(theirs) is not None
        }
        known = {"model", "stream", *self.options, *self.other_keys}
        self._untranslatable = [key for key, value in body.items() if value and key not in known]
        self._read()
        if not self._tools:
            self._options.pop("tool_choice", None)
            self._options.pop("parallel_tool_calls", None)
        follows = string(body.get("previous_response_id")) or None
        tools = [*self._tools.values()]
        self.prompt = Prompt(self._messages, tools, self._options, self._untranslatable, follows)

    def _read(self) -> None:
        raise NotImplementedError

    def _part(self, block: Json) -> str | Media | None:
        """None for a block that is neither text, an image nor a document."""
        raise NotImplementedError

    def _add(self, role: Any, content: object, call_id: object = None) -> None:
        """Add a message of the system, the user or a tool."""
        blocks = objects(content) if isinstance(content, list) else []
        parts: list[str | Media] = [content] if isinstance(content, str) else []
        texts = [content] if isinstance(content, str) else []
        for block in blocks:
            if (part := self._part(block)) is None:
                self._untranslatable.append(f"content of the type {type_of(block)}")
            elif part:
                parts.append(part)
            if part != "":
                texts.append(part if isinstance(part, str) else f"[{type_of(block)}]")
        has_media = any(isinstance(part, Media) for part in parts)
        role = role if role in ("user", "tool") else "system"
        if role == "tool" or any(texts):
            identity = string(call_id) if role == "tool" else None
            kept = tuple(parts) if has_media else ()
            self._messages.append(Message(role, "\n".join(texts), call_id=identity, parts=kept))

    def _add_reply(self, text: str = "", reasoning: str = "", calls: Iterable[Any] = ()) -> None:
        """A reply may come back in several items."""
        is_begun = self._messages and self._messages[-1].role == "assistant"
        begun = self._messages.pop() if is_begun else Message("assistant", "")
        self._messages.append(
            Message(
                "assistant",
                "\n".join(filter(None, (begun.text, text))),
                calls=(*begun.calls, *calls),
                reasoning="\n".join(filter(None, (begun.reasoning, reasoning))),
            )
        )

    def _declare(self, name: str, tool: Json, parameters: object) -> None:
        schema = parameters if isinstance(parameters, dict) else _NO_PARAMETERS
        self._tools[name] = Tool(
            name, string(tool.get("description")), schema, tool.get("strict") is True
        )

    def _items(self, key: str) -> list[Json]:
        if len(items := objects(self.body.get(key))) > MAX_MESSAGES:
            raise ValueError(f"it has over {MAX_MESSAGES} messages")
        return items


class ReplyWriter:
    """This gives one reply as events. After `end`, `body` is the same reply whole."""

    def __init__(self, reader: Any, model: str) -> None:
        self._reader, self._model = reader, model
        self._id = secrets.token_hex(12)
        self._said: dict[str, list[str]] = {"text": [], "reasoning": []}
        self.body: Json = {}

    def begin(self) -> Iterator[Json]:
        raise NotImplementedError

    def keep_alive(self) -> Json:
        raise NotImplementedError

    def add(self, piece: Piece) -> Iterator[Json]:
        self._said[piece[0]].append(piece[1])
        return self._add(piece)

    def end(self, reply: Reply) -> Iterator[Json]:
        """Calls are given here, whole, since only then is it known whether they are well formed."""
        rest: tuple[Piece, ...] = (("reasoning", reply.reasoning), ("text", reply.text))
        said = {kind: "".join(pieces) for kind, pieces in self._said.items()}
        for kind, whole in rest if reply.text.startswith(said["text"]) else ():
            if whole.startswith(said[kind]) and (more := whole[len(said[kind]) :]):
                yield from self.add((kind, more))
        yield from self._end(reply)

    def failure(self, error: Json) -> Json:
        """The event that ends a stream with this error."""
        return error

    def encode(self, events: Iterable[Json], *, is_last: bool = False) -> bytes:
        return "".join(f"event: {e['type']}\ndata: {json.dumps(e)}\n\n" for e in events).encode()

    def _add(self, piece: Piece) -> Iterator[Json]:
        raise NotImplementedError

    def _end(self, reply: Reply) -> Iterator[Json]:
        raise NotImplementedError

    def _tokens(self, reply: Reply) -> Tokens:
        """Agents go by these to know when to summarise, so missing ones are estimated."""
        usage = reply.usage
        if usage.prompt_tokens:
            return Tokens(usage.prompt_tokens, usage.completion_tokens, usage.cached_tokens)
        sizes = (len(json.dumps(self._reader.body)), len(reply.text + reply.reasoning))
        return Tokens(*(size // _CHARACTERS_A_TOKEN for size in sizes))


def objects(value: object) -> list[Json]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def string(value: object) -> str:
    return value if isinstance(value, str) else ""


def type_of(value: object) -> str:
    return string(value.get("type")) if isinstance(value, dict) else ""
