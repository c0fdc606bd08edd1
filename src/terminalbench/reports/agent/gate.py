"""The gate decides whether two conformant agent reports compare. Agent and model may differ."""

from collections.abc import Iterator

from terminalbench.reports.agent.build import CONTROLS, IMPORTED, OBSERVED
from terminalbench.reports.decision import Reason, mismatch, one_sided, quote, some, why_unknown
from terminalbench.reports.diagnostics import child
from terminalbench.reports.values import Json

_FIXES = {
    "digest": "Run both on the same revision of the tasks.",
    "timeouts": "Run both with the same timeouts and multipliers.",
    "resources": "Run both with the same limits, on machines that can enforce them.",
    "network": "Run both with the same network policy.",
    "image": "Run both on the same images: pin them by digest, or build them once.",
    "backend": "Run both with the same --env.",
    "verifier_mode": "Grade both in the same verifier mode.",
    "counting": "Run both with the same harness, and the same treatment of flagged trials.",
}
_SHOWN_IN_CONTROLS = {
    *("agent_timeout", "verifier_timeout", "harness_params.timeout", "timeout_multiplier"),
    *("execute_timeout_multiplier", "verifier_timeout_multiplier", "image", "recipe", "cpus"),
    *(
        "allow_host",
        "allow_environment_host",
        "allow_agent_host",
        "allow_verifier_host",
        "memory_mb",
    ),
}
"""These overrides are compared by what came of them. Any other must itself be the same."""
_RECORD = (
    "Finish the run with `tbench resume`, leave out its unmeasured tasks with --common-tasks, "
    "or state what another harness did not record with `tbench import --declare`."
)

_Finding = tuple[str, str, str]
"""MISMATCH or UNKNOWN, the pointer within the fact, and a sentence."""


def reasons_against(first: Json, second: Json) -> Iterator[Reason]:
    tasks_a, tasks_b = ({task["id"]: task for task in r["tasks"]} for r in (first, second))
    if tasks_a.keys() != tasks_b.keys():
        finding = "The tasks differ. " + one_sided(set(tasks_a), set(tasks_b))
        fix = "Run the same tasks, or compare the shared ones with `tbench compare --common-tasks`."
        yield Reason("TBC-TASK-SET", "/tasks", finding, fix)

    for name in ("agent", "model"):
        if why := why_unknown(name, first["subject"][name], second["subject"][name]):
            fix = "Make one report for each agent and model, from a run that names both."
            yield Reason("TBC-SUBJECT-UNKNOWN", f"/subject/{name}", why, fix)

    a, b = (report["results"][0]["measurement"]["profile_id"] for report in (first, second))
    if a != b:
        pointer, fix = "/results/0/measurement/profile_id", "Run both with the same harness."
        yield Reason("TBC-MEASUREMENT-MISMATCH", pointer, mismatch("profile_id", a, b), fix)

    for kind, _, finding in _differences("counting", first["run"], second["run"]):
        yield Reason(f"TBC-CONTROL-{kind}", "/run/counting", finding, _FIXES["counting"])

    ours, theirs = (report["run"]["overrides"].get("value") for report in (first, second))
    if None not in (ours, theirs):
        # The effective limits may be unknown, but unlike overrides are a known difference.
        if a == b == IMPORTED and ours != theirs:
            finding, fix = mismatch("overrides", ours, theirs), "Run both with the same overrides."
            yield Reason("TBC-CONTROL-MISMATCH", "/run/overrides", finding, fix)
        others = (ours.keys() | theirs.keys()) - _SHOWN_IN_CONTROLS
        for name in sorted(others) if a == b == OBSERVED else ():
            if (one := ours.get(name, "the default")) != (other := theirs.get(name, "the default")):
                pointer, fix = child("/run/overrides", name), f"Run both with the same {name}."
                yield Reason("TBC-CONTROL-MISMATCH", pointer, mismatch(name, one, other), fix)

    shared = sorted(tasks_a.keys() & tasks_b.keys())
    for name in CONTROLS:
        # One reason for each field, however many tasks it concerns.
        groups: dict[tuple[str, str], list[tuple[str, str]]] = {}
        for task in shared:
            sides = (tasks_a[task]["controls"], tasks_b[task]["controls"])
            for kind, within, finding in _differences(name, *sides):
                groups.setdefault((kind, within), []).append((task, finding))
        for (kind, within), cases in sorted(groups.items()):
            (task, finding), others = cases[0], [task for task, _ in cases[1:]]
            also = f" Likewise for {some(others, 3)}." if others else ""
            yield Reason(
                f"TBC-CONTROL-{kind}",
                f"{child('/tasks', task)}/controls/{name}{within}",
                f"Task {some([task])}: {finding}{also}",
                _FIXES[name] if kind == "MISMATCH" else _RECORD,
            )


def _differences(name: str, first: Json, second: Json) -> Iterator[_Finding]:
    if why := why_unknown(name, first[name], second[name]):
        yield "UNKNOWN", "", why
        return
    a, b = first[name]["value"], second[name]["value"]
    if a == b:
        return
    if _notation(name, a) != _notation(name, b):
        yield "UNKNOWN", "", f"{name} is in unlike terms: {quote(a)} in A and {quote(b)} in B."
    elif isinstance(a, dict):
        for field in a:
            if a[field] != b[field]:
                yield "MISMATCH", child("", field), mismatch(f"{name}.{field}", a[field], b[field])
    else:
        yield "MISMATCH", "", mismatch(name, a, b)


def _notation(name: str, value: str | Json) -> object:
    """Values in unlike notations, such as digests by two methods, may still mean the same."""
    if isinstance(value, dict):
        return value.keys()
    return value.rpartition(":")[0] if name == "digest" else None
