"""These functions write MCP servers and a history in the forms that programs read."""

import json
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby

from terminalbench.agents.mcp.transport import START_TIMEOUT
from terminalbench.core.json_type import Json
from terminalbench.models.model import Message
from terminalbench.tasks.task import McpServer
from terminalbench.trial.log import now


def mcp_json(servers: Sequence[McpServer]) -> str:
    """Write the servers as Claude Code's `.mcp.json`, which many other programs read too."""

    def entry(server: McpServer) -> Json:
        if server.transport == "stdio":
            return {"type": "stdio", **_command(server)}
        kind = "sse" if server.transport == "sse" else "http"
        return {"type": kind, "url": server.url, "headers": dict(server.headers)}

    return json.dumps({"mcpServers": {server.name: entry(server) for server in servers}})


def codex_config(servers: Sequence[McpServer], *, required: bool) -> str:
    """Codex ends before it asks the model if a `required` server fails."""

    def entry(server: McpServer) -> Json:
        address = {"url": server.url, "http_headers": server.headers}
        waiting = {"required": required, "startup_timeout_sec": START_TIMEOUT}
        return (_command(server) if server.transport == "stdio" else address) | waiting

    return f"mcp_servers = {_toml({server.name: entry(server) for server in servers})}\n"


def _command(server: McpServer) -> Json:
    return {"command": server.argv[0], "args": server.argv[1:], "env": dict(server.env)}


def _toml(value: object) -> str:
    """Text, numbers and lists of them are written as in JSON, but for one character."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_toml(k)} = {_toml(v)}" for k, v in value.items()) + "}"
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def claude_code_session(messages: Sequence[Message], session: str, workdir: str) -> str:
    """Write messages as a session of Claude Code, which has no place for a system message."""
    events: list[Json] = []
    for message in _anthropic_messages(messages):
        links = {"uuid": str(uuid.uuid4()), "parentUuid": events[-1]["uuid"] if events else None}
        about = {"sessionId": session, "timestamp": now(), "cwd": workdir, "isSidechain": False}
        events.append({"type": message["role"], "message": message, **links, **about})
    return _lines(events)


def _anthropic_messages(messages: Sequence[Message]) -> Iterator[Json]:
    for role, run in groupby(messages, lambda message: message.role):
        if role == "user":
            yield from ({"role": role, "content": message.text} for message in run)
        elif role == "tool":
            results = [
                {"type": "tool_result", "tool_use_id": message.call_id, "content": message.text}
                for message in run
            ]
            yield {"role": "user", "content": results}
        elif role == "assistant":
            yield from map(_anthropic_reply, run)


def _anthropic_reply(message: Message) -> Json:
    text = [{"type": "text", "text": message.text}] if message.text.strip() else []
    calls = [
        {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments}
        for call in message.calls
    ]
    return {
        "type": "message",
        "id": f"msg_{uuid.uuid4().hex}",
        "role": "assistant",
        "content": [*text, *calls],
        "usage": {"input_tokens": 0, "output_tokens": 0},
    }


def codex_rollout(messages: Sequence[Message], session: str, workdir: str) -> str:
    time = now()
    about = {"id": session, "session_id": session, "timestamp": time, "cwd": workdir}
    origin = {"originator": "codex_exec", "cli_version": "unknown", "source": "exec"}
    lines = [("session_meta", about | origin)]
    lines += [("response_item", item) for message in messages for item in _codex_items(message)]
    return _lines({"timestamp": time, "type": kind, "payload": line} for kind, line in lines)


def _codex_items(message: Message) -> Iterator[Json]:
    if message.role == "tool":
        yield {"type": "function_call_output", "call_id": message.call_id, "output": message.text}
    elif message.text.strip():
        role = "developer" if message.role == "system" else message.role
        kind = "output_text" if role == "assistant" else "input_text"
        yield {"type": "message", "role": role, "content": [{"type": kind, "text": message.text}]}
    for call in message.calls:
        given = json.dumps(call.arguments, ensure_ascii=False)
        yield {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": given}


def _lines(values: Iterable[Json]) -> str:
    return "".join(json.dumps(value) + "\n" for value in values)
