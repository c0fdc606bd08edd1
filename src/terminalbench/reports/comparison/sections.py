"""The documents of both kinds of comparison share these sections."""

from collections.abc import Iterator, Sequence
from functools import partial

from terminalbench.core.json_type import Json
from terminalbench.reports.decision import quote, some
from terminalbench.reports.document import Block, Cell, Chart, Heading, Paragraph, Table
from terminalbench.reports.numbers import count, number
from terminalbench.reports.page import charts

_MAX_LEFT_OUT = 60
_LIMITS = {
    "cpus": ("{} CPU", "no CPU limit"),
    "memory_mb": ("{} MB of memory", "no memory limit"),
    "storage_mb": ("{} MB of storage", "no storage limit"),
    "processes": ("{} processes", "no limit on processes"),
}


def labels(comparison: Json) -> list[str]:
    return [entry["label"] for entry in comparison["entries"]]


def baseline(comparison: Json) -> str:
    return labels(comparison)[comparison["baseline"]]


def opening(comparison: Json, what: str, noun: str, kept: int) -> Iterator[Block]:
    names = labels(comparison)
    yield Heading(" vs ".join(names) if len(names) <= 3 else f"{len(names)} {what} compared", 1)
    yield Paragraph(
        f"Each report is conformant, and each pair passed the gate on {count(kept, noun)}. "
        f"The baseline is {baseline(comparison)}.",
        "COMPARABLE.",
    )
    if (left_out := comparison["left_out"]) is not None:
        text = f"None had to be left out: each {noun} was measured in every report."
        if left_out:
            text = f"Every figure here covers {count(kept, noun)} of {kept + len(left_out):,}. "
            if comparison["kind"] == "agents":
                text += f"The rest are left out. {left_out_tasks(comparison)}"
            else:
                text += f"Not measured in every report, and so left out: {some(left_out, 12)}."
        yield Paragraph(text, f"Shared {noun}s only.", "caution")


def left_out_tasks(comparison: Json) -> str:
    reasons = comparison["left_out_by_reason"].items()
    return " ".join(
        f"{why.capitalize()}: {some(ids, _MAX_LEFT_OUT)}." for why, ids in reasons if ids
    )


def ranked(text: str, rank: int | None) -> Cell:
    return Cell(text, f"rank {rank}" if rank else "", rank == 1)


def win_tally(comparison: Json, columns: dict[str, str], meaning: str) -> Iterator[Block]:
    entries = comparison["entries"]
    order = sorted(range(len(entries)), key=lambda i: [-entries[i]["wins"][c] for c in columns])
    wins = [(index, entries[index]["label"], entries[index]["wins"]) for index in order]
    marks = [
        charts.Mark(
            label,
            index,
            own["alone"],
            f"{own['alone']:,} alone",
            ", ".join(f"{own[name]:,} {name}" for name in columns if name != "alone"),
        )
        for index, label, own in wins
    ]
    axis = charts.counting_axis(max(own["alone"] for _, _, own in wins))
    rows = [[label, *(str(own[name]) for name in columns)] for _, label, own in wins]
    yield Heading("Win tally")
    yield Paragraph(meaning)
    yield Chart(partial(charts.bars, marks, axis), [Table(("Report", *columns.values()), rows)])


def provenance(comparison: Json, fields: Sequence[str]) -> Iterator[Block]:
    yield Heading("What was held equal")
    controls = comparison["controls"].items()
    yield Table(("Control", "Value"), [(name, _control(name, v)) for name, v in controls], 2)
    yield Heading("Reports")
    head = ("Report", *(name.capitalize() for name in fields))
    rows = [
        [entry["label"], *(entry[name] or "none" for name in fields)]
        for entry in comparison["entries"]
    ]
    yield Table(head, rows, len(head))
    yield Paragraph(f"Written by {comparison['producer']}.")


def _control(name: str, value: object) -> str:
    if value is None:
        return "each task's own, and the same in every run"
    if isinstance(value, dict):
        return ", ".join(_field(name, key, inner) for key, inner in value.items())
    return value if isinstance(value, str) else quote(value)


def _field(control: str, name: str, value: object) -> str:
    if control == "resources" and name in _LIMITS and isinstance(value, int | float | None):
        limited, unlimited = _LIMITS[name]
        plural = "s" if name == "cpus" and value != 1 else ""
        return unlimited if value is None else limited.format(number(value)) + plural
    parts = value if isinstance(value, list) else [value]
    return f"{name} {' then '.join(_part(control, part) for part in parts)}"


def _part(control: str, value: object) -> str:
    if control == "timeouts" and isinstance(value, int | float | None):
        return "without a limit" if value is None else f"{number(value)} s"
    return "none" if value is None else value if isinstance(value, str) else quote(value)
