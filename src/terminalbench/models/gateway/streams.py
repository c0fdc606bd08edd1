"""Putting a streamed reply together, into the body that it would have had if sent whole."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from terminalbench.models.model import Json
from terminalbench.models.settings import ApiProtocol
from terminalbench.models.wire import load

_END_OF_EVENT = re.compile(rb"\n\r?\n")


class Assembly:
    def __init__(self) -> None:
        self.complete = False
        self.error: Json | None = None
        self.characters = 0
        """Of all that the model has written so far."""
        self.prompt_usage: Json = {}
        """The counts, if the protocol gives them before the reply."""
        self._held = bytearray()

    def events(self, data: bytes) -> Iterator[tuple[bytes, Json]]:
        """Each event that `data` completes, as it came and as read. Empty data ends the stream."""
        searched = max(len(self._held) - 2, 0)
        self._held += data or (b"\n\n" if self._held else b"")
        while end := _END_OF_EVENT.search(self._held, searched):
            raw, searched = bytes(self._held[: end.end()]), 0
            del self._held[: end.end()]
            yield raw, self._read(raw)

    def body(self) -> Json:
        raise NotImplementedError

    def _add(self, event: Json) -> None:
        raise NotImplementedError

    def _read(self, raw: bytes) -> Json:
        data = b"\n".join(line[5:] for line in raw.splitlines() if line.startswith(b"data:"))
        # An event of a shape that we do not know is for the agent to make sense of.
        with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
            event: Json = load(data)
            if event.get("error") or event.get("type") == "error":
                self.error = {"error": event.get("error") or event}
            else:
                self._add(event)
            return event
        return {}

    def _note(self, pieces: list[str], piece: object) -> None:
        if isinstance(piece, str):
            pieces.append(piece)
            self.characters += len(piece)


class _Chat(Assembly):
    def __init__(self) -> None:
        super().__init__()
        self._texts: dict[str, list[str]] = defaultdict(list)
        self._calls: dict[object, tuple[str, str, list[str]]] = {}
        self._usage = self._finish = None

    def _add(self, event: Json) -> None:
        self._usage = event.get("usage") or self._usage
        for choice in event.get("choices") or ():
            delta, is_first = choice.get("delta") or {}, not choice.get("index")
            for field in ("content", "refusal", "reasoning_content", "reasoning"):
                self._note(self._texts[field] if is_first else [], delta.get(field))
            for call in delta.get("tool_calls") or () if is_first else ():
                function = call.get("function") or {}
                # Some servers send each call whole, and number none.
                place = call.get("index", call.get("id"))
                opening: tuple[Any, Any, list[str]] = (call.get("id"), function.get("name"), [])
                self._note(self._calls.setdefault(place, opening)[2], function.get("arguments"))
            if is_first and choice.get("finish_reason"):
                self._finish, self.complete = choice["finish_reason"], True

    def body(self) -> Json:
        message: Json = {field: "".join(pieces) for field, pieces in self._texts.items()}
        message["tool_calls"] = [
            {"id": id, "function": {"name": name, "arguments": "".join(pieces)}}
            for id, name, pieces in self._calls.values()
        ]
        choice = {"message": message, "finish_reason": self._finish}
        return {"choices": [choice], "usage": self._usage}


class _Responses(Assembly):
    def __init__(self) -> None:
        super().__init__()
        self._response: Json = {}
        self._items: list[Json] = []
        self._unfinished: list[str] = []

    def _add(self, event: Json) -> None:
        kind = event["type"]
        if kind.endswith(".delta"):
            is_text = kind == "response.output_text.delta"
            self._note(self._unfinished if is_text else [], event["delta"])
        elif kind == "response.output_item.done":
            self._items.append(event["item"])
            self._unfinished.clear()
        elif kind in ("response.completed", "response.incomplete"):
            self._response, self.complete = dict(event["response"]), True
        elif kind == "response.failed":
            self.error = {"error": event["response"].get("error") or "The response failed"}

    def body(self) -> Json:
        begun = {"type": "message", "content": [{"text": "".join(self._unfinished)}]}
        streamed = [*self._items, begun] if self._unfinished else self._items
        return self._response | {"output": self._response.get("output") or streamed}


class _Anthropic(Assembly):
    _FIELDS: Mapping[str, str] = {"text": "text", "thinking": "thinking", "partial_json": "input"}

    def __init__(self) -> None:
        super().__init__()
        self._blocks: dict[object, tuple[Json, dict[str, list[str]]]] = {}
        self._usage: Json = {}
        self._stop_reason = None

    def _add(self, event: Json) -> None:
        match event["type"]:
            case "message_start":
                self.prompt_usage = dict(event["message"]["usage"])
            case "content_block_start":
                self._blocks[event["index"]] = (dict(event["content_block"]), defaultdict(list))
            case "content_block_delta":
                for source, field in self._FIELDS.items():
                    if piece := event["delta"].get(source):
                        self._note(self._blocks[event["index"]][1][field], piece)
            case "message_delta":
                self._stop_reason = event["delta"].get("stop_reason")
                self.complete = True
                counts = {name: n for name, n in event["usage"].items() if n}
                self._usage = {"output_tokens": 0} | self.prompt_usage | counts

    def body(self) -> Json:
        content = [
            block | {field: "".join(pieces) for field, pieces in streamed.items()}
            for block, streamed in self._blocks.values()
        ]
        return {"content": content, "stop_reason": self._stop_reason, "usage": self._usage}


ASSEMBLIES: Mapping[ApiProtocol, type[Assembly]] = {
    "openai-chat": _Chat,
    "openai-responses": _Responses,
    "anthropic": _Anthropic,
}


def is_usage_chunk(event: Mapping[str, Any]) -> bool:
    return "usage" in event and event.get("choices") == []
