"""These functions format numbers for people. A missing number is never shown as zero."""

from collections.abc import Sequence

NOTHING = "n/a"


def number(value: float) -> str:
    if 1000 <= abs(value) < 1e12:
        return f"{value:,.0f}"
    return f"{value:.4g}"


def percent(share: float | None) -> str:
    return NOTHING if share is None else f"{share:.1%}"


def percent_range(interval: Sequence[float] | None) -> str:
    return " to ".join(map(percent, interval)) if interval else NOTHING


def points(difference: float) -> str:
    return f"{difference * 100:+z.1f}"


def dollars(amount: float | None) -> str:
    if amount is None:
        return NOTHING
    return f"${amount:,.2f}" if amount >= 0.1 or not amount else f"${amount:.4f}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return NOTHING
    if seconds < 120:
        return f"{seconds:.3g} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


def unit_name(unit: str) -> str:
    return {"MBps": "MB/s", "linesps": "lines/s", "pct": "%", "us": "µs"}.get(unit, unit)
