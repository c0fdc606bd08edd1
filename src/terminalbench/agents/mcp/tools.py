"""This offers the tools of a trial's MCP servers to a model, and calls them for it."""

import hashlib
import json
import re
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from terminalbench.agents.mcp.client import McpSession, connect, server_fault
from terminalbench.agents.mcp.transport import START_TIMEOUT, McpError
from terminalbench.core import timers
from terminalbench.core.json_type import Json
from terminalbench.models.model import Media, Message, Tool, ToolCall
from terminalbench.sandbox.commands import BoundedOutput
from terminalbench.tasks.task import McpServer
from terminalbench.trial.trial import Trial

MAX_TOOLS = 1000
"""Of one server."""

_LONGEST_NAME = 64
_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")


class McpTools:
    """These are the tools of several servers, each named `mcp__SERVER__TOOL`."""

    def __init__(self) -> None:
        self.tools: dict[str, Tool] = {}
        self.notes: list[str] = []
        """What the model should know of each server."""
        self._owners: dict[str, tuple[McpSession, str]] = {}

    async def add(self, server: str, session: McpSession) -> None:
        for listed in await _listing(session):
            match listed:
                case {"name": str(own_name)}:
                    name, schema = self._free_name(server, own_name), listed.get("inputSchema")
                    parameters = {"type": "object", "properties": {}}
                    parameters |= schema if isinstance(schema, dict) else {}
                    self.tools[name] = Tool(name, str(listed.get("description") or ""), parameters)
                    self._owners[name] = (session, own_name)
        if advice := session.about.get("instructions"):
            self.notes.append(f"The MCP server {server} says: {advice}")

    async def call(self, call: ToolCall, timeout: float, limit: int) -> Message:
        """Whatever goes wrong is told to the model. Text over `limit` bytes loses its middle."""
        session, name = self._owners[call.name]
        parts: list[str | Media]
        try:
            async with timers.timeout(timeout):
                params = {"name": name, "arguments": call.arguments}
                parts = [*_parts(await session.request("tools/call", params))]
        except TimeoutError:
            parts = ["[it took too long, and was given up]"]
        except McpError as error:
            parts = [f"[the call failed: {error}]"]
        output = BoundedOutput(limit)
        output("\n".join(part for part in parts if isinstance(part, str)).encode(errors="replace"))
        text = output.text() if output.text().strip() else "[done, with no output]"
        images = [part for part in parts if isinstance(part, Media)]
        return Message("tool", text, call_id=call.id, parts=(text, *images) if images else ())

    def _free_name(self, server: str, tool: str) -> str:
        """Providers take only short names of plain letters."""
        name = re.sub(r"[^A-Za-z0-9_-]", "_", f"mcp__{server}__{tool}")
        if len(name) <= _LONGEST_NAME and name not in self.tools:
            return name
        mark = hashlib.sha256(ascii((server, tool)).encode()).hexdigest()[:8]
        return f"{name[: _LONGEST_NAME - 9]}_{mark}"


@asynccontextmanager
async def open_tools(trial: Trial, servers: Sequence[McpServer]) -> AsyncIterator[McpTools]:
    tools = McpTools()
    async with AsyncExitStack() as stack:
        for server in servers:
            try:
                await tools.add(
                    server.name, await stack.enter_async_context(connect(trial, server))
                )
            except McpError as error:
                if not trial.has_acted:  # Otherwise the agent may have broken it, a step earlier.
                    raise server_fault(server, error) from None
                tools.notes.append(f"The MCP server {server.name} cannot be used: {error}.")
        yield tools


async def _listing(session: McpSession) -> list[Any]:
    offers = session.about.get("capabilities")
    if not (isinstance(offers, dict) and "tools" in offers):
        return []
    tools: list[Any] = []
    params: Json = {}
    try:
        async with timers.timeout(START_TIMEOUT):
            while True:
                page = await session.request("tools/list", params)
                tools += page["tools"] if isinstance(page.get("tools"), list) else []
                if len(tools) > MAX_TOOLS:
                    raise McpError(f"it has over {MAX_TOOLS} tools")
                if not page.get("nextCursor"):
                    return tools
                params = {"cursor": page["nextCursor"]}
    except TimeoutError:
        raise McpError(f"it did not list its tools in {START_TIMEOUT} s") from None


def _parts(result: Json) -> Iterator[str | Media]:
    content = result.get("content")
    if result.get("isError"):
        yield "[the tool reports an error]"
    if not content and "structuredContent" in result:
        yield json.dumps(result["structuredContent"], ensure_ascii=False)
    for block in content if isinstance(content, list) else ():
        match block:
            case {"text": str(text)} | {"resource": {"text": str(text)}}:
                yield text
            case {"type": "image", "data": str(data), "mimeType": kind} if kind in _IMAGE_TYPES:
                yield "[an image]"
                yield Media(f"data:{kind};base64,{data}")
            case {"type": "resource_link", "uri": str(uri)}:
                yield uri
            case {"type": str(kind)}:
                yield f"[{kind} left out]"
