"""This reads a reply in the JSON format, in time linear in its length."""

import json
import re
from typing import Any

from terminalbench.agents.terminus2.action import (
    Action,
    BadReply,
    check_count,
    check_order,
    make_action,
    pause_of,
)
from terminalbench.core.json_type import Json
from terminalbench.models.model import encodable
from terminalbench.tasks.task import Keys

_REQUIRED = ("analysis", "plan", "commands")
_OBJECT_START = re.compile(r'\{\s*"(?P<field>(analysis|plan|commands|task_complete)")?')
_MAX_CANDIDATES = 20
_MAX_MISSING_BRACES = 3
# As floats, numbers of any length are read quickly.
_DECODER = json.JSONDecoder(parse_int=float)


def parse_json(reply: str) -> Action:
    """Raises `BadReply`."""
    warnings: list[str] = []
    fields = _find_object(reply, warnings)
    if missing := [name for name in _REQUIRED if name not in fields]:
        raise BadReply(f"The object lacks these keys: {', '.join(missing)}.")
    if not isinstance(fields["commands"], list):
        raise BadReply('"commands" must be a list.')
    check_count(len(fields["commands"]))
    check_order(fields, warnings)
    if not (isinstance(fields["analysis"], str) and isinstance(fields["plan"], str)):
        warnings.append('"analysis" and "plan" should be strings.')

    claim = fields.get("task_complete")
    complete = claim.lower() in ("true", "1", "yes") if isinstance(claim, str) else bool(claim)
    try:
        keys = [_keys(n, command, warnings) for n, command in enumerate(fields["commands"], 1)]
    except BadReply as bad:
        if not complete:
            raise
        keys = []
        warnings.append(f"{bad} No command was typed.")
    return make_action(keys, complete, warnings)


def _find_object(reply: str, warnings: list[str]) -> Json:
    """The first object with commands. Prose before it may quote others, whole or broken."""
    lacking: Json | None = None
    problems: list[tuple[bool, str]] = []
    position = 0
    for _ in range(_MAX_CANDIDATES):
        if not (found := _OBJECT_START.search(reply, position)):
            break
        try:
            fields, position = _decode(reply[found.start() :], warnings)
        except (json.JSONDecodeError, RecursionError) as error:
            problems.append((bool(found["field"]), str(error)))
            position = found.end()
            continue
        position += found.start()
        if "commands" in fields:
            if reply[: found.start()].strip() or reply[position:].strip():
                warnings.append("Send the JSON object alone, with no text or fence around it.")
            return fields
        if lacking is None and (found["field"] or not problems):
            lacking = fields

    ours = [problem for is_ours, problem in problems if is_ours]
    if lacking is not None and not ours:
        return lacking
    if problems:
        raise BadReply(f"The JSON is not valid. {ours[0] if ours else problems[0][1]}.")
    raise BadReply("It holds no JSON object with keys in double quotes.")


def _decode(text: str, warnings: list[str]) -> tuple[Json, int]:
    """The object that `text` starts with, and where it ends. Supplies its last braces."""
    try:
        return _DECODER.raw_decode(text)
    except json.JSONDecodeError as error:
        if text[error.pos :].strip() not in ("", "```"):
            raise
        for count in range(1, _MAX_MISSING_BRACES + 1):
            try:
                fields = _DECODER.decode(text[: error.pos] + "}" * count)
            except json.JSONDecodeError:
                continue
            warnings.append("The object's closing brace was missing.")
            return fields, error.pos
        raise


def _keys(number: int, command: Any, warnings: list[str]) -> Keys:
    if not isinstance(command, dict) or not isinstance(command.get("keystrokes"), str):
        raise BadReply(f'Command {number} must be an object whose "keystrokes" is a string.')
    if command.keys() - {"keystrokes", "duration"}:
        warnings.append('A command has only "keystrokes" and "duration". Other keys were ignored.')
    duration = command.get("duration")
    pause = pause_of(duration if isinstance(duration, float) else None, warnings)
    return Keys(encodable(command["keystrokes"]), pause)
