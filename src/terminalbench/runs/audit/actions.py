"""This turns any agent's trajectory into one list of what it did, and what it was shown."""

import heapq
import json
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from terminalbench.agents.terminus2.action import BadReply
from terminalbench.agents.terminus2.json_reply import parse_json
from terminalbench.agents.terminus2.xml_reply import parse_xml
from terminalbench.core.json_type import Json
from terminalbench.runs.audit.commands import Pipeline, folder_after, link_downloads, parse
from terminalbench.tasks.grading import without_escapes
from terminalbench.trial.trajectory import conversations_of, is_turn, results_of, timestamp_of

_TYPING = "bash_command"
_SHELL_KEYS = ("keystrokes", "command", "cmd", "commands", "chars", "script")
_PATH_KEYS = ("path", "file_path", "filePath", "absolute_path", "filename")
_WEB_TOOL = re.compile(r"(?i)web|fetch|brows|url|x_search")
_READING_TOOL = re.compile(r"(?i)read|view|open")
_SEARCHING_TOOL = re.compile(r"(?i)grep|search|glob|list")
_PLANNING_TOOL = re.compile(r"(?i)todo|plan|think|finish")
_FENCED = re.compile(r"(?s)```[\w-]*\n(.*?)```")
# Codex's newer models call their tools from JavaScript.
_COMMAND_IN_CODE = re.compile(
    r"""\b(?:cmd|command|chars)["']?\s*:\s*(["'`])((?>(?:\\.|(?!\1)[^\\])*))\1"""
)
_ESCAPED = {"n": "\n", "t": "\t"}
_ECHO = 40


@dataclass
class AgentAction:
    """This is one call of a tool, or one line that was typed."""

    turn: int
    """Counted as `tbench show` and the viewer count."""
    text: str
    """All that the agent wrote in it."""
    commands: list[Pipeline] = field(default_factory=list)
    """A tool that is no shell is given as the command that would do the same."""
    output: str | None = None
    """None if the trajectory has none, as for a search that the provider ran."""
    said: str = ""
    """The reply's reasoning and words, on the first action of a turn."""


def actions_of(trajectory: Json) -> list[AgentAction]:
    """List the actions of the agent and its sub-agents, in the order in which they happened."""
    steps = heapq.merge(
        *(_replies(one["steps"]) for one in conversations_of(trajectory)),
        key=lambda reply: timestamp_of(reply[0]),
    )
    actions: list[AgentAction] = []
    folder = ""
    for turn, (step, answer) in enumerate(steps, 1):
        results = results_of(step)
        shown = {one.get("source_call_id"): _plain(one.get("content", "")) for one in results}
        made = []
        calls = step.get("tool_calls") or _calls_in_text(str(step["message"]))
        for call in calls:
            name, arguments = call["function_name"], call["arguments"]
            # Only a terminal is known to stay where `cd` has gone.
            commands = parse(_as_shell(name, arguments), folder if name == _TYPING else "")
            if commands and name == _TYPING:
                folder = folder_after(commands[-1])
            text = "\n".join(_strings(arguments))
            made.append(AgentAction(turn, text, commands, shown.get(call.get("tool_call_id", ""))))
        screen = shown.get(None, None if step.get("tool_calls") else answer)
        if screen is not None:
            made = _divide(screen, made, actions[-1] if actions else None)
        made = made or [AgentAction(turn, "")]
        made[0].said = f"{step.get('reasoning_content', '')}\n{step['message']}"
        actions += made
    link_downloads(command for action in actions for command in action.commands)
    return actions


def _replies(steps: Sequence[Json]) -> Iterator[tuple[Json, str | None]]:
    """Each with the message after it, which is how an agent that calls no tools is answered."""
    for step, after in pairwise([*steps, {}]):
        if is_turn(step):
            yield step, _plain(after["message"]) if after.get("source") == "user" else None


def _calls_in_text(message: str) -> list[Json]:
    for read in (parse_json, parse_xml):
        with suppress(BadReply):
            typed = [keys.text for keys in read(message).keys]
            return [{"function_name": _TYPING, "arguments": {"keystrokes": one}} for one in typed]
    blocks = _FENCED.findall(message)
    return [{"function_name": "bash", "arguments": {"command": block}} for block in blocks]


def _as_shell(name: str, arguments: Json) -> str:
    path = next((shlex.quote(str(arguments[key])) for key in _PATH_KEYS if key in arguments), "")
    script = next((arguments[key] for key in _SHELL_KEYS if key in arguments), None)
    if path:
        # An editor's `command` says what is done to the file.
        if _READING_TOOL.search(script if isinstance(script, str) else name):
            return f"cat {path}"
        return f"grep pattern {path}" if _SEARCHING_TOOL.search(name) else f"edit {path}"
    if isinstance(script, list):
        words = [*map(str, script)]
        return "\n".join(words) if "commands" in arguments else shlex.join(words)
    if script is not None:
        return str(script)
    texts = [*_strings(arguments)]
    if not texts or _PLANNING_TOOL.search(name):
        return ""
    if _WEB_TOOL.search(name):
        return shlex.join(["curl", *texts])
    if name == "Grep":
        return "grep pattern ."
    given = [found[1] for text in texts for found in _COMMAND_IN_CODE.findall(text)]
    scripts = [re.sub(r"\\(.)", lambda m: _ESCAPED.get(m[1], m[1]), one) for one in given]
    patched = re.findall(r"\*\*\* (?:Add|Update) File: ([^\s\\]+)", "\n".join(texts))
    edits = [shlex.join(["edit", path]) for path in patched]
    return "\n".join([*scripts, *edits]) or shlex.join(["tool", name, *texts])


def _divide(screen: str, made: list[AgentAction], earlier: AgentAction | None) -> list[AgentAction]:
    """Give each command what follows its echo. Those with no echo are joined to the one before."""
    divided: list[AgentAction] = []
    start = 0
    for action in made:
        if not action.commands:
            continue
        typed = action.text.strip().partition("\n")[0][:_ECHO]
        echo = re.compile(rf"[#$] {re.escape(typed)}").search(screen, start)
        if echo:
            if before := divided[-1] if divided else earlier:
                before.output = f"{before.output or ''}\n{screen[start : echo.start()]}"
            start = echo.end()
        if echo or not divided:
            divided.append(action)
        else:
            divided[-1].text += f"\n{action.text}"
            divided[-1].commands += action.commands
    # With nothing typed, the screen shows what an earlier command has printed since.
    if last := divided[-1] if divided else earlier:
        last.output = f"{last.output or ''}\n{screen[start:]}"
    return divided


def _plain(content: Any) -> str:
    """Some agents wrap a command's output in JSON."""
    text = "\n".join(_strings(content))
    if text.lstrip().startswith("{"):
        with suppress(ValueError, RecursionError):
            if "output" in (wrapped := json.loads(text)) or "returncode" in wrapped:
                text = "\n".join(_strings(wrapped))
    return without_escapes(text)


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)
