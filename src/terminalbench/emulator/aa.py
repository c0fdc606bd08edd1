"""An A/A check finds the noise floor: between runs of one set-up, every regression is false."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from math import comb
from pathlib import Path
from random import Random
from statistics import median

from terminalbench.core.errors import UsageError
from terminalbench.core.json_type import Json
from terminalbench.emulator.errors import SuiteError
from terminalbench.reports.decision import EXIT_CODES
from terminalbench.reports.document import Block, Heading, Paragraph, Table
from terminalbench.reports.emulator.regression import RUNS_FOR_A_TEST, regressions
from terminalbench.reports.emulator.rows import row_name, rows_by_identity, with_shared_rows
from terminalbench.reports.explain import explain_decision
from terminalbench.reports.numbers import NOTHING, number
from terminalbench.reports.validation import gate

log = logging.getLogger(__name__)

_MOST_SPLITS = 252  # All those of ten runs.
_RUNS_FOR_SIGNIFICANCE = 2 * RUNS_FOR_A_TEST


def alike(reports: Mapping[Path, Json]) -> list[Json]:
    """Narrow the reports to the rows that all have. Raises if they are known to differ."""
    if len(reports) < 2:
        raise UsageError("An A/A check needs at least two different reports.")
    if len(terminals := {report["meta"]["terminal"] for report in reports.values()}) > 1:
        raise UsageError(
            f"These reports are of different terminals ({', '.join(sorted(terminals))}). "
            "Name runs of one, or use `tbench compare`."
        )
    runs, left_out = with_shared_rows([*reports.values()])
    if not runs[0]["results"]:
        raise UsageError("No result is in all of these reports. Name runs of the same scenarios.")
    if left_out:
        log.warning("Not in every run, so left out: %s.", "; ".join(left_out))
    is_undetermined = False
    for (first, a), (second, b) in combinations(zip(reports, runs, strict=True), 2):
        decision = gate(a, b)
        if decision.exit_code == EXIT_CODES["NOT_COMPARABLE"]:
            raise SuiteError(
                explain_decision(decision, str(first), str(second)), decision.exit_code
            )
        is_undetermined |= bool(decision.reasons)
    if is_undetermined:
        log.warning("Some facts are unknown, so these runs are only taken to share a set-up.")
    return runs


def noise_floor(
    runs: Sequence[Json], thresholds: Sequence[float], min_points: float
) -> list[Block]:
    """Count the false alarms at each threshold, over splits of the runs into two halves."""
    splits = list(_splits(runs))
    alarms = {
        percent: [
            {found["key"] for found in regressions(*split, percent, min_points=min_points)}
            for split in splits
        ]
        for percent in sorted(set(thresholds))
    }
    by_row = [Counter(key for keys in found for key in keys) for found in alarms.values()]
    indexed = [rows_by_identity(run) for run in runs]
    lines = [
        [*_spread([rows[key] for rows in indexed]), *(str(counts[key]) for counts in by_row)]
        for key in indexed[0]
    ]
    lines.append(["Any row", *[""] * 4, *(str(sum(map(bool, found))) for found in alarms.values())])
    head = ["Result", "Median", "Lowest", "Highest", "Range", *(f"At {p:g}%" for p in alarms)]
    quiet = [percent for percent, found in alarms.items() if not any(found)]
    verdict = (
        f"The lowest threshold that raised no false alarm is {quiet[0]:g}%. "
        "Runs on different days differ more, so allow a margin."
        if quiet
        else "Every threshold raised false alarms. Try higher --thresholds, or a quieter machine."
    )
    if len(runs) < _RUNS_FOR_SIGNIFICANCE:
        verdict += f" With {_RUNS_FOR_SIGNIFICANCE} runs or more, the test of significance helps."
    return [
        Heading(f"Noise floor of {runs[0]['meta']['terminal']}", 1),
        Paragraph(
            f"The medians of {len(runs)} runs of one set-up. The runs were split into a baseline "
            f"and a newer half in {len(splits)} ways. The last columns count the splits in which "
            "that threshold reports a regression, each of them a false alarm."
        ),
        Table(head, lines),
        Paragraph(verdict),
    ]


def _spread(rows: Sequence[Json]) -> list[str]:
    medians = [row["median"] for row in rows]
    middle, low, high = median(medians), min(medians), max(medians)
    return [
        row_name(rows[0]),
        number(middle),
        number(low),
        number(high),
        f"{(high - low) / middle:.1%}" if middle else NOTHING,
    ]


def _splits(runs: Sequence[Json]) -> Iterator[tuple[list[Json], list[Json]]]:
    places, half, rng = range(len(runs)), len(runs) // 2, Random(0)
    for chosen in (
        combinations(places, half)
        if comb(len(runs), half) <= _MOST_SPLITS
        else (rng.sample(places, half) for _ in range(_MOST_SPLITS))
    ):
        yield [runs[i] for i in chosen], [runs[i] for i in places if i not in chosen]
