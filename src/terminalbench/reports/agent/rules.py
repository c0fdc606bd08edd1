"""These rules check an agent report. Its figures are recomputed from its trials."""

import math
from collections.abc import Callable, Mapping

from terminalbench.core.json_type import Json
from terminalbench.reports.agent.build import CONTROLS
from terminalbench.reports.agent.figures import figures
from terminalbench.reports.diagnostics import Constraint, Findings, bounded, one_of
from terminalbench.reports.envelope import (
    AGENT_SCHEMA,
    BOOLEAN,
    TEXT,
    TIMESTAMP,
    check_contract,
    check_envelope,
    check_fact,
    find_profile,
)
from terminalbench.reports.profiles import CONTRACT_FIELDS
from terminalbench.reports.values import is_amount, is_number, is_text


def _or_null(constraint: Constraint) -> Constraint:
    return Constraint(
        lambda value: value is None or constraint.accepts(value),
        f"{constraint.description} or null",
    )


def _array(accepts: Callable[[object], bool], description: str) -> Constraint:
    return Constraint(
        lambda value: isinstance(value, list) and all(map(accepts, value)), description
    )


_OBJECT = Constraint(lambda value: isinstance(value, dict), "an object")
_FILLED = Constraint(lambda value: isinstance(value, list) and value != [], "a non-empty array")
_CONTROL = Constraint(
    lambda value: isinstance(value, str | dict) and bool(value), "a non-empty string or object"
)
# Bounded, so that a sum cannot overflow.
_SPENT = Constraint(lambda value: is_amount(value) and value <= 1e15, "a number from 0 to 1e15")

_RUN = {
    "id": TEXT,
    "timestamp": TIMESTAMP,
    "harness": TEXT,
    "dataset": TEXT,
    "declared": _array(CONTROLS.__contains__, "an array of names of controls"),
}
_RUN_FACTS = {
    "counting": TEXT,
    "dataset_revision": _or_null(TEXT),
    "whole_dataset": BOOLEAN,
    "overrides": _OBJECT,
}
_TASK = {"id": TEXT, "category": _or_null(TEXT), "controls": _OBJECT, "trials": _FILLED}
_CONTROLS = dict.fromkeys(CONTROLS, _CONTROL)
_TRIAL = {
    "correct": _or_null(BOOLEAN),
    "reward": _or_null(Constraint(is_number, "a number")),
    "stop_reason": _or_null(TEXT),
    "fault": _or_null(_OBJECT),
    "reason": _or_null(TEXT),
    "flags": _array(is_text, "an array of non-empty strings"),
    "cost_usd": _or_null(_SPENT),
    "seconds": _or_null(_SPENT),
}
_TRIAL_NOTES = {
    "raw_reward": Constraint(is_number, "a number"),
    "rewards": Constraint(
        lambda value: isinstance(value, dict) and all(map(is_number, value.values())),
        "an object of numbers",
    ),
    "failed_test": TEXT,
    "taken_from": TEXT,
    "provider_failures": _SPENT,
    "provider_seconds": _SPENT,
    "limits_hit": _array(is_text, "an array of non-empty strings"),
    "limits_not_enforced": _array(is_text, "an array of non-empty strings"),
    "refused": _array(is_text, "an array of non-empty strings"),
    "discarded": _array(lambda item: isinstance(item, dict), "an array of objects"),
}
_FAULT = {
    "party": one_of("task", "sandbox", "model", "agent", "verifier", "harness"),
    "message": TEXT,
}
_NONE: dict[str, Constraint] = {}


def check_report(found: Findings, value: object) -> None:
    root = check_envelope(found, value, AGENT_SCHEMA, ("run", "subject", "results", "tasks"))
    if root is None:
        return
    _check_object(found, "/run", root.get("run"), _RUN, _RUN_FACTS)
    subject = {"agent": TEXT, "model": _or_null(TEXT)}
    _check_object(found, "/subject", root.get("subject"), {"settings": _OBJECT}, subject)
    _check_tasks(found, root.get("tasks"))
    expected = None if found else figures(root["tasks"])

    results = root.get("results")
    if not isinstance(results, list) or len(results) != 1:
        fix = "Write the one row of agent.accuracy."
        found.add("TBV-RESULTS-NONEMPTY", "/results", "an array of one row", results, fix)
        return
    row = found.members("/results/0", results[0], ("metric", "unit", "measurement", "figures"))
    if row is None:
        return
    at = "/results/0/measurement"
    measurement = found.members(at, row.get("measurement"), CONTRACT_FIELDS)
    if measurement is not None and (profile := find_profile(found, at, AGENT_SCHEMA, row)):
        check_contract(found, at, measurement, profile)
    if expected:
        _check_figure(found, "/results/0/figures", row.get("figures"), expected)


def _check_object(
    found: Findings,
    at: str,
    value: object,
    plain: Mapping[str, Constraint],
    facts: Mapping[str, Constraint] = _NONE,
    optional: Mapping[str, Constraint] = _NONE,
) -> Json | None:
    checked = found.members(at, value, {**plain, **facts} if facts else plain, optional)
    if checked is not None:
        for name in optional.keys() & checked.keys():
            found.expect("TBA-TYPE", f"{at}/{name}", checked[name], optional[name])
        for name, constraint in plain.items():
            if not constraint.accepts(checked.get(name)):
                found.expect("TBA-TYPE", f"{at}/{name}", checked.get(name), constraint)
        for name, constraint in facts.items():
            check_fact(found, f"{at}/{name}", checked.get(name), constraint)
    return checked


def _check_tasks(found: Findings, tasks: object) -> None:
    if not found.expect("TBA-TYPE", "/tasks", tasks, _FILLED) or not isinstance(tasks, list):
        return
    seen: dict[str, int] = {}
    for index, candidate in enumerate(tasks):
        at = f"/tasks/{index}"
        if (task := _check_object(found, at, candidate, _TASK)) is None:
            continue
        if is_text(name := task.get("id")) and seen.setdefault(name, index) != index:
            fix = f"List these trials with the others of /tasks/{seen[name]}."
            found.add("TBA-TASK-DUPLICATE", f"{at}/id", "a unique id", name, fix)
        _check_object(found, f"{at}/controls", task.get("controls"), _NONE, _CONTROLS)
        if isinstance(task.get("trials"), list):
            for number, trial in enumerate(task["trials"]):
                _check_trial(found, f"{at}/trials/{number}", trial)


def _check_trial(found: Findings, at: str, value: object) -> None:
    if (trial := _check_object(found, at, value, _TRIAL, optional=_TRIAL_NOTES)) is None:
        return
    if isinstance(discarded := trial.get("discarded"), list):
        for number, earlier in enumerate(discarded):
            _check_object(found, f"{at}/discarded/{number}", earlier, _FAULT)
    correct, fault = trial.get("correct"), trial.get("fault")
    party = None
    if isinstance(fault, dict):
        _check_object(found, f"{at}/fault", fault, _FAULT)
        party = fault.get("party")
    if correct is None and party in (None, "agent"):
        expected = "a verdict, unless a party other than the agent failed"
    elif correct is True and trial.get("reward") != 1:
        expected = "true only with a reward of 1"
    elif correct is False and trial.get("reward") == 1 and not (fault or trial.get("flags")):
        expected = "true, for a reward of 1 with no fault and no flag"
    else:
        return
    fix = "Write the verdict that follows from the trial's reward and fault."
    found.add("TBA-VERDICT", f"{at}/correct", expected, correct, fix)


def _check_figure(found: Findings, at: str, stated: object, computed: object) -> None:
    if isinstance(computed, dict):
        members = found.members(at, stated, computed)
        for name in computed:
            if members and name in members:
                _check_figure(found, f"{at}/{name}", members[name], computed[name])
        return
    if isinstance(computed, list) and isinstance(stated, list) and len(stated) == len(computed):
        for index, pair in enumerate(zip(stated, computed, strict=True)):
            _check_figure(found, f"{at}/{index}", *pair)
        return
    if isinstance(computed, float) and is_amount(stated):
        agrees = math.isclose(stated, computed, abs_tol=1e-6)
    else:
        agrees = type(stated) is type(computed) and stated == computed
    if not agrees:
        expected = f"{len(computed)} items" if isinstance(computed, list) else bounded(computed)
        fix = "Figures follow from the trials. Write the report again instead of editing it."
        found.add("TBA-FIGURE", at, expected, stated, fix)
