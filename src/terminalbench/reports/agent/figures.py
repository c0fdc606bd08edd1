"""This works out a report's figures from its trials, for the writer and the validator alike."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from terminalbench.core.json_type import Json
from terminalbench.reports.agent import estimates

_LISTED_K = (*range(1, 11), 16, 32, 64, 100, 128, 256)


class Counts(NamedTuple):
    """This counts trials, with both denominators. Every score comes from here."""

    total: int = 0
    """Planned trials, whether or not they ran."""
    evaluated: int = 0
    """Trials with a verdict."""
    passed: int = 0
    raw_passed: int = 0
    """By the tests alone."""

    @classmethod
    def of(cls, verdicts: Iterable[tuple[bool | None, float | None]], total: int) -> "Counts":
        """Each of `verdicts` says whether a trial is correct, and gives its raw reward."""
        evaluated = passed = raw_passed = 0
        for correct, raw_reward in verdicts:
            if correct is not None:
                evaluated, passed = evaluated + 1, passed + correct
                raw_passed += correct or raw_reward == 1
        return cls(total, evaluated, passed, raw_passed)

    @classmethod
    def joined(cls, parts: Iterable["Counts"]) -> "Counts":
        return cls(*map(sum, zip(*parts, strict=True)))

    @property
    def errors(self) -> int:
        """Trials with no verdict, those that never ran included."""
        return self.total - self.evaluated

    @property
    def accuracy(self) -> float | None:
        return share(self.passed, self.evaluated)

    @property
    def accuracy_all(self) -> float:
        return share(self.passed, self.total) or 0.0

    def to_json(self) -> Json:
        names = ("total", "evaluated", "errors", "passed", "accuracy", "accuracy_all")
        return {name: getattr(self, name) for name in names}

    def __str__(self) -> str:
        evaluated = "none" if self.accuracy is None else f"{self.accuracy:.1%}"
        raw = f"; raw, {self.raw_passed}/{self.evaluated}" if self.raw_passed != self.passed else ""
        return (
            f"{evaluated} of evaluated ({self.passed}/{self.evaluated}), "
            f"{self.accuracy_all:.1%} of all ({self.passed}/{self.total}){raw}"
        )


def tasks_by_id(report: Json) -> dict[str, Json]:
    return {task["id"]: task for task in report["tasks"]}


def count_task(task: Json) -> Counts:
    trials = task["trials"]
    return Counts.of(((one["correct"], one.get("raw_reward")) for one in trials), len(trials))


def tally(task: Json) -> estimates.Tally:
    counts = count_task(task)
    return counts.passed, counts.evaluated


class Totals(NamedTuple):
    """These are the sums over one task's trials."""

    category: str | None
    counts: Counts
    cost_usd: float | None
    seconds: float | None

    @classmethod
    def of(cls, task: Json) -> "Totals":
        trials = task["trials"]
        cost, seconds = (
            _sum([trial[name] for trial in trials]) for name in ("cost_usd", "seconds")
        )
        return cls(task["category"], count_task(task), cost, seconds)


def figures(tasks: Iterable[Json]) -> Json:
    totals = [*map(Totals.of, tasks)]
    tallies = [(t.counts.passed, t.counts.evaluated) for t in totals if t.counts.evaluated]
    counts = _counts(totals)
    most = max((n for _, n in tallies), default=0)
    cost, seconds = _sum([t.cost_usd for t in totals]), _sum([t.seconds for t in totals])
    result: Json = _rounded(
        {
            **counts,
            "standard_error": estimates.standard_error(tallies),
            "across_tasks": estimates.interval_across_tasks(tallies) if tallies else None,
            "across_reruns": estimates.interval_across_reruns(tallies),
            "pass_k": [
                {
                    "k": k,
                    "tasks": sum(n >= k for _, n in tallies),
                    "any": estimates.pass_at_k(tallies, k),
                    "all": estimates.pass_all_k(tallies, k),
                }
                for k in _LISTED_K
                if k <= most
            ],
            "categories": _categories(totals),
            "cost_usd": cost,
            "cost_usd_per_pass": share(cost, counts["passed"]),
            "seconds": seconds,
            "seconds_per_pass": share(seconds, counts["passed"]),
        }
    )
    return result


def _sum(parts: Sequence[Any]) -> float | None:
    """Add the parts, or return None if any is unknown: a partial sum would pass for the whole."""
    return None if None in parts else math.fsum(parts)


def _counts(tasks: Sequence[Totals]) -> Json:
    return Counts.joined(task.counts for task in tasks).to_json()


def _categories(tasks: Sequence[Totals]) -> list[Json]:
    groups: dict[str | None, list[Totals]] = {}
    for task in tasks:
        groups.setdefault(task.category, []).append(task)
    return [
        {"category": name, "tasks": len(group), **_counts(group)}
        for name, group in sorted(groups.items(), key=lambda item: (not item[0], item[0]))
    ]


def share(part: float | None, whole: int) -> float | None:
    return part / whole if whole and part is not None else None


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _rounded(inner) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        return [*map(_rounded, value)]
    return round(value, 9) if isinstance(value, float) else value
