"""This agent works through the model's own tool calls: read, write and run a command."""

import hashlib
from collections.abc import Mapping
from typing import Any

from pydantic import AliasChoices, Field

from terminalbench.agents import shell_tools
from terminalbench.agents.account import TrialAccount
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

    def __init__(self, model: Model, params: ToolsParams) -> None:
        self._model, self._params = model, params

    async def set_up(self, trial: Trial) -> None:
        await self._model.endpoint()

    async def run(self, trial: Trial) -> StopReason:
        record, account = trial.trajectory, TrialAccount(trial)
        sender = await self._model.sender(account)
        record.declare_tools([*TOOLS.values()])
        record.add_system(_SYSTEM, trajectory.NEW_CONTEXT if record.turns else None)
        record.add_user(trial.instruction)
        messages = [Message("system", _SYSTEM), Message("user", trial.instruction)]
        for _ in range(self._params.max_turns):
            try:
                reply = await sender.complete(messages, [*TOOLS.values()])
            except ContextOverflow as overflow:
                record.add_system(f"The context is full. {overflow}")
                return StopReason.CONTEXT_LIMIT
            if reply.refused:
                return account.end_with_refusal(reply)
            calls = () if reply.truncated else reply.calls
            made = [trajectory.RecordedCall(call.name, call.arguments, call.id) for call in calls]
            step = record.add_reply(reply, made)
            if reply.truncated or reply.garbled:  # Half a call cannot be sent back.
                record.observe(problem := _CUT_OFF if reply.truncated else _GARBLED)
                messages.append(Message("user", problem))
                continue
            if not calls:
                return StopReason.COMPLETED
            messages.append(reply.message)
            for number, call in enumerate(calls):
                too_many = f"Not run: one reply may have {MAX_CALLS} calls."
                answer = await self._answer(trial, call) if number < MAX_CALLS else too_many
                record.observe(answer, step, call.id)
                messages.append(Message("tool", answer, call_id=call.id))
        return StopReason.MAX_TURNS

    async def _answer(self, trial: Trial, call: ToolCall) -> str:
        if call.name not in TOOLS:
            return f"There is no tool {call.name[:100]!r}. There are {', '.join(TOOLS)}."
        needed = TOOLS[call.name].parameters["required"]
        if call.is_malformed:
            return f"The arguments are not valid JSON, so nothing was run. Call {call.name} again."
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
