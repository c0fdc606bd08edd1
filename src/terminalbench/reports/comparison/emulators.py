"""This module computes a comparison of terminal emulators."""

import math
from collections.abc import Sequence

from terminalbench.core.json_type import Json
from terminalbench.reports.comparison.entries import LabelledReport, ranks, tally_wins
from terminalbench.reports.emulator import regression
from terminalbench.reports.emulator.gate import controls_for
from terminalbench.reports.emulator.rows import (
    is_higher_better,
    is_ranked,
    row_name,
    rows_by_identity,
    with_shared_rows,
)
from terminalbench.reports.emulator.samples import median_interval

_CLAIMS = ("classification", "observed_boundary", "limitations", "excluded_claims")


def narrowed(entries: list[LabelledReport]) -> tuple[list[LabelledReport], list[str]]:
    """Keep only the rows that every report has, and list the names of the rest."""
    reports, left_out = with_shared_rows([entry.report for entry in entries])
    if not reports[0]["results"]:
        return entries, []
    pairs = zip(entries, reports, strict=True)
    return [entry._replace(report=report) for entry, report in pairs], left_out


def side_by_side(entries: Sequence[LabelledReport], base: int) -> Json:
    tables = [rows_by_identity(entry.report) for entry in entries]
    metrics = [_metric(key, [rows[key] for rows in tables], base) for key in tables[base]]
    contests = [metric["values"] for metric in metrics if metric["ranked"]]
    wins = tally_wins([[value["rank"] for value in values] for values in contests], len(entries))
    for index, own in enumerate(wins):
        own["clear"] = sum(_is_clear_win(values, index) for values in contests)
    report = entries[base].report
    environment = report["run_context"]["environment"]
    return {
        "kind": "emulators",
        "entries": [
            {
                "label": entry.label,
                "source": entry.source,
                "terminal": entry.report["meta"]["terminal"],
                "timestamp": entry.report["meta"]["timestamp"],
                "wins": own,
            }
            for entry, own in zip(entries, wins, strict=True)
        ],
        "controls": {name: environment[name]["value"] for name in controls_for(report["results"])},
        "metrics": metrics,
    }


def regressions(
    entries: Sequence[LabelledReport],
    sides: Sequence[tuple[list[int], list[int]]],
    percent: float,
    points: float,
) -> list[Json]:
    """Find regressions for each pair in `sides`, which holds the entries before and after."""
    return [
        {"entries": after, **found}
        for before, after in sides
        for found in regression.regressions(
            [entries[index].report for index in before],
            [entries[index].report for index in after],
            percent,
            points_from_zero=points,
        )
    ]


def _metric(key: str, rows: list[Json], base: int) -> Json:
    first = rows[base]
    ranked, is_higher = is_ranked(first), is_higher_better(first)
    medians = [float(row["median"]) for row in rows]
    intervals = [median_interval(row.get("samples", ())) for row in rows]
    places = ranks(medians, is_higher)
    values = [
        {
            "median": medians[index],
            "p95": float(row["p95"]),
            "runs": row["runs"],
            "interval": intervals[index],
            "rank": places[index] if ranked else None,
            "advantage": _advantage(medians[index], medians[base], is_higher),
            "within_noise": None if index == base else _overlap(intervals[index], intervals[base]),
        }
        for index, row in enumerate(rows)
    ]
    return {
        "key": key,
        "name": row_name(first),
        **{name: first.get(name) for name in ("metric", "unit", "shell", "variant")},
        **{name: first["measurement"][name] for name in ("direction", *_CLAIMS)},
        "ranked": ranked,
        "values": values,
    }


def _advantage(value: float, baseline: float, higher_is_better: bool) -> float | None:
    """How many times better than the baseline, in either direction. None against a zero."""
    if value == baseline:
        return 1.0
    if not value or not baseline:
        return None
    ratio = value / baseline if higher_is_better else baseline / value
    return ratio if abs(math.log10(ratio or math.inf)) < 300 else None


def _overlap(first: Sequence[float] | None, second: Sequence[float] | None) -> bool | None:
    return first[0] <= second[1] and second[0] <= first[1] if first and second else None


def _is_clear_win(values: list[Json], index: int) -> bool:
    own, others = values[index], values[:index] + values[index + 1 :]
    return all(
        other["rank"] > own["rank"] and _overlap(own["interval"], other["interval"]) is False
        for other in others
    )
