"""This runs an MCP server in the sandbox, and speaks to it in lines of JSON."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from terminalbench.agents.mcp.transport import MAX_MESSAGE, Close, McpError, Receive, Send
from terminalbench.core import timers
from terminalbench.core.aio import uninterrupted
from terminalbench.core.errors import Fault
from terminalbench.core.json_type import Json
from terminalbench.sandbox.commands import BoundedOutput
from terminalbench.sandbox.protocol import Command
from terminalbench.tasks.task import McpServer
from terminalbench.trial.trial import Trial

_TIME_TO_EXIT = 2


@asynccontextmanager
async def stdio(
    trial: Trial, server: McpServer, receive: Receive, close: Close
) -> AsyncIterator[Send]:
    held, complaints = bytearray(), BoundedOutput(1000)

    def read(data: bytes) -> None:
        *ends, rest = data.split(b"\n")
        for end in ends:
            receive(bytes(held) + end)
            held.clear()
        held.extend(rest)
        if len(held) > MAX_MESSAGE:
            held.clear()
            close(McpError(f"it sent a message of over {MAX_MESSAGE >> 20} MiB"))

    async def send(message: Json) -> None:
        process.write(json.dumps(message).encode() + b"\n")

    async def watch() -> None:
        try:
            ending = f"it ended with exit code {await process.wait()}. {complaints.text()}"
        except Fault as fault:
            ending = fault.message
        close(McpError(ending.strip().removesuffix(".")))

    env = {**trial.settings.inputs.env, **server.env}
    command = Command(server.argv, user=trial.current.agent.user, env=env)
    process = await trial.sandbox.spawn(command, read, complaints)
    watching = asyncio.create_task(watch())
    try:
        yield send
        process.close_input()  # It may have something to save.
        with suppress(TimeoutError):
            async with timers.timeout(_TIME_TO_EXIT):
                await asyncio.shield(watching)
    finally:
        if watching.cancel():
            await uninterrupted(process.kill())
