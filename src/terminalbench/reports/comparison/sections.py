"""The documents of both kinds of comparison share these sections."""

from collections.abc import Iterator, Sequence
from functools import partial

from terminalbench.reports.decision import quote, some
from terminalbench.reports.document import Block, Cell, Chart, Heading, Paragraph, Table
from terminalbench.reports.numbers import count
from terminalbench.reports.page import charts
from terminalbench.reports.values import Json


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
            text = (
                f"Every figure here covers {count(kept, noun)} of {kept + len(left_out):,}. "
                f"Not measured in every report, and so left out: {some(left_out, 12)}."
            )
        yield Paragraph(text, f"Shared {noun}s only.", "caution")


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
    yield Table(("Control", "Value"), [(name, _control(v)) for name, v in controls], 2)
    yield Heading("Reports")
    head = ("Report", *(name.capitalize() for name in fields))
    rows = [
        [entry["label"], *(entry[name] or "none" for name in fields)]
        for entry in comparison["entries"]
    ]
    yield Table(head, rows, len(head))
    yield Paragraph(f"Written by {comparison['producer']}.")


def _control(value: object) -> str:
    if value is None:
        return "each task's own, and the same in every run"
    if isinstance(value, dict):
        return ", ".join(f"{name} {quote(inner)}" for name, inner in value.items())
    return value if isinstance(value, str) else quote(value)
