"""The protocol's rule for a regression between two sets of runs."""

import math
from collections.abc import Sequence

from terminalbench.reports.emulator.gate import rows_by_identity
from terminalbench.reports.emulator.names import row_name
from terminalbench.reports.emulator.samples import mann_whitney, median
from terminalbench.reports.values import Json

DEFAULT_POINTS = 5.0
_RUNS_FOR_A_TEST = 4


def is_ranked(row: Json) -> bool:
    """A reference row describes the machine, so no terminal wins or loses it."""
    return bool(row["measurement"]["classification"] != "reference")


def is_higher_better(row: Json) -> bool:
    return bool(row["measurement"]["direction"] == "higher-is-better")


def regressions(
    before: Sequence[Json], after: Sequence[Json], percent: float, points: float = DEFAULT_POINTS
) -> list[Json]:
    """The rows that got worse by more than `percent`. One that vanished has `after` None."""
    earlier, later = _by_row(before), _by_row(after)
    found = []
    for key, rows in earlier.items():
        if not is_ranked(rows[0]):
            continue
        old, new = ([row["median"] for row in side] for side in (rows, later.get(key, ())))
        entry: Json = {"key": key, "name": row_name(rows[0]), "before": median(old)}
        if not new:
            found.append(entry | dict.fromkeys(("after", "worse_by_percent", "p_value")))
            continue
        was, now = median(old), median(new)
        loss = was - now if is_higher_better(rows[0]) else now - was
        # Rounded, so that 1.0 to 1.1 is 10% and no more.
        worse_by = round(loss / was * 100, 9) if was else math.inf
        if rows[0]["unit"] == "pct":
            is_worse = worse_by > percent and round(loss, 9) > (1 if was else points)
        else:
            is_worse = bool(was) and worse_by > percent
        p_value = mann_whitney(old, new) if min(len(old), len(new)) >= _RUNS_FOR_A_TEST else None
        if is_worse and (p_value is None or p_value < 0.05):
            finite = worse_by if math.isfinite(worse_by) else None
            found.append(entry | {"after": now, "worse_by_percent": finite, "p_value": p_value})
    return found


def _by_row(reports: Sequence[Json]) -> dict[str, list[Json]]:
    rows: dict[str, list[Json]] = {}
    for report in reports:
        for key, row in rows_by_identity(report).items():
            rows.setdefault(key, []).append(row)
    return rows
