"""This gives an attempt's steps as a reader sees them, with their times and their recording."""

import heapq
import json
from contextlib import suppress
from datetime import datetime

from terminalbench.core.json_type import Json
from terminalbench.runs.records import Try
from terminalbench.trial.trajectory import is_replayed, is_turn, results_of, timestamp_of

_MAX_TEXT = 100_000


def read_turns(told: Try, events: list[Json], cast: str) -> list[Json]:
    """The agent's steps have a `number`. A step is logged again whenever it gains a result."""
    logged = {e["step"]["step_id"]: e for e in events if e["event"] == "turn"}
    endings = {(e["step"]["timestamp"], e["step"]["source"]): e["at"] for e in logged.values()}
    stops = [(_time(e["at"]), e["reason"]) for e in events if e["event"] == "stopped"]
    trajectory = told.trajectory() if told.gradings else None
    steps = _in_order(trajectory) if trajectory else [event["step"] for event in logged.values()]
    replies = [step for step in steps if is_turn(step)]
    markers = _markers(cast)
    turns: list[Json] = []
    number, previous = 0, None
    for step in steps:
        replied = _time(step.get("timestamp"))
        ended: float | None = _time(endings.get((step.get("timestamp"), step["source"]))) or replied
        is_own, stopped_by, metrics = is_turn(step), None, step.get("metrics", {})
        number += is_own
        if is_own and _lacks_results(step):
            stop = next((stop for stop in stops if stop[0] >= replied), (None, None))
            following = _time(replies[number].get("timestamp")) if number < len(replies) else None
            if following is None or (stop[0] and stop[0] < following):
                ended, stopped_by = stop
        turns.append(
            {
                "source": step["source"],
                "conversation": step.get("conversation"),
                "number": number if is_own else None,
                "reasoning": bounded(step.get("reasoning_content", "")),
                "message": bounded(_thought(step)),
                **_calls_and_results(step),
                "at": markers.get(f"turn {number}") if is_own else None,
                "replayed": is_replayed(step),
                "timed_out": stopped_by == "timeout",
                "model_seconds": max(0, replied - previous) if metrics and previous else 0,
                "terminal_seconds": ended and (max(0, ended - replied) if is_own else 0),
                **{name: metrics.get(name, 0) for name in ("prompt_tokens", "completion_tokens")},
            }
        )
        previous = ended
    return turns


def _lacks_results(step: Json) -> bool:
    """A result that names no call answers them all."""
    answered = {result.get("source_call_id") for result in results_of(step)}
    asked = {call["tool_call_id"] for call in step.get("tool_calls", ())}
    return None not in answered and not asked <= answered


def _in_order(trajectory: Json) -> list[Json]:
    """The steps of every conversation, by their time."""
    others = [
        [step | {"conversation": side["trajectory_id"]} for step in side["steps"]]
        for side in trajectory.get("subagent_trajectories", ())
    ]
    return [*heapq.merge(trajectory["steps"], *others, key=timestamp_of)]


def _thought(step: Json) -> str:
    """terminus2's reply without its commands, which are shown as calls."""
    message = str(step["message"])
    if step.get("tool_calls") and message.lstrip().startswith("{"):
        with suppress(ValueError, LookupError, RecursionError):
            reply = json.loads(message)
            return f"{reply['analysis']}\n\n{reply['plan']}"
    return message


def _calls_and_results(step: Json) -> Json:
    """Pair a step's calls with their results.

    If there are several calls, each has its own `result`. The `screen` has the other results.
    """
    calls = step.get("tool_calls", ())
    texts: dict[str | None, list[str]] = {None: []}
    texts |= {call["tool_call_id"]: [] for call in calls if len(calls) > 1}
    for result in results_of(step):
        texts.get(result.get("source_call_id"), texts[None]).append(str(result.get("content", "")))
    joined = {name: bounded("\n".join(parts)) for name, parts in texts.items()}
    return {
        "calls": [_call(call) | {"result": joined.get(call["tool_call_id"], "")} for call in calls],
        "screen": joined[None],
    }


def _call(call: Json) -> Json:
    arguments = call["arguments"]
    if call["function_name"] == "bash_command" and "keystrokes" in arguments:
        return {"name": "keys", "text": bounded(str(arguments["keystrokes"]))}
    lines = []
    for name, value in arguments.items():
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        label = f"{name}:\n" if "\n" in text else f"{name}: "
        lines.append(text if len(arguments) == 1 and isinstance(value, str) else label + text)
    return {"name": call["function_name"], "text": bounded("\n".join(lines))}


def _markers(cast: str) -> dict[str, float]:
    """The second at which each label of the recording first stands."""
    found: dict[str, float] = {}
    for line in cast.split("\n"):
        if ', "m", "' in line[:30]:
            at, _, label = json.loads(line)
            found.setdefault(label, at)
    return found


def _time(stamp: str | None) -> float:
    return datetime.fromisoformat(stamp).timestamp() if stamp else 0


def bounded(text: str) -> str:
    half = _MAX_TEXT // 2
    left_out = len(text) - _MAX_TEXT
    if left_out <= 0:
        return text
    return f"{text[:half]}\n[... {left_out} characters left out ...]\n{text[-half:]}"
