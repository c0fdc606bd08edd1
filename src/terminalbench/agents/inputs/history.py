"""This reads a task's earlier conversation as messages. The loader has checked its shape."""

import json
from collections.abc import Iterator

from terminalbench.core.json_type import Json
from terminalbench.models.model import Message, ToolCall

_NO_RESULT = "[the result was not recorded]"


def history_messages(history: str | None) -> list[Message]:
    """As in Harbor, reasoning and images are left out, and so is a result that answers no call."""
    steps = json.loads(history)["steps"] if history else []
    return [message for step in steps for message in _messages(step)]


def _messages(step: Json) -> Iterator[Message]:
    text = _text(step["message"])
    if step["source"] != "agent":
        if text.strip():
            yield Message(step["source"], text)
        return
    calls = tuple(
        ToolCall(call["tool_call_id"], call["function_name"], call["arguments"])
        for call in step.get("tool_calls") or ()
    )
    if calls or text.strip():
        yield Message("assistant", text, calls=calls)
    results = (step.get("observation") or {}).get("results") or ()
    answers = {result.get("source_call_id"): _text(result.get("content")) for result in results}
    for call in calls:
        yield Message("tool", answers.get(call.id) or _NO_RESULT, call_id=call.id)


def _text(content: str | list[Json] | None) -> str:
    if isinstance(content, list):
        parts = (p["text"] if p["type"] == "text" else f"[{p['type']} left out]" for p in content)
        return "\n".join(parts)
    return content or ""
