"""This module compares agent runs by figures. Tasks are paired, so their difficulty cancels."""

from collections.abc import Sequence

from terminalbench.reports.agent.build import CONTROLS, NOT_RUN
from terminalbench.reports.agent.estimates import paired_difference
from terminalbench.reports.agent.figures import figures, share, tally
from terminalbench.reports.comparison.entries import LabelledReport, ranks, tally_wins
from terminalbench.reports.values import Json

_RANKED = {
    "accuracy": True,
    "accuracy_all": True,
    "cost_usd_per_pass": False,
    "seconds_per_pass": False,
}
_CLAIMS = ("observed_boundary", "limitations", "excluded_claims")


def narrowed(entries: list[LabelledReport]) -> tuple[list[LabelledReport], list[str]]:
    """Keep only the tasks that have a verdict in every report, and list the ids of the rest."""
    listed = [entry.report["tasks"] for entry in entries]
    shared = set.intersection(*({t["id"] for t in tasks if tally(t)[1]} for tasks in listed))
    if not shared:
        return entries, []

    def narrow(entry: LabelledReport) -> LabelledReport:
        tasks = [task for task in entry.report["tasks"] if task["id"] in shared]
        result = entry.report["results"][0] | {"figures": figures(tasks)}
        return entry._replace(report=entry.report | {"tasks": tasks, "results": [result]})

    others = {task["id"] for tasks in listed for task in tasks} - shared
    return [*map(narrow, entries)], sorted(others)


def side_by_side(entries: Sequence[LabelledReport], base: int) -> Json:
    by_id = [{task["id"]: task for task in entry.report["tasks"]} for entry in entries]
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
    report = entries[base].report
    return {
        "kind": "agents",
        "entries": described,
        "controls": {"counting": report["run"]["counting"]["value"], **_controls(report["tasks"])},
        **{name: report["results"][0]["measurement"][name] for name in _CLAIMS},
        "differences": [
            _against_baseline(tasks, base, index) for index in range(len(entries)) if index != base
        ],
        "tasks": tasks,
    }


def regressions(comparison: Json, points: float) -> list[Json]:
    """Find falls under either denominator, so that errors on failed tasks cannot hide one."""
    found = []
    for difference in comparison["differences"]:
        for name in ("accuracy", "accuracy_all"):
            paired = difference[name]
            if paired and (drop := round(-paired["difference"] * 100, 6)) > points:
                where = {"entries": [difference["entry"]], "name": name}
                found.append(
                    where | {"worse_by_points": drop, "within_noise": paired["within_noise"]}
                )
                break
    return found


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


def _controls(tasks: list[Json]) -> Json:
    """Give each control's value, or None if it differs between tasks. Runs never differ in it."""
    seen = {name: [task["controls"][name]["value"] for task in tasks] for name in CONTROLS}
    return {name: own[0] if own.count(own[0]) == len(own) else None for name, own in seen.items()}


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
        "within_noise": difference.is_within_noise,
        "detectable": difference.detectable,
    }
