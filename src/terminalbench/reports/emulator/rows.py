"""These functions pair and name a report's result rows, and say which direction is better."""

from collections.abc import Sequence

from terminalbench.core.json_type import Json
from terminalbench.reports.emulator.rules import IDENTITY
from terminalbench.reports.numbers import unit_name


def rows_by_identity(report: Json) -> dict[str, Json]:
    return {"|".join(str(row.get(name)) for name in IDENTITY): row for row in report["results"]}


def with_shared_rows(reports: Sequence[Json]) -> tuple[list[Json], list[str]]:
    """Narrow each report to the rows that all have, which may be none, and name the rest."""
    tables = [*map(rows_by_identity, reports)]
    shared = set.intersection(*map(set, tables))
    others = {row_name(row) for rows in tables for key, row in rows.items() if key not in shared}
    narrowed = [
        report | {"results": [row for key, row in rows.items() if key in shared]}
        for report, rows in zip(reports, tables, strict=True)
    ]
    return narrowed, sorted(others)


def row_name(row: Json) -> str:
    name = " ".join(filter(None, (row["metric"], row["shell"], row.get("variant"))))
    return f"{name} ({unit_name(row['unit'])})"


def is_ranked(row: Json) -> bool:
    """A reference row describes the machine, so no terminal wins or loses it."""
    return bool(row["measurement"]["classification"] != "reference")


def is_higher_better(row: Json) -> bool:
    return bool(row["measurement"]["direction"] == "higher-is-better")
