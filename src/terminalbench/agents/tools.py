"""This agent works through the model's own tool calls: read, write and run a command."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import AliasChoices, Field

from terminalbench.agents import shell_tools
from terminalbench.agents.account import TrialAccount
from terminalbench.agents.inputs.accepts import Accepts, servers_of
from terminalbench.agents.inputs.history import history_messages
from terminalbench.agents.inputs.text import described_instruction
from terminalbench.agents.mcp.tools import McpTools, open_tools
from terminalbench.agents.params import Strict
from terminalbench.models.client import Model
from terminalbench.models.model import ContextOverflow, Message, Tool, ToolCall
from terminalbench.sandbox.commands import BoundedOutput, Result
from terminalbench.trial import trajectory
from terminalbench.trial.outcome import StopReason
from terminalbench.trial.trial import Trial

MAX_CALLS = 100
"""In one reply."""

_SYSTEM = (
    "You are working alone on a Linux machine, through the tools that you are given. Nobody can "
    "answer questions. Do the task, check the result, and then reply without a tool call."
)
_CUT_OFF = "Your reply reached the output limit, so nothing was run. Work in smaller pieces."
_GARBLED = "The server could not read your tool call, so nothing was run. Write it again."


def _tool(name: str, description: str, **fields: str) -> Tool:
    properties = {field: {"type": "string", "description": text} for field, text in fields.items()}
    return Tool(
        name, description, {"type": "object", "properties": properties, "required": [*fields]}
    )


_PATH = "Absolute, or relative to the working directory."
TOOLS = {
    tool.name: tool
    for tool in (
        _tool("read_file", "Show a text file.", path=_PATH),
        _tool(
            "write_file",
            "Create or replace a file, and any folders above it.",
            path=_PATH,
            content="The whole of the new text.",
        ),
        _tool(
            "bash",
            "Run a command in a new shell in the working directory, and show its output. Files "
            "and background jobs last; variables and `cd` do not.",
            command="It gets no input.",
        ),
    )
}
DIGEST = hashlib.sha256(repr((_SYSTEM, _CUT_OFF, TOOLS)).encode()).hexdigest()


class ToolsParams(Strict):
    """These are the `--harness-params` of `tools`."""

    max_turns: int = Field(
        default=100, ge=1, validation_alias=AliasChoices("max_turns", "max_iterations")
    )
    timeout: float | None = Field(default=None, gt=0)
    command_timeout: float = Field(default=300, gt=0)
    max_observation_bytes: int = Field(default=30_000, ge=100)


class ToolsAgent:
    """This answers the model's calls until it replies without one."""

    name = "tools"
    version = "1.0"
    accepts = Accepts(mcp_servers=True, skills=True, history=True)

    def __init__(self, model: Model, params: ToolsParams) -> None:
        self._model, self._params = model, params

    async def set_up(self, trial: Trial) -> None:
        await self._model.endpoint()

    async def run(self, trial: Trial) -> StopReason:
        async with open_tools(trial, servers_of(trial.task, trial.settings.inputs)) as mcp:
            return await self._converse(trial, mcp)

    async def _converse(self, trial: Trial, mcp: McpTools) -> StopReason:
        record, account = trial.trajectory, TrialAccount(trial)
        sender = await self._model.sender(account)
        record.declare_tools(tools := [*TOOLS.values(), *mcp.tools.values()])
        system = "\n\n".join([_SYSTEM, *mcp.notes])
        # Its system messages were for the agent that it was recorded with.
        history = [m for m in history_messages(trial.current.history) if m.role != "system"]
        instruction = await described_instruction(trial, servers=False)
        record.add_system(system, trajectory.NEW_CONTEXT if record.turns else None)
        _record_history(record, history)
        record.add_user(instruction)
        messages = [Message("system", system), *history, Message("user", instruction)]
        for _ in range(self._params.max_turns):
            try:
                reply = await sender.complete(messages, tools)
            except ContextOverflow as overflow:
                record.add_system(f"The context is full. {overflow}")
                return StopReason.CONTEXT_LIMIT
            if reply.refused:
                return account.end_with_refusal(reply)
            calls = () if reply.truncated else reply.calls
            step = record.add_reply(reply, trajectory.recorded_calls(calls))
            if reply.truncated or reply.garbled:  # Half a call cannot be sent back.
                record.observe(problem := _CUT_OFF if reply.truncated else _GARBLED)
                messages.append(Message("user", problem))
                continue
            if not calls:
                return StopReason.COMPLETED
            messages.append(reply.message)
            for number, call in enumerate(calls):
                messages.append(await self._answer(trial, mcp, call, number))
                record.observe(messages[-1].text, step, call.id)
        return StopReason.MAX_TURNS

    async def _answer(self, trial: Trial, mcp: McpTools, call: ToolCall, number: int) -> Message:
        names = [*TOOLS, *mcp.tools]
        if number >= MAX_CALLS:
            text = f"Not run: one reply may have {MAX_CALLS} calls."
        elif call.name not in names:
            text = f"There is no tool {call.name[:100]!r}. There are {', '.join(names)}."
        elif call.is_malformed:
            text = f"The arguments are not valid JSON, so nothing was run. Call {call.name} again."
        elif call.name in TOOLS:
            text = await self._own_answer(trial, call)
        else:
            trial.note_action()
            params = self._params
            return await mcp.call(call, params.command_timeout, params.max_observation_bytes)
        return Message("tool", text, call_id=call.id)

    async def _own_answer(self, trial: Trial, call: ToolCall) -> str:
        needed = TOOLS[call.name].parameters["required"]
        if not all(isinstance(call.arguments.get(name), str) for name in needed):
            return f"{call.name} needs a JSON object with these strings: {', '.join(needed)}."
        result = await self._use(trial, call.name, call.arguments)
        if result.timed_out:
            return f"{result.output}\n[it took too long, and was stopped]".lstrip()
        if result.exit_code:
            return f"{result.output}\n[exit code {result.exit_code}]".lstrip()
        return result.output if result.output.strip() else "[done, with no output]"

    async def _use(self, trial: Trial, name: str, given: Mapping[str, Any]) -> Result:
        limit, seconds = self._params.max_observation_bytes, self._params.command_timeout
        if name == "bash":
            return await shell_tools.run_command(trial, given["command"], seconds, limit)
        if name == "read_file":
            return await shell_tools.read_file(trial, given["path"], BoundedOutput(limit))
        return await shell_tools.write_file(trial, given["path"], given["content"].encode())


def _record_history(record: trajectory.Trajectory, messages: Sequence[Message]) -> None:
    for message in messages:
        if message.role == "tool":
            record.observe(message.text, call_id=message.call_id)
        elif message.role == "user":
            record.add_user(message.text)
        else:
            record.add_copied(message.text, trajectory.recorded_calls(message.calls), "")
