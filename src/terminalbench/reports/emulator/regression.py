"""This module applies the protocol's rule for a regression between two sets of runs."""

import math
from collections.abc import Sequence

from terminalbench.core.json_type import Json
from terminalbench.reports.emulator.rows import (
    is_higher_better,
    is_ranked,
    row_name,
    rows_by_identity,
)
from terminalbench.reports.emulator.samples import mann_whitney, median

DEFAULT_POINTS = 5.0
"""How far a row in percent, such as CPU use, may rise from 0."""
MIN_POINTS = 1.0
"""How far it may rise from any value: one clock tick is a whole point."""
RUNS_FOR_A_TEST = 4
"""The test of significance needs this many runs on each side."""


def regressions(
    before: Sequence[Json],
    after: Sequence[Json],
    percent: float,
    *,
    points_from_zero: float = DEFAULT_POINTS,
    min_points: float = MIN_POINTS,
) -> list[Json]:
    """The rows that got worse by more than `percent`. All the reports have the same rows."""
    earlier, later = _by_row(before), _by_row(after)
    found = []
    for key, rows in earlier.items():
        if not is_ranked(rows[0]):
            continue
        old, new = ([row["median"] for row in side] for side in (rows, later[key]))
        was, now = median(old), median(new)
        loss = was - now if is_higher_better(rows[0]) else now - was
        # Rounded, so that 1.0 to 1.1 is 10% and no more.
        worse_by = round(loss / was * 100, 9) if was else math.inf
        if rows[0]["unit"] == "pct":
            allowed = min_points if was else max(min_points, points_from_zero)
            is_worse = worse_by > percent and round(loss, 9) > allowed
        else:
            is_worse = bool(was) and worse_by > percent
        p_value = mann_whitney(old, new) if min(len(old), len(new)) >= RUNS_FOR_A_TEST else None
        if is_worse and (p_value is None or p_value < 0.05):
            found.append(
                {
                    "key": key,
                    "name": row_name(rows[0]),
                    "before": was,
                    "after": now,
                    "worse_by_percent": worse_by if math.isfinite(worse_by) else None,
                    "p_value": p_value,
                }
            )
    return found


def _by_row(reports: Sequence[Json]) -> dict[str, list[Json]]:
    rows: dict[str, list[Json]] = {}
    for report in reports:
        for key, row in rows_by_identity(report).items():
            rows.setdefault(key, []).append(row)
    return rows
