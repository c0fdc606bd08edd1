"""A threshold decides whether an agent's accuracy has regressed, or that it cannot be told."""

from collections.abc import Iterator
from typing import NamedTuple

from terminalbench.core.json_type import Json
from terminalbench.reports.agent.estimates import paired_difference
from terminalbench.reports.agent.figures import tally
from terminalbench.reports.decision import Reason
from terminalbench.reports.numbers import count

DEFAULT_MIN_SHARED = 50.0

_UNKNOWN = "TBC-REGRESSION-UNKNOWN"


class Threshold(NamedTuple):
    """A fall of over `points` is a regression, if need be only when it is beyond noise."""

    points: float
    beyond_noise: bool
    min_shared: float
    """The percentage of the baseline's tasks that must be left to compare."""

    def regressions(self, comparison: Json) -> list[Json]:
        """Find falls under either denominator, so that errors on failed tasks cannot hide one."""
        found = []
        for difference in comparison["differences"]:
            for name in ("accuracy", "accuracy_all"):
                paired = difference[name]
                if paired and self._is_exceeded(paired["difference"], paired["within_noise"]):
                    found.append(
                        {
                            "entries": [difference["entry"]],
                            "name": name,
                            "worse_by_points": _fall(paired["difference"]),
                            "within_noise": paired["within_noise"],
                        }
                    )
                    break
        return found

    def doubts(self, baseline: Json, left_out: dict[str, str]) -> Iterator[Reason]:
        """Say why finding no regression would mean nothing."""
        tasks = baseline["tasks"]
        kept = [task for task in tasks if task["id"] not in left_out]
        if not kept or len(kept) * 100 < self.min_shared * len(tasks):
            finding = (
                f"Only {len(kept):,} of the baseline's {count(len(tasks), 'task')} can be "
                f"compared, and --threshold needs {self.min_shared:g}% of them."
            )
            fix = "Make a new baseline from the tasks as they are now, or lower --min-shared."
            yield Reason(_UNKNOWN, "/tasks", finding, fix)
        elif self.beyond_noise or len(kept) < len(tasks):
            tallies = [(passes, n) for passes, n in map(tally, kept) if n] or [(0, 1)]
            worst = paired_difference([-passes / n for passes, n in tallies])
            if not self._is_exceeded(worst.mean, worst.is_within_noise):
                finding = (
                    f"The baseline passes {sum(passes > 0 for passes, _ in tallies):,} of the "
                    f"{count(len(kept), 'task')} compared, so not even failing them all would "
                    "count as a regression."
                )
                fix = "Compare more tasks that it passes, or " + (
                    "leave out --beyond-noise, which needs six."
                    if self._is_exceeded(worst.mean, False)
                    else "lower --threshold."
                )
                yield Reason(_UNKNOWN, "/tasks", finding, fix)

    def _is_exceeded(self, difference: float, is_within_noise: bool) -> bool:
        return _fall(difference) > self.points and not (self.beyond_noise and is_within_noise)


def _fall(difference: float) -> float:
    return round(-difference * 100, 6)
