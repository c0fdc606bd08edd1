"""This serves Anthropic's Messages to a program."""

from collections.abc import Iterator

from terminalbench.core.json_type import Json
from terminalbench.models.gateway.translation import (
    ReplyWriter,
    RequestReader,
    objects,
    string,
    type_of,
)
from terminalbench.models.model import Media, Reply
from terminalbench.models.wire.dialect import Piece, arguments_of, read_call
from terminalbench.models.wire.messages import THINKING_BUDGETS

_ATTRIBUTION = "x-anthropic-billing-header:"
"""Claude Code's first system block, which Anthropic removes before the model sees it."""


class MessagesReader(RequestReader):
    """This reads a request in Messages."""

    options = {name: name for name in ("max_tokens", "temperature", "top_p", "top_k")} | {
        "stop_sequences": "stop"
    }
    other_keys = (
        *("messages", "system", "tools", "tool_choice", "thinking", "output_config"),
        *("context_management", "metadata", "service_tier", "cache_control"),
    )

    def _read(self) -> None:
        self._read_options()
        for tool in objects(self.body.get("tools")):
            self._read_tool(tool)
        self._add("system", self.body.get("system"))
        for message in self._items("messages"):
            content = message.get("content")
            if message.get("role") == "assistant":
                self._read_reply(content)
                continue
            rest = []
            for block in objects(content):
                match block:
                    case {"type": "tool_result"}:
                        self._add("tool", block.get("content"), block.get("tool_use_id"))
                    case {"type": "tool_addition", "tool": {"definition": dict(tool)}}:
                        self._read_tool(tool)
                    case _:
                        rest.append(block)
            self._add(message.get("role"), rest or string(content))

    def _read_options(self) -> None:
        body, options = self.body, self._options
        match body.get("thinking"):
            case {"budget_tokens": int(budget)}:
                efforts = (e for e in ("low", "medium") if budget <= 2 * THINKING_BUDGETS[e])
                options["reasoning_effort"] = next(efforts, "high")
        config = body.get("output_config")
        for key, value in config.items() if isinstance(config, dict) else ():
            match key, value:
                case "effort", str(effort):
                    options["reasoning_effort"] = effort
                case "format", {"schema": schema}:
                    named = {"name": "answer", "schema": schema}
                    options["response_format"] = {"type": "json_schema", "json_schema": named}
                case _ if value:
                    self._untranslatable.append(f"output_config.{key}")
        match choice := body.get("tool_choice"):
            case {"type": "tool", "name": name}:
                options["tool_choice"] = {"type": "function", "function": {"name": name}}
            case {"type": kind}:
                options["tool_choice"] = "required" if kind == "any" else kind
        if isinstance(choice, dict) and choice.get("disable_parallel_tool_use"):
            options["parallel_tool_calls"] = False
        match body.get("context_management"):
            case {"edits": edits}:  # Which thoughts to keep is for a server's template to decide.
                kinds = (type_of(edit) for edit in objects(edits))
                self._untranslatable += (k for k in kinds if not k.startswith("clear_thinking"))

    def _read_tool(self, tool: Json) -> None:
        if type_of(tool) in ("", "custom"):
            self._declare(string(tool.get("name")), tool, tool.get("input_schema"))
        else:
            self._untranslatable.append(f"a tool of the type {type_of(tool)}")

    def _read_reply(self, content: object) -> None:
        texts, thoughts, calls = [string(content)], [], []
        for block in objects(content):
            match type_of(block):
                case "text":
                    texts.append(string(block.get("text")))
                case "thinking" | "redacted_thinking":
                    thoughts.append(string(block.get("thinking")))
                case kind:
                    if kind.endswith("tool_use"):
                        id, name = string(block.get("id")), string(block.get("name"))
                        calls.append(read_call(id, name, block.get("input")))
                    if kind != "tool_use":
                        self._untranslatable.append(f"content of the type {kind}")
        self._add_reply("".join(texts), "".join(thoughts), calls)

    def _part(self, block: Json) -> str | Media | None:
        name = (
            string(block.get("title")) or "document.pdf" if type_of(block) == "document" else None
        )
        match block:
            case {"text": str(text)}:
                return "" if text.startswith(_ATTRIBUTION) else text
            case {"type": "tool_reference", "tool_name": str(tool)}:
                return f"The tool {tool} can now be called."
            case {"source": {"type": "text", "data": str(text)}}:
                return text
            case {"source": {"type": "base64", "media_type": str(kind), "data": str(data)}}:
                return Media(f"data:{kind};base64,{data}", name)
            case {"source": {"type": "url", "url": str(url)}}:
                return Media(url, name)
        return None


class MessagesWriter(ReplyWriter):
    """This writes a reply as events of Messages."""

    def begin(self) -> Iterator[Json]:
        self._blocks: list[Json] = []
        self._open: list[str] | None = None
        self.body = {
            "id": f"msg_{self._id}",
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {"input_tokens": 0, "output_tokens": 0},
        }
        yield {"type": "message_start", "message": self.body}

    def keep_alive(self) -> Json:
        return {"type": "ping"}

    def _add(self, piece: Piece) -> Iterator[Json]:
        kind = "text" if piece[0] == "text" else "thinking"
        if self._open is None or self._blocks[-1]["type"] != kind:
            signed = {"signature": ""} if kind == "thinking" else {}
            yield from self._start({"type": kind, kind: "", **signed})
            self._open = []
        self._open.append(piece[1])
        yield self._delta({"type": f"{kind}_delta", kind: piece[1]})

    def _end(self, reply: Reply) -> Iterator[Json]:
        # Half a call would be run as if it were whole.
        for call in (c for c in reply.calls if not (reply.truncated and c.is_malformed)):
            yield from self._start(
                {"type": "tool_use", "id": call.id, "name": call.name, "input": {}}
            )
            self._blocks[-1]["input"] = call.arguments
            yield self._delta({"type": "input_json_delta", "partial_json": arguments_of(call)})
        yield from self._stop()
        reason = "max_tokens" if reply.truncated else "tool_use" if reply.calls else "end_turn"
        ending = {"stop_reason": "refusal" if reply.refused else reason, "stop_sequence": None}
        tokens = self._tokens(reply)
        usage = {
            "input_tokens": max(tokens.prompt - tokens.cache_read, 0),
            "output_tokens": tokens.completion,
            "cache_read_input_tokens": tokens.cache_read,
            "cache_creation_input_tokens": 0,
        }
        self.body = self.body | ending | {"content": self._blocks, "usage": usage}
        yield {"type": "message_delta", "delta": ending, "usage": usage}
        yield {"type": "message_stop"}

    def _start(self, block: Json) -> Iterator[Json]:
        yield from self._stop()
        self._blocks.append(dict(block))
        yield {
            "type": "content_block_start",
            "index": len(self._blocks) - 1,
            "content_block": block,
        }

    def _stop(self) -> Iterator[Json]:
        if not self._blocks:
            return
        block = self._blocks[-1]
        if self._open is not None:
            block[block["type"]], self._open = "".join(self._open), None
        if block["type"] == "thinking":  # Clients drop a thought that has no signature.
            block["signature"] = "unsigned"
            yield self._delta({"type": "signature_delta", "signature": "unsigned"})
        yield {"type": "content_block_stop", "index": len(self._blocks) - 1}

    def _delta(self, delta: Json) -> Json:
        return {"type": "content_block_delta", "index": len(self._blocks) - 1, "delta": delta}
