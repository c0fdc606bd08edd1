"""A result row while it still has all of its trials, so that several can be pooled."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import Any, Self

from terminalbench.reports.emulator.build import result_row
from terminalbench.reports.emulator.samples import percentile, summarise, within_fences
from terminalbench.reports.values import Json


@dataclass(frozen=True)
class Measured:
    profile: str
    backend: str
    variant: str | None
    shell: str | None
    workload_version: str | None
    samples: list[float]
    """In the row's unit and in trial order."""
    outliers: list[float]

    @classmethod
    def of(
        cls,
        trials: Sequence[float],
        *,
        convert: Callable[[float], float],
        drop_outliers: bool,
        **identity: Any,
    ) -> Self:
        """Outliers are judged as measured, before a duration is converted to a rate."""
        kept = within_fences(trials) if drop_outliers else trials
        dropped = (Counter(trials) - Counter(kept)).elements()
        return cls(samples=[*map(convert, kept)], outliers=[*map(convert, dropped)], **identity)

    @property
    def key(self) -> tuple[str | None, ...]:
        return self.profile, self.backend, self.variant, self.shell, self.workload_version

    @property
    def median(self) -> float:
        return median(self.samples)

    def joined(self, other: Self) -> Self:
        return replace(
            self, samples=self.samples + other.samples, outliers=self.outliers + other.outliers
        )

    def to_json(self, *, keep_samples: bool = False) -> Json:
        summary = summarise(self.samples, drop_outliers=False)
        tail = round(percentile(self.samples + self.outliers, 95), 5)
        return result_row(
            self.profile,
            summary._replace(p95=max(tail, summary.median), outliers_removed=len(self.outliers)),
            backend=self.backend,
            shell=self.shell,
            variant=self.variant,
            keep_samples=keep_samples,
            workload_version=self.workload_version,
        )
