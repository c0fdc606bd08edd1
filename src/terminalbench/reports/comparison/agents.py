"""This module compares agent runs by figures. Tasks are paired, so their difficulty cancels."""

import math
from collections.abc import Iterator, Sequence

from terminalbench.core.json_type import Json
from terminalbench.reports.agent import varied
from terminalbench.reports.agent.build import CONTROLS, NOT_RUN
from terminalbench.reports.agent.estimates import paired_difference
from terminalbench.reports.agent.figures import share, tasks_by_id
from terminalbench.reports.comparison.entries import LabelledReport, ranks, tally_wins

_RANKED = {
    "accuracy": True,
    "accuracy_all": True,
    "cost_usd_per_pass": False,
    "seconds_per_pass": False,
}
_CLAIMS = ("observed_boundary", "limitations", "excluded_claims")


def side_by_side(entries: Sequence[LabelledReport], base: int, vary: Sequence[str] = ()) -> Json:
    by_id = [tasks_by_id(entry.report) for entry in entries]
    tasks = [
        {
            "id": name,
            "category": task["category"],
            "verdicts": [[trial["correct"] for trial in own[name]["trials"]] for own in by_id],
        }
        for name, task in sorted(by_id[base].items())
    ]
    described = [*map(_describe, entries)]
    for name, is_higher in _RANKED.items():
        places = ranks([entry["figures"][name] for entry in described], is_higher)
        for entry, place in zip(described, places, strict=True):
            entry["ranks"][name] = place
    rates = ([*map(pass_rate, task["verdicts"])] for task in tasks)
    contests = [ranks(each, True) for each in rates if any(each) and None not in each]
    for entry, wins in zip(described, tally_wins(contests, len(entries)), strict=True):
        entry["wins"] = wins
    report, reports = entries[base].report, [entry.report for entry in entries]
    unlike = [*_unlike_controls(by_id)]
    controls = {
        "counting": report["run"]["counting"]["value"],
        **_controls(report["tasks"], unlike),
    }
    if any(other["run"]["counting"] != report["run"]["counting"] for other in reports):
        del controls["counting"]
    return {
        "kind": "agents",
        "entries": described,
        "controls": controls,
        "varied": [one for key in vary for one in _varied(key, reports, unlike)],
        "parameters": _side_by_side([*map(varied.parameters, reports)]),
        **{name: report["results"][0]["measurement"][name] for name in _CLAIMS},
        "differences": [
            _against_baseline(tasks, base, index) | {"reward": _rewards(by_id[base], by_id[index])}
            for index in range(len(entries))
            if index != base
        ],
        "tasks": tasks,
    }


def pass_rate(verdicts: list[bool | None]) -> float | None:
    return share(verdicts.count(True), len(verdicts) - verdicts.count(None))


def _describe(entry: LabelledReport) -> Json:
    run, subject = entry.report["run"], entry.report["subject"]
    trials = [trial for task in entry.report["tasks"] for trial in task["trials"]]
    return {
        "label": entry.label,
        "source": entry.source,
        **{name: subject[name]["value"] for name in ("agent", "model")},
        **{name: run[name] for name in ("id", "timestamp", "harness", "dataset", "declared")},
        "flagged_passes": sum(bool(trial["correct"] and trial["flags"]) for trial in trials),
        "unfinished": sum(trial["stop_reason"] == NOT_RUN for trial in trials),
        "figures": entry.report["results"][0]["figures"],
        "ranks": {},
    }


def _unlike_controls(by_id: Sequence[Json]) -> Iterator[tuple[str, str]]:
    """List each control in which the runs differ, such as `resources.cpus`, with its task."""
    for task in by_id[0]:
        for name in CONTROLS:
            values = [tasks[task]["controls"][name]["value"] for tasks in by_id]
            if all(isinstance(value, dict) for value in values):
                yield from ((f"{name}.{field}", task) for field in varied.differing(values))
            elif values.count(values[0]) < len(values):
                yield name, task


def _controls(tasks: list[Json], unlike: Sequence[tuple[str, str]]) -> Json:
    """Give the controls that the runs share. A value that differs between tasks is None."""
    moved, held = {control for control, _ in unlike}, {}
    for name in (name for name in CONTROLS if name not in moved):
        own = [task["controls"][name]["value"] for task in tasks]
        own = [
            {key: inner for key, inner in value.items() if f"{name}.{key}" not in moved}
            if isinstance(value, dict)
            else value
            for value in own
        ]
        if any(own):
            held[name] = own[0] if own.count(own[0]) == len(own) else None
    return held


def _side_by_side(sides: Sequence[Json]) -> list[Json]:
    """Give each key that differs, with its value in each run. None is the default."""
    return [{"key": k, "values": [side.get(k) for side in sides]} for k in varied.differing(sides)]


def _varied(key: str, reports: Sequence[Json], unlike: Sequence[tuple[str, str]]) -> list[Json]:
    """Give the settings under `key` that differ, or else `key` itself."""
    sides = [varied.parameters(r) | varied.settings(r) | varied.subject(r) for r in reports]
    found = [one for one in _side_by_side(sides) if varied.is_varied(one["key"], [key])]
    found = found or [{"key": key, "values": [side.get(key) for side in sides]}]
    for one in found:
        moved = {task for control, task in unlike if varied.is_moved(control, [one["key"]])}
        one["tasks_changed"] = len(moved) if one["key"] in varied.MOVES else None
        one["not_enforced"] = [varied.is_unenforced(one["key"], report) for report in reports]
    return found


def _rewards(old: Json, new: Json) -> Json | None:
    """The change in mean reward, if partial rewards make that another matter than accuracy."""
    sides = [
        [[t["reward"] for t in tasks[name]["trials"] if t["reward"] is not None] for name in old]
        for tasks in (old, new)
    ]
    seen = {reward for side in sides for rewards in side for reward in rewards}
    if seen <= {0, 1} or min(seen) < 0 or max(seen) > 1:
        return None
    changes = [
        math.fsum(now) / len(now) - math.fsum(was) / len(was)
        for was, now in zip(*sides, strict=True)
        if was and now
    ]
    return _paired(changes) if changes else None


def _against_baseline(tasks: list[Json], base: int, index: int) -> Json:
    changes, changes_all = [], []
    flips: dict[str, list[str]] = {"gained": [], "lost": []}
    for task in tasks:
        old, new = task["verdicts"][base], task["verdicts"][index]
        changes_all.append(new.count(True) / len(new) - old.count(True) / len(old))
        was, now = pass_rate(old), pass_rate(new)
        if was is not None and now is not None:
            changes.append(now - was)
            if bool(was) != bool(now):
                flips["gained" if now else "lost"].append(task["id"])
    return {
        "entry": index,
        "accuracy": _paired(changes) if changes else None,
        "accuracy_all": _paired(changes_all),
        **flips,
        "better": sum(change > 0 for change in changes),
        "worse": sum(change < 0 for change in changes),
    }


def _paired(changes: list[float]) -> Json:
    difference = paired_difference(changes)
    return {
        "tasks": len(changes),
        "difference": round(difference.mean, 9),
        "interval": [round(bound, 9) for bound in difference.interval],
        "p_value": float(f"{difference.p_value:.6g}"),
        "within_noise": difference.is_within_noise,
        "detectable": difference.detectable,
    }
