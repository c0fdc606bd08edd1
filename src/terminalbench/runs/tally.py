"""Counting a run, with both denominators."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from terminalbench.runs.records import Row


@dataclass(frozen=True)
class Tally:
    total: int
    """Planned trials, whether or not they ran."""
    finished: int
    evaluated: int
    """Trials with a verdict."""
    passed: int
    raw_passed: int = 0
    """By the tests alone."""

    @classmethod
    def of(cls, rows: Iterable[Row], total: int) -> "Tally":
        verdicts, raw = Counter[bool | None](), 0
        for row in rows:
            verdicts[row.correct] += 1
            raw += row.correct is not None and row.raw_reward == 1
        return cls(total, verdicts.total(), verdicts[True] + verdicts[False], verdicts[True], raw)

    @property
    def errors(self) -> int:
        """Trials with no verdict, those that never ran included."""
        return self.total - self.evaluated

    @property
    def accuracy(self) -> float | None:
        return self.passed / self.evaluated if self.evaluated else None

    @property
    def accuracy_all(self) -> float:
        return self.passed / self.total

    def __str__(self) -> str:
        evaluated = "none" if self.accuracy is None else f"{self.accuracy:.1%}"
        raw = f"; raw, {self.raw_passed}/{self.evaluated}" if self.raw_passed != self.passed else ""
        return (
            f"{evaluated} of evaluated ({self.passed}/{self.evaluated}), "
            f"{self.accuracy_all:.1%} of all ({self.passed}/{self.total}){raw}"
        )
