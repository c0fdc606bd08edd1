"""The entries of a comparison are its reports. This module labels and ranks them."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from terminalbench.core.errors import UsageError, suggest
from terminalbench.core.json_type import Json
from terminalbench.reports.reading import REPORT_NAME, locate
from terminalbench.reports.validation import is_agent_report
from terminalbench.reports.values import printable, shorten


class LabelledReport(NamedTuple):
    """An entry is a report with its source, and a label that no other entry has."""

    label: str
    source: str
    report: Json


def labelled(
    sources: Sequence[str], reports: Sequence[Json], chosen: Sequence[str] | None
) -> list[LabelledReport]:
    if chosen:
        labels = [*map(_tidy, chosen)]
        if len(labels) != len(sources) or len(set(labels)) < len(labels):
            raise UsageError(f"--label: give {len(sources)} different ones, one for each report.")
    else:
        labels = [*map(_tidy, _subjects(reports))]
        labels = _told_apart(labels, [_tidy(_file_name(source)) for source in sources])
        while len(set(labels)) < len(labels):
            labels = _told_apart(labels, [str(n) for n in range(1, len(labels) + 1)])
    return [*map(LabelledReport, labels, sources, reports)]


def find_baseline(entries: Sequence[LabelledReport], wanted: str | None) -> int:
    """Find the baseline's index by its label, by its file, or by a part of one label."""
    if wanted is None:
        return 0
    labels = [entry.label for entry in entries]
    if wanted in labels:
        return labels.index(wanted)
    files = [os.path.realpath(locate(entry.source)) for entry in entries]
    if (file := os.path.realpath(locate(wanted))) in files:
        return files.index(file)
    near = [index for index, label in enumerate(labels) if wanted.casefold() in label.casefold()]
    if len(near) == 1:
        return near[0]
    raise UsageError(
        f"--baseline {wanted}: name one of the compared files, or one of these labels: "
        f"{', '.join(labels)}.{suggest(wanted, labels)}"
    )


def _subjects(reports: Sequence[Json]) -> list[str]:
    agents = {r["subject"]["agent"].get("value") for r in reports if is_agent_report(r)}

    def name(report: Json) -> str:
        if not is_agent_report(report):
            return str(report["meta"]["terminal"])
        agent, model = (report["subject"][part].get("value") for part in ("agent", "model"))
        return str(f"{agent} + {model}" if model and len(agents) > 1 else model or agent)

    return [*map(name, reports)]


def _file_name(source: str) -> str:
    file = Path(os.path.abspath(locate(source)))
    return file.parent.name if file.name == REPORT_NAME else file.stem


def _told_apart(labels: list[str], marks: list[str]) -> list[str]:
    pairs = zip(labels, marks, strict=True)
    return [f"{label} ({mark})" if labels.count(label) > 1 else label for label, mark in pairs]


def _tidy(label: str) -> str:
    return shorten(" ".join(printable(label).split()), 120) or "unnamed"


def ranks(values: Sequence[float | None], higher_is_better: bool) -> list[int | None]:
    """Rank each as 1 plus the count of strictly better values, so exact ties share: 1, 1, 3."""
    present = [value for value in values if value is not None]

    def rank(value: float) -> int:
        return 1 + sum(other > value if higher_is_better else other < value for other in present)

    return [None if value is None else rank(value) for value in values]


def tally_wins(contests: Sequence[Sequence[int | None]], entries: int) -> list[Json]:
    """Count from each list of ranks how often each entry came first alone, and first in a tie."""
    wins = [{"alone": 0, "shared": 0} for _ in range(entries)]
    for places in contests:
        firsts = [index for index, rank in enumerate(places) if rank == 1]
        for index in firsts:
            wins[index]["alone" if len(firsts) == 1 else "shared"] += 1
    return wins
