"""A recap shows one report as a few lines of plain text."""

import textwrap

from terminalbench.core.json_type import Json
from terminalbench.emulator.facts import how_to_declare
from terminalbench.emulator.noise import relative_margin
from terminalbench.emulator.settings import EXTENSION
from terminalbench.reports.emulator.rows import row_name
from terminalbench.reports.numbers import number
from terminalbench.reports.values import is_number, is_text, printable

_HEAD = ("", "median", "±95%", "p95", "runs", "kind")
_ALIGNMENT = "<>>>><"
_WIDTH = 80


def recap(report: Json) -> str:
    """The report must conform, but its extensions may hold anything."""
    suite = report.get("extensions", {}).get(EXTENSION)
    suite = suite if isinstance(suite, dict) else {}
    cells = [_HEAD, *map(_cells, report["results"])]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    template = " ".join(
        f"{{:{side}{width}}} " for side, width in zip(_ALIGNMENT, widths, strict=True)
    )
    lines = [_title(report, suite), "", *(template.format(*row).rstrip() for row in cells), ""]
    lines += _wrapped(
        "No row observes pixels or key presses. A proxy row times only the PTY: the terminal "
        "may not yet have parsed what it accepted."
    )
    warnings = suite.get("warnings")
    warnings = [*warnings] if isinstance(warnings, list) else []
    for warning in filter(
        is_text, [*warnings, how_to_declare(report["run_context"]["environment"])]
    ):
        lines += _wrapped(f"warning: {warning}")
    return "\n".join(lines)


def _title(report: Json, suite: Json) -> str:
    meta, window, busy = report["meta"], suite.get("window"), suite.get("busy_percent")
    parts = [
        meta["terminal"],
        window if is_text(window) else None,
        meta.get("machine_model"),
        meta["timestamp"],
        f"{busy:.0f}% busy at rest" if is_number(busy) else None,
    ]
    return printable(", ".join(filter(None, parts)))


def _cells(row: Json) -> tuple[str, ...]:
    margin = relative_margin(row["samples"]) if "samples" in row else None
    return (
        printable(row_name(row)),
        number(row["median"]),
        "" if margin is None else f"{margin:.0%}",
        number(row["p95"]),
        str(row["runs"]),
        row["measurement"]["classification"],
    )


def _wrapped(text: str) -> list[str]:
    return textwrap.wrap(
        printable(text),
        _WIDTH,
        subsequent_indent="  ",
        break_long_words=False,
        break_on_hyphens=False,
    )
