"""This serves OpenAI's Responses to a program.

Other protocols have only plain functions. A tool in a namespace gets a joined name, and one that
takes free text gets a single argument. Each call is turned back into what the program declared.
"""

import hashlib
import json
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from terminalbench.core.json_type import Json
from terminalbench.models.gateway.translation import (
    ReplyWriter,
    RequestReader,
    objects,
    string,
    type_of,
)
from terminalbench.models.model import Media, Reply, ToolCall
from terminalbench.models.wire.dialect import Piece, read_call

_LONGEST_NAME = 64
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_SUMMARY = "terminalbench summary:"
"""It marks a compaction that we made, whose content is therefore not encrypted."""
_SUMMARISE = (
    "This conversation is about to be replaced by your summary of it. Write down the task, what "
    "has been done and learnt, and what is left to do. Call no tool."
)


class _Declared(NamedTuple):
    """This is a tool as the program declared it."""

    kind: str
    name: str
    namespace: str = ""


class ResponsesReader(RequestReader):
    """This reads a request in Responses."""

    options = {name: name for name in ("temperature", "top_p", "parallel_tool_calls")} | {
        "max_output_tokens": "max_tokens"
    }
    other_keys = (
        *("input", "instructions", "tools", "tool_choice", "reasoning", "text", "truncation"),
        *("include", "store", "stream_options", "metadata", "client_metadata", "user"),
        *("safety_identifier", "service_tier", "prompt_cache_key", "prompt_cache_retention"),
    )

    def _read(self) -> None:
        self.declared: dict[str, _Declared] = {}
        self.wants_compaction = False
        self._read_options()
        self._read_tools(self.body.get("tools"))
        self._add("system", self.body.get("instructions"))
        self._add("user", string(self.body.get("input")))
        for item in self._items("input"):
            self._read_item(item)

    def _read_options(self) -> None:
        body, options = self.body, self._options
        self._read_effort(body)
        match text := body.get("text"):
            case {"format": {"type": "json_schema", **schema}}:
                options["response_format"] = {"type": "json_schema", "json_schema": schema}
            case {"format": {"type": "json_object"} as shape}:
                options["response_format"] = shape
        if isinstance(text, dict) and text.get("verbosity"):
            options["verbosity"] = text["verbosity"]
        match body.get("tool_choice"):
            case {"type": "function" | "custom", "name": name}:
                options["tool_choice"] = {"type": "function", "function": {"name": name}}
            case str(choice):
                options["tool_choice"] = choice
            case dict(choice):
                self._untranslatable.append(f"a tool_choice of the type {type_of(choice)}")
        if body.get("truncation") == "auto":
            self._untranslatable.append("truncation")

    def _read_effort(self, settings: Json) -> None:
        match settings.get("reasoning"):
            case {"effort": str(effort)}:
                self._options["reasoning_effort"] = effort

    def _read_tools(self, tools: object, namespace: str = "") -> None:
        for tool in objects(tools):
            kind = type_of(tool)
            name = "tool_search" if kind == "tool_search" else string(tool.get("name"))
            joined = _joined(namespace, name)
            if kind == "namespace" and not namespace:
                self._read_tools(tool.get("tools"), name)
                continue
            if kind == "custom":
                self._declare(joined, {"description": _described(tool)}, _FREE_TEXT)
            elif kind == "function" or (kind, tool.get("execution")) == ("tool_search", "client"):
                self._declare(joined, tool, tool.get("parameters"))
            else:
                self._untranslatable.append(f"a tool of the type {kind}")
            self.declared[joined] = _Declared(kind, name, namespace)

    def _read_item(self, item: Json) -> None:
        kind, content, call_id = type_of(item), item.get("content"), string(item.get("call_id"))
        name = _joined(string(item.get("namespace")), string(item.get("name")))
        match kind:
            case "" | "message" if item.get("role") == "assistant":
                self._add_reply(string(content) or _text_in(content))
            case "" | "message":
                self._add(item.get("role"), content)
            case "agent_message":
                sender = {"text": f"From {string(item.get('author'))}:"}
                self._add("user", [sender, *objects(content)])
            case "reasoning":
                self._add_reply(reasoning=_text_in(content) or _text_in(item.get("summary")))
            case "function_call" | "tool_search_call":
                call = read_call(call_id, name or "tool_search", item.get("arguments"))
                self._add_reply(calls=[call])
            case "custom_tool_call":
                self._add_reply(calls=[ToolCall(call_id, name, {"input": item.get("input")})])
            case "function_call_output" | "custom_tool_call_output":
                self._add("tool", item.get("output"), call_id)
            case "additional_tools":
                self._read_tools(item.get("tools"))
            case "tool_search_output":
                known = set(self._tools)
                self._read_tools(item.get("tools"))
                found = ", ".join(name for name in self._tools if name not in known)
                self._add("tool", f"Tools that can now be called: {found or 'no more'}.", call_id)
            case "configuration_update" if item.keys() <= {"type", "id", "reasoning"}:
                self._read_effort(item)
            case "compaction_trigger":
                self.wants_compaction, self._options["tool_choice"] = True, "none"
                self._add("user", _SUMMARISE)
            case "compaction" if string(item.get("encrypted_content")).startswith(_SUMMARY):
                summary = item["encrypted_content"].removeprefix(_SUMMARY)
                self._add("user", f"A summary of the conversation so far:\n{summary}")
            case _:
                self._untranslatable.append(f"an item of the type {kind}")
                if kind.endswith("_call"):
                    self._add_reply(calls=[ToolCall(call_id or string(item.get("id")), kind, {})])
                elif kind.endswith("_output"):
                    self._add("tool", item.get("output"), call_id)

    def _part(self, block: Json) -> str | Media | None:
        match block:
            case {"text": str(text)}:
                return text
            case {"image_url": str(url)}:
                return Media(url)
            case {"file_data": str(url)} | {"file_url": str(url)}:
                return Media(url, string(block.get("filename")) or "document.pdf")
        return None


def _joined(namespace: str, name: str) -> str:
    joined = name if namespace in ("", "functions") else f"{namespace}__{name}"
    if len(joined) <= _LONGEST_NAME:
        return joined
    return hashlib.sha256(joined.encode()).hexdigest()[:8] + joined[8 - _LONGEST_NAME :]


def _described(tool: Json) -> str:
    description = f"{string(tool.get('description'))}\n\nGive the whole text as `input`."
    match tool.get("format"):
        case {"syntax": str(syntax), "definition": str(grammar)}:
            return f"{description} It must follow this {syntax} grammar:\n{grammar}"
    return description


def _text_in(blocks: object) -> str:
    return "".join(string(block.get("text") or block.get("refusal")) for block in objects(blocks))


class ResponsesWriter(ReplyWriter):
    """This writes a reply as events of Responses."""

    def begin(self) -> Iterator[Json]:
        self._items: list[Json] = []
        self._open: list[str] | None = None
        self._sequence = 0
        self.body = {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": self._model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "parallel_tool_calls": self._reader.body.get("parallel_tool_calls") is not False,
            "tool_choice": "auto",
            "tools": [],
        }
        yield {"type": "response.created", "response": self.body}

    def keep_alive(self) -> Json:
        return {"type": "response.in_progress", "response": self.body}

    def failure(self, error: Json) -> Json:
        failed = {"status": "failed", "error": error["error"]}
        return {"type": "response.failed", "response": self.body | failed}

    def encode(self, events: Iterable[Json], *, is_last: bool = False) -> bytes:
        numbered = [e | {"sequence_number": n} for n, e in enumerate(events, self._sequence)]
        self._sequence += len(numbered)
        return super().encode(numbered)

    def _add(self, piece: Piece) -> Iterator[Json]:
        if self._reader.wants_compaction:
            return
        kind = "message" if piece[0] == "text" else "reasoning"
        if self._open is None or self._items[-1]["type"] != kind:
            is_text = kind == "message"
            empty = {"role": "assistant", "content": []} if is_text else {"summary": []}
            yield from self._start({"type": kind, **empty}, "msg" if is_text else "rs")
            self._open = []
            yield self._about_part("part.added", part=self._part(""))
        self._open.append(piece[1])
        yield self._about_part("text.delta", delta=piece[1])

    def _end(self, reply: Reply) -> Iterator[Json]:
        if self._reader.wants_compaction:
            yield from self._start(
                {"type": "compaction", "encrypted_content": _SUMMARY + reply.text}, "cmp"
            )
        else:
            for call in reply.calls:
                yield from self._call(call)
        yield from self._stop()
        reason = (
            "content_filter" if reply.refused else "max_output_tokens" if reply.truncated else ""
        )
        tokens = self._tokens(reply)
        self.body = self.body | {
            "status": "incomplete" if reason else "completed",
            "incomplete_details": {"reason": reason} if reason else None,
            "output": self._items,
            "usage": {
                "input_tokens": tokens.prompt,
                "output_tokens": tokens.completion,
                "total_tokens": tokens.prompt + tokens.completion,
                "input_tokens_details": {
                    "cached_tokens": tokens.cache_read,
                    "cache_write_tokens": 0,
                },
                "output_tokens_details": {"reasoning_tokens": 0},
            },
        }
        yield {"type": f"response.{self.body['status']}", "response": self.body}

    def _call(self, call: ToolCall) -> Iterator[Json]:
        kind, name, namespace = self._reader.declared.get(
            call.name, _Declared("function", call.name)
        )
        if kind == "tool_search":
            search = {
                "type": "tool_search_call",
                "execution": "client",
                "arguments": call.arguments,
            }
            yield from self._start(search | {"call_id": call.id}, "ts")
            return
        given = call.arguments.get("input")
        is_text = isinstance(given, str) and (call.is_malformed or kind == "custom")
        written = given if is_text else json.dumps(call.arguments, ensure_ascii=False)
        item = {"call_id": call.id, "name": name} | ({"namespace": namespace} if namespace else {})
        made, field = (
            ("custom_tool_call", "input") if kind == "custom" else ("function_call", "arguments")
        )
        yield from self._start(
            item | {"type": made, field: ""}, "ctc" if kind == "custom" else "fc"
        )
        self._items[-1][field] = written
        yield self._about_item(f"{made}_{field}.delta", delta=written)
        yield self._about_item(f"{made}_{field}.done", **{"name": name, field: written})

    def _start(self, item: Json, prefix: str) -> Iterator[Json]:
        yield from self._stop()
        item = item | {"id": f"{prefix}_{self._id}{len(self._items)}"}
        self._items.append(item | {"status": "completed"})
        yield self._about_item("output_item.added", item=item | {"status": "in_progress"})

    def _stop(self) -> Iterator[Json]:
        if self._open is not None:
            part, self._open = self._part("".join(self._open)), None
            self._items[-1]["content" if self._is_text else "summary"] = [part]
            yield self._about_part("text.done", text=part["text"])
            yield self._about_part("part.done", part=part)
        if self._items:
            yield self._about_item("output_item.done", item=self._items[-1])

    @property
    def _is_text(self) -> bool:
        return bool(self._items[-1]["type"] == "message")

    def _part(self, text: str) -> Json:
        if self._is_text:
            return {"type": "output_text", "text": text, "annotations": []}
        return {"type": "summary_text", "text": text}

    def _about_part(self, what: str, **fields: object) -> Json:
        if not self._is_text:
            return self._about_item(f"reasoning_summary_{what}", summary_index=0, **fields)
        if what.startswith("part"):
            return self._about_item(f"content_{what}", content_index=0, **fields)
        return self._about_item(f"output_{what}", content_index=0, logprobs=[], **fields)

    def _about_item(self, what: str, **fields: object) -> Json:
        place = {"output_index": len(self._items) - 1, "item_id": self._items[-1]["id"]}
        return {"type": f"response.{what}", **place, **fields}
