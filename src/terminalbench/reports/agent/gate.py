"""The gate decides whether two conformant agent reports compare. Agent and model may differ."""

from collections.abc import Iterator, Sequence

from terminalbench.core.json_type import Json
from terminalbench.reports.agent import varied
from terminalbench.reports.agent.build import CONTROLS, IMPORTED, OBSERVED
from terminalbench.reports.agent.figures import tasks_by_id
from terminalbench.reports.decision import Reason, mismatch, one_sided, quote, some, why_unknown
from terminalbench.reports.diagnostics import child

_FIXES = {
    "digest": (
        "Run both on the same revision of the tasks, or leave out the edited ones with "
        "`tbench compare --common-tasks`."
    ),
    "timeouts": "Run both with the same timeouts and multipliers.",
    "resources": "Run both with the same limits, on machines that can enforce them.",
    "network": "Run both with the same network policy.",
    "image": (
        "Run both on the same images: name base images by digest, or carry them over with "
        "`tbench image export`."
    ),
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
_HOST = "The image `host` is a machine's own programs. Give the tasks an image, or use one machine."
_RECORD = (
    "Finish the run with `tbench resume`, leave out its unmeasured tasks with --common-tasks "
    "(unless --threshold judges it), or state what another harness did not record with "
    "`tbench import --declare`."
)

_Finding = tuple[str, str, str]
"""MISMATCH or UNKNOWN, the pointer within the fact, and a sentence."""


def reasons_against(first: Json, second: Json, vary: Sequence[str] = ()) -> Iterator[Reason]:
    """The settings that `vary` names may differ, and so may the controls that follow from them."""
    tasks_a, tasks_b = tasks_by_id(first), tasks_by_id(second)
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

    yield from _counting(first["run"], second["run"], vary)
    ours, theirs = (report["run"]["overrides"].get("value") for report in (first, second))
    if a == b and None not in (ours, theirs):
        yield from _overrides(a, ours, theirs, vary)
    yield from _controls(first, second, vary)


def is_edited(first: Json, second: Json) -> bool:
    """Whether one task is known to have other content in two reports."""
    found = _differences("digest", first["controls"], second["controls"])
    return any(kind == "MISMATCH" for kind, _, _ in found)


def _counting(first: Json, second: Json, vary: Sequence[str]) -> Iterator[Reason]:
    for kind, _, finding in _differences("counting", first, second):
        rules = {
            varied.without_flagging(run["counting"].get("value", "")) for run in (first, second)
        }
        causes = ["fail_flagged"] if kind == "MISMATCH" and len(rules) == 1 else []
        if not any(key in vary for key in causes):
            fix = _FIXES["counting"] + _or_vary(causes)
            yield Reason(f"TBC-CONTROL-{kind}", "/run/counting", finding, fix)


def _overrides(profile: str, ours: Json, theirs: Json, vary: Sequence[str]) -> Iterator[Reason]:
    unlike = [key for key in varied.differing([ours, theirs]) if not varied.is_varied(key, vary)]
    # The effective limits may be unknown, but unlike overrides are a known difference.
    if profile == IMPORTED and unlike:
        finding, fix = mismatch("overrides", ours, theirs), "Run both with the same overrides."
        yield Reason("TBC-CONTROL-MISMATCH", "/run/overrides", finding, fix)
    for name in unlike if profile == OBSERVED else ():
        if name not in _SHOWN_IN_CONTROLS:
            finding = mismatch(name, *(side.get(name, "the default") for side in (ours, theirs)))
            fix = f"Run both with the same {name}.{_or_vary([name])}"
            yield Reason("TBC-CONTROL-MISMATCH", child("/run/overrides", name), finding, fix)


def _controls(first: Json, second: Json, vary: Sequence[str]) -> Iterator[Reason]:
    tasks_a, tasks_b = tasks_by_id(first), tasks_by_id(second)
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
            fix = _RECORD
            if kind == "MISMATCH":
                causes = varied.causes(name + within.replace("/", "."), first, second)
                if any(varied.is_varied(key, vary) for key in causes):
                    continue
                values = (
                    str(tasks[task]["controls"][name]["value"]) for tasks in (tasks_a, tasks_b)
                )
                is_host = name == "image" and all(one.startswith("host:") for one in values)
                fix = (_HOST if is_host else _FIXES[name]) + _or_vary(causes)
            also = f" Likewise for {some(others, 3)}." if others else ""
            yield Reason(
                f"TBC-CONTROL-{kind}",
                f"{child('/tasks', task)}/controls/{name}{within}",
                f"Task {some([task])}: {finding}{also}",
                fix,
            )


def _or_vary(causes: Sequence[str]) -> str:
    return f" If it was meant to differ, use `tbench compare --vary {causes[0]}`." if causes else ""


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
                values = ("no limit" if side[field] is None else side[field] for side in (a, b))
                yield "MISMATCH", child("", field), mismatch(f"{name}.{field}", *values)
    else:
        yield "MISMATCH", "", mismatch(name, a, b)


def _notation(name: str, value: str | Json) -> object:
    """Values in unlike notations, such as digests by two methods, may still mean the same."""
    if isinstance(value, dict):
        return value.keys()
    return value.rpartition(":")[0] if name == "digest" else None
