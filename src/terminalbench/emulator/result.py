"""A run of the suite yields a result, which becomes a report with warnings about its figures."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from statistics import fmean

from terminalbench.core.json_type import Json
from terminalbench.emulator.context import MeasuredRow
from terminalbench.emulator.noise import FEWEST_FOR_AN_INTERVAL, PRECISION, relative_margin
from terminalbench.emulator.scenarios import ceiling, parsed, render
from terminalbench.emulator.settings import EXTENSION, SuiteSettings
from terminalbench.reports.emulator.build import emulator_report
from terminalbench.reports.profiles import profiles

_LAUNCHES_AGREE = 0.15

_BUSY_PERCENT = 15
_NEAR_CEILING = 0.8
# The ceiling that was measured in the same output mode as each profile.
_CEILINGS = {parsed.PROFILE: "raw", parsed.FEATURE_PROFILE: "raw", render.BYTES: "cooked"}


@dataclass(frozen=True)
class SuiteResult:
    """A result holds all that one run of the suite found, or several pooled launches."""

    settings: SuiteSettings
    environment: dict[str, Json]
    meta: dict[str, str]
    window: str | None
    rows: list[MeasuredRow]
    warnings: list[str]
    empty_scenarios: list[str]
    busy_percent: float | None
    launches: int = 1

    def report(self, *, keep_samples: bool) -> Json:
        suite = {
            "format": 1,
            "window": self.window,
            "launches": self.launches,
            "scenarios": list(self.settings.scenarios),
            "runs": self.settings.runs,
            "warmup": self.settings.warmup,
            "settle_seconds": self.settings.settle,
            "busy_percent": self.busy_percent,
            "warnings": [*self.warnings, *_advice(self.rows, self.busy_percent)],
        }
        return emulator_report(
            self.environment,
            [row.to_json(keep_samples=keep_samples) for row in self.rows],
            meta=self.meta,
            extensions={EXTENSION: suite},
        )


def pool(launches: Sequence[SuiteResult]) -> SuiteResult:
    """Merge one emulator's launches into one result, with the rows that every launch measured."""
    by_key: dict[object, list[MeasuredRow]] = {}
    for launch in launches:
        for row in launch.rows:
            by_key.setdefault(row.key, []).append(row)
    whole = [rows for rows in by_key.values() if len(rows) == len(launches)]
    warnings = [warning for launch in launches for warning in launch.warnings]
    if partial := _listed(rows[0] for rows in by_key.values() if len(rows) < len(launches)):
        warnings.append(f"Left out {partial}, which only some launches measured.")
    if unsteady := _listed(rows[0] for rows in whole if _disagree(rows)):
        warnings.append(
            f"Launches differ by over {_LAUNCHES_AGREE:.0%} in {unsteady}. "
            "The intervals of these rows are too narrow. Raise --repeats."
        )
    busy = [launch.busy_percent for launch in launches if launch.busy_percent is not None]
    return replace(
        launches[0],
        rows=[reduce(MeasuredRow.joined, rows) for rows in whole],
        warnings=[*dict.fromkeys(warnings)],
        busy_percent=round(fmean(busy), 1) if busy else None,
        launches=len(launches),
    )


def _disagree(rows: Sequence[MeasuredRow]) -> bool:
    medians = [row.summary.median for row in rows]
    return min(medians) > 0 and max(medians) / min(medians) > 1 + _LAUNCHES_AGREE


def _listed(rows: Iterable[MeasuredRow]) -> str:
    """Name the rows, as in `parse.throughput (ascii, unicode), scroll.proxy`."""
    kinds: dict[str, dict[str | None, None]] = {}
    for row in rows:
        kinds.setdefault(profiles()[row.profile].metric, {})[row.variant or row.shell] = None
    named = {metric: ", ".join(filter(None, found)) for metric, found in kinds.items()}
    return ", ".join(f"{metric} ({text})" if text else metric for metric, text in named.items())


def _advice(rows: Sequence[MeasuredRow], busy_percent: float | None) -> Iterator[str]:
    """Yield the reasons to doubt a run's figures, each with what to try."""
    if busy_percent is not None and busy_percent > _BUSY_PERCENT:
        yield (
            f"Other programs kept the processors {busy_percent:.0f}% busy while the suite rested. "
            "Close them and run again."
        )
    # More runs would not help a resource row, which has five samples at most.
    timed = [row for row in rows if not profiles()[row.profile].metric.startswith("resource.")]
    trials = (len(row.summary.samples) + len(row.summary.outliers) for row in timed)
    if any(count < FEWEST_FOR_AN_INTERVAL for count in trials):
        yield f"Under {FEWEST_FOR_AN_INTERVAL} runs cannot show the noise. Try --runs auto."
    if noisy := _listed(
        row for row in timed if (relative_margin(row.summary.samples) or 0) > PRECISION
    ):
        yield (
            f"The median is uncertain by over {PRECISION:.0%} in {noisy}. "
            "Raise --runs, and leave the machine idle and on mains power."
        )
    ceilings = {row.variant: row.summary.median for row in rows if row.profile == ceiling.PROFILE}
    limited = [
        row
        for row in rows
        if (mode := _CEILINGS.get(row.profile)) and mode in ceilings
        if row.summary.median > _NEAR_CEILING * ceilings[mode]
    ]
    if limited:
        yield (
            f"Over {_NEAR_CEILING:.0%} of this machine's PTY ceiling: {_listed(limited)}. "
            "The PTY may be the limit there, so compare terminals by the other rows."
        )
