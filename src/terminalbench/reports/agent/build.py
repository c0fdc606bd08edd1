"""This writes an agent report."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence

from terminalbench.core.json_type import Json
from terminalbench.reports.agent.figures import figures
from terminalbench.reports.envelope import AGENT_SCHEMA, envelope
from terminalbench.reports.profiles import profiles
from terminalbench.reports.values import is_known, shorten, unknown

OBSERVED = "tbench.agent.accuracy"
IMPORTED = "tbench.agent.accuracy.imported"
CONTROLS = ("digest", "timeouts", "resources", "network", "image", "backend", "verifier_mode")
NOT_RUN = "not_run"
"""The stop reason of a trial that was planned and has no result."""


def trial_entry(
    correct: bool | None,
    reward: float | None,
    *,
    stop_reason: str | None = None,
    fault: tuple[str, str] | None = None,
    reason: str | None = None,
    flags: Iterable[str] = (),
    cost_usd: float | None = None,
    seconds: float | None = None,
) -> Json:
    """`fault` is a party and a message. `reason` says why a trial with no fault did not pass."""
    return {
        "correct": correct,
        "reward": reward,
        "stop_reason": stop_reason,
        "fault": fault and fault_entry(*fault),
        "reason": shorten(reason, 300) if reason and not fault else None,
        "flags": [shorten(flag, 300) for flag in flags],
        "cost_usd": cost_usd,
        "seconds": None if seconds is None else round(seconds, 3),
    }


def fault_entry(party: str, message: str) -> Json:
    return {"party": party, "message": shorten(message or "No message", 300)}


def missing_trial() -> Json:
    """It stays in the total, so that a run cut short cannot pass for a whole one."""
    fault = ("harness", "The trial has no result.")
    return trial_entry(None, None, stop_reason=NOT_RUN, fault=fault, cost_usd=0, seconds=0)


def task_entry(
    task_id: str,
    category: str | None,
    trials: Sequence[Json],
    conditions: Sequence[Mapping[str, Json]],
) -> Json:
    """`conditions` has facts by control, from each trial that saw any."""
    controls = {
        name: agreed([seen[name] for seen in conditions if name in seen]) for name in CONTROLS
    }
    return {"id": task_id, "category": category or None, "controls": controls, "trials": [*trials]}


def agreed(facts: Sequence[Json]) -> Json:
    """One fact from several sightings: known only if all of them say the same."""
    if not facts:
        return unknown("no trial got far enough to record it")
    if other := next((fact for fact in facts if fact != facts[0]), None):
        doubts = [fact for fact in (facts[0], other) if not is_known(fact)]
        both = " and ".join(shorten(json.dumps(fact.get("value"))) for fact in (facts[0], other))
        return doubts[0] if doubts else unknown(f"the attempts differ: {both}")
    return facts[0]


def agent_report(profile_id: str, run: Json, subject: Json, tasks: Iterable[Json]) -> Json:
    """`tasks` is kept, and read more than once."""
    profile = profiles()[profile_id]
    result = {
        "metric": profile.metric,
        "unit": profile.unit,
        "measurement": profile.contract(),
        "figures": figures(tasks),
    }
    head = {**envelope(AGENT_SCHEMA), "run": run, "subject": subject}
    return {**head, "results": [result], "tasks": tasks}


def serialise(report: Json) -> Iterator[str]:
    """Indented, but with a task on each line: small, quick to write and easy to diff."""
    head = json.dumps({name: report[name] for name in report if name != "tasks"}, indent=2)
    encode = json.JSONEncoder(separators=(",", ":")).encode
    yield f'{head[:-2]},\n  "tasks": ['
    for number, task in enumerate(report["tasks"]):
        yield f"{',' if number else ''}\n    {encode(task)}"
    yield "\n  ]\n}\n"
