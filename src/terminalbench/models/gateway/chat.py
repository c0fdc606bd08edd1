"""This serves Chat Completions to a program."""

import json
import time
from collections.abc import Iterable, Iterator

from terminalbench.core.json_type import Json
from terminalbench.models.gateway.translation import (
    ReplyWriter,
    RequestReader,
    objects,
    string,
    type_of,
)
from terminalbench.models.model import Media, Reply
from terminalbench.models.wire.chat import written_call
from terminalbench.models.wire.dialect import Piece, read_call

_PLAIN = """
    max_tokens temperature top_p top_k stop seed presence_penalty frequency_penalty verbosity
    reasoning_effort tool_choice parallel_tool_calls
""".split()  # noqa: SIM905


class ChatReader(RequestReader):
    """This reads a request in Chat Completions."""

    options = {name: name for name in _PLAIN} | {"max_completion_tokens": "max_tokens"}
    other_keys = (
        *("messages", "tools", "n", "response_format", "stream_options", "store", "metadata"),
        *(
            "user",
            "safety_identifier",
            "service_tier",
            "prompt_cache_key",
            "prompt_cache_retention",
        ),
    )

    def _read(self) -> None:
        if self.body.get("n") not in (None, 1):
            self._untranslatable.append("n")
        if type_of(shape := self.body.get("response_format")) not in ("", "text"):
            self._options["response_format"] = shape
        for tool in objects(self.body.get("tools")):
            match tool:
                case {"function": {"name": str(name)} as function}:
                    self._declare(name, dict(function), function.get("parameters"))
                case _:
                    self._untranslatable.append(f"a tool of the type {type_of(tool)}")
        for message in self._items("messages"):
            if message.get("role") == "assistant":
                self._read_reply(message)
            else:
                self._add(message.get("role"), message.get("content"), message.get("tool_call_id"))

    def _read_reply(self, message: Json) -> None:
        content, calls = message.get("content"), []
        for call in objects(message.get("tool_calls")):
            match call:
                case {"function": dict(made)} | {"custom": dict(made)}:
                    arguments = made.get("arguments", made.get("input"))
                    calls.append(
                        read_call(string(call.get("id")), string(made.get("name")), arguments)
                    )
        text = string(content) or "".join(string(part.get("text")) for part in objects(content))
        reasoning = string(message.get("reasoning_content") or message.get("reasoning"))
        self._add_reply(text, reasoning, calls)

    def _part(self, block: Json) -> str | Media | None:
        match block:
            case {"text": str(text)}:
                return text
            case {"image_url": {"url": str(url)} | str(url)}:
                return Media(url)
            case {"file": {"file_data": str(url)} as file}:
                return Media(url, string(file.get("filename")) or "document.pdf")
        return None


class ChatWriter(ReplyWriter):
    """This writes a reply as chunks of Chat Completions."""

    def begin(self) -> Iterator[Json]:
        yield self._chunk({"role": "assistant", "content": ""})

    def keep_alive(self) -> Json:
        return self._chunk({})

    def encode(self, events: Iterable[Json], *, is_last: bool = False) -> bytes:
        lines = [*map(json.dumps, events), *(["[DONE]"] if is_last else ())]
        return "".join(f"data: {line}\n\n" for line in lines).encode()

    def _add(self, piece: Piece) -> Iterator[Json]:
        yield self._chunk({"content" if piece[0] == "text" else "reasoning_content": piece[1]})

    def _end(self, reply: Reply) -> Iterator[Json]:
        text, reasoning = ("".join(self._said[kind]) for kind in ("text", "reasoning"))
        message: Json = {"role": "assistant", "content": text or (None if reply.calls else "")}
        if reasoning:
            message["reasoning_content"] = reasoning
        for index, call in enumerate(reply.calls):
            message.setdefault("tool_calls", []).append(written_call(call))
            yield self._chunk({"tool_calls": [written_call(call) | {"index": index}]})
        reason = "length" if reply.truncated else "tool_calls" if reply.calls else "stop"
        reason = "content_filter" if reply.refused else reason
        tokens = self._tokens(reply)
        usage = {
            "prompt_tokens": tokens.prompt,
            "completion_tokens": tokens.completion,
            "total_tokens": tokens.prompt + tokens.completion,
            "prompt_tokens_details": {"cached_tokens": tokens.cache_read},
        }
        yield (last := self._chunk({}, reason))
        yield last | {"choices": [], "usage": usage}
        choice = {"index": 0, "message": message, "finish_reason": reason}
        self.body = last | {"object": "chat.completion", "choices": [choice], "usage": usage}

    def _chunk(self, delta: Json, finish_reason: str | None = None) -> Json:
        return {
            "id": f"chatcmpl-{self._id}",
            "object": "chat.completion.chunk",
            "created": int(time.time()),
            "model": self._model,
            "choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}],
        }
