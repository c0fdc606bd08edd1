"""This gathers all that is known of one attempt, finished or not."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import PurePath

from terminalbench.core.json_type import Json
from terminalbench.runs.reading.diffs import changed_files
from terminalbench.runs.reading.turns import bounded, read_turns
from terminalbench.runs.records import Origin, last_finished
from terminalbench.runs.rows import Slot
from terminalbench.runs.store import RunStore
from terminalbench.tasks.grading import pytest_summary, without_escapes
from terminalbench.trial.log import read_events
from terminalbench.trial.outcome import StepResult
from terminalbench.trial.record import blame_json
from terminalbench.trial.trial import CAST, EVENTS

_OF_A_RESULT = ("reward", "rewards", "stop_reason", "fault", "flags", "metrics", "conditions")
_TEST_STATES = ("failed", "skipped", "expected to fail", "passed")
_NOT_PASSES = {"SKIPPED": "skipped", "XFAIL": "expected to fail"}


def attempt_view(store: RunStore, slot: Slot, *, is_running: bool = False) -> Json | None:
    """Describe an attempt for a reader, or return None if it has not begun."""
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
    begun = (event.get("instruction") for event in events if event["event"] == "began")
    record = told.record
    result = record and record.to_json()
    earlier = (one.record for one in tries if one is not told)
    output = told.output() if record else ""
    flagged = {flag.path for flag in record.flags if flag.path} if record else set()
    return {
        "task": slot[0],
        "attempt": slot[1],
        "folder": told.folder.relative_to(store.directory).as_posix(),
        "outcome": record.outcome if record else "running" if is_running else "interrupted",
        "reasons": record.explanations if record else [],
        **{name: result and result[name] for name in _OF_A_RESULT},
        "origin": told.origin and _origin(told.origin, slot[0]),
        "earlier_faults": [blame_json(one.fault) for one in earlier if one],
        "instruction": "\n\n".join(filter(None, begun)),
        "turns": read_turns(told, events, cast),
        "tests": _tests(record.steps, output) if record else [],
        "output": bounded(output),
        "changes": changed_files(told.folder, flagged),
        "cast": cast if "\n" in cast else None,
    }


def _origin(origin: Origin, task_id: str) -> Json:
    place = {"task": task_id, "attempt": origin.attempt}
    return {"id": PurePath(origin.run).name, "uid": origin.uid, **place}


def _tests(steps: Sequence[StepResult], output: str) -> list[Json]:
    """A verdict has a skipped test as passed, so only the output tells them apart."""
    tests = []
    for step in steps:
        own = output.partition(f"=== step {step.name} ===\n")[2] if step.name else output
        words = pytest_summary(without_escapes(own.partition("\n=== step ")[0])) or {}
        for name, outcome in step.verdict.tests.items():
            state = _NOT_PASSES.get(words.get(name, ""), outcome)
            tests.append({"name": f"{step.name}: {name}" if step.name else name, "state": state})
    return sorted(tests, key=lambda test: _TEST_STATES.index(test["state"]))
