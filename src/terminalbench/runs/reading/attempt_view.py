"""This gathers all that is known of one attempt, finished or not."""

import heapq
import json
from contextlib import suppress
from datetime import datetime
from typing import Any

from terminalbench.runs.reading.diffs import changed_files
from terminalbench.runs.records import Json, Try, last_finished
from terminalbench.runs.rows import Slot
from terminalbench.runs.store import RunStore
from terminalbench.trial.log import read_events
from terminalbench.trial.record import blame_json
from terminalbench.trial.trial import CAST, EVENTS

_MAX_TEXT = 100_000
_OF_A_RESULT = ("reward", "rewards", "stop_reason", "fault", "flags", "metrics", "conditions")


def attempt_view(store: RunStore, slot: Slot, *, is_running: bool = False) -> Json | None:
    """None if it has not begun."""
    tries = store.tries(slot)
    if not tries:
        return None
    told = tries[-1] if is_running else last_finished(tries) or tries[-1]
    events: list[Json] = []
    cast = ""
    with suppress(FileNotFoundError):
        events = list(read_events(told.folder / EVENTS))
    with suppress(FileNotFoundError):  # A line that is still being written is left out.
        cast = (told.folder / CAST).read_text("utf-8", "replace").rpartition("\n")[0]
    turns = _turns(told, events, cast)
    begun = (event.get("instruction") for event in events if event["event"] == "began")
    record = told.record
    result = record and record.to_json()
    earlier = (one.record for one in tries if one is not told)
    tests = [
        {"name": f"{step.name}: {name}" if step.name else name, "passed": state == "passed"}
        for step in (record.steps if record else ())
        for name, state in step.verdict.tests.items()
    ]
    return {
        "task": slot[0],
        "attempt": slot[1],
        "folder": told.folder.relative_to(store.directory).as_posix(),
        "outcome": record.outcome if record else "running" if is_running else "interrupted",
        "reasons": record.explanations if record else [],
        **{name: result and result[name] for name in _OF_A_RESULT},
        "earlier_faults": [blame_json(one.fault) for one in earlier if one],
        "instruction": "\n\n".join(filter(None, begun)),
        "turns": turns,
        "tests": sorted(tests, key=lambda test: test["passed"]),
        "output": _bounded(told.output()) if result else "",
        "changes": changed_files(told.folder),
        "cast": cast if "\n" in cast else None,
    }


def _turns(told: Try, events: list[Json], cast: str) -> list[Json]:
    """A step is logged when the model has replied, and again when its commands have run."""
    logged = {e["step"]["step_id"]: e for e in events if e["event"] == "turn"}
    endings = {(e["step"]["timestamp"], e["step"]["source"]): e["at"] for e in logged.values()}
    trajectory = told.trajectory() if told.gradings else None
    steps = _in_order(trajectory) if trajectory else [event["step"] for event in logged.values()]
    began, markers = _markers(cast)
    turns: list[Json] = []
    number, previous = 0, None
    for step in steps:
        replied = _time(step.get("timestamp"))
        ended = _time(endings.get((step.get("timestamp"), step["source"]))) or replied
        is_agent = step["source"] == "agent" and not step.get("is_copied_context")
        number += is_agent
        thought, metrics = _thought(step), step.get("metrics", {})
        results = step.get("observation", {}).get("results", ())
        turns.append(
            {
                "source": step["source"],
                "conversation": step.get("conversation"),
                "number": number if is_agent else None,
                "reasoning": _bounded(step.get("reasoning_content", "")),
                "message": _bounded(thought),
                "calls": [_call(call) for call in step.get("tool_calls", ())],
                "screen": _bounded("\n".join(str(result["content"]) for result in results)),
                "at": markers.get(f"turn {number}", max(0, replied - began)) if is_agent else None,
                "model_seconds": replied - previous if metrics and previous else 0,
                "terminal_seconds": max(0, ended - replied) if is_agent else 0,
                **{name: metrics.get(name, 0) for name in ("prompt_tokens", "completion_tokens")},
            }
        )
        previous = ended
    return turns


def _in_order(trajectory: Json) -> list[Json]:
    """The steps of every conversation, by their time."""
    others = [
        [step | {"conversation": side["trajectory_id"]} for step in side["steps"]]
        for side in trajectory.get("subagent_trajectories", ())
    ]
    return [*heapq.merge(trajectory["steps"], *others, key=lambda s: s.get("timestamp", ""))]


def _thought(step: Json) -> str:
    """terminus2's reply without its commands, which are shown as calls."""
    message = str(step["message"])
    if step.get("tool_calls") and message.lstrip().startswith("{"):
        with suppress(ValueError, LookupError, RecursionError):
            reply = json.loads(message)
            return f"{reply['analysis']}\n\n{reply['plan']}"
    return message


def _call(call: Json) -> Json:
    arguments: Any = call["arguments"]
    if call["function_name"] == "bash_command" and "keystrokes" in arguments:
        return {"name": "keys", "text": _bounded(str(arguments["keystrokes"]))}
    values = list(arguments.values())
    plain = values[0] if len(values) == 1 and isinstance(values[0], str) else None
    text = plain or (json.dumps(arguments, ensure_ascii=False, indent=1) if values else "")
    return {"name": call["function_name"], "text": _bounded(text)}


def _markers(cast: str) -> tuple[float, dict[str, float]]:
    """When the recording began, and the second at which each of its labels first stands."""
    header, *lines = cast.split("\n")
    found: dict[str, float] = {}
    for line in lines:
        if ', "m", "' in line[:30]:
            at, _, label = json.loads(line)
            found.setdefault(label, at)
    return json.loads(header or "{}").get("timestamp", 0), found


def _time(stamp: str | None) -> float:
    return datetime.fromisoformat(stamp).timestamp() if stamp else 0


def _bounded(text: str) -> str:
    half = _MAX_TEXT // 2
    left_out = len(text) - _MAX_TEXT
    if left_out <= 0:
        return text
    return f"{text[:half]}\n[... {left_out} characters left out ...]\n{text[-half:]}"
