"""What a comparison of agent runs found, in sentences."""

from collections.abc import Iterator

from terminalbench.reports.comparison import sections
from terminalbench.reports.document import Paragraph
from terminalbench.reports.numbers import count, points
from terminalbench.reports.values import Json


def findings(comparison: Json) -> Iterator[Paragraph]:
    yield from _regressions(comparison)
    for difference in comparison["differences"]:
        yield _verdict(comparison, difference)
    for entry in comparison["entries"]:
        if doubts := [*_doubts(entry)]:
            yield Paragraph(" ".join(doubts), f"{entry['label']}:", "caution")


def _regressions(comparison: Json) -> Iterator[Paragraph]:
    if (threshold := comparison["threshold"]) is None:
        return
    if not comparison["regressions"]:
        text = f"No accuracy fell by more than {threshold:g} points."
        yield Paragraph(text, "No regression.", "good")
    for found in comparison["regressions"]:
        how = " with errors counted as failures" if found["name"] == "accuracy_all" else ""
        text = (
            f"{sections.labels(comparison)[found['entries'][0]]} fell by "
            f"{found['worse_by_points']:.1f} points{how}, past the {threshold:g} allowed."
        )
        if found["within_noise"]:
            text += " A fall of this size is within noise: more tasks or attempts would tell."
        yield Paragraph(text, "Regression.", "bad")


def _verdict(comparison: Json, difference: Json) -> Paragraph:
    label, base = sections.labels(comparison)[difference["entry"]], sections.baseline(comparison)
    paired, strict = difference["accuracy"], difference["accuracy_all"]
    if not paired:
        return Paragraph("No task has a verdict in both.", f"{label} against {base}:", "caution")
    text = f"{_gap(paired)}, paired over {count(paired['tasks'], 'task')}."
    if strict != paired:
        noise = ", within noise" if strict["within_noise"] else ""
        text += f" With errors counted as failures: {_gap(strict)}{noise}."
    if least := paired["detectable"]:
        text += (
            f" The smallest gap that these runs would reliably detect is {least * 100:.1f} points."
        )
    else:
        text += " These are too few tasks to detect any gap reliably."
    if paired["within_noise"]:
        return Paragraph(text, f"{label} is within noise of {base}.", "even")
    if paired["difference"] > 0:
        return Paragraph(text, f"{label} is ahead of {base}.", "good")
    return Paragraph(text, f"{label} is behind {base}.", "bad")


def _gap(paired: Json) -> str:
    low, high = map(points, paired["interval"])
    return f"{points(paired['difference'])} points (95% interval {low} to {high})"


def _doubts(entry: Json) -> Iterator[str]:
    figures = entry["figures"]
    if figures["errors"]:
        unfinished = f", {entry['unfinished']:,} of them unfinished" if entry["unfinished"] else ""
        total = count(figures["total"], "trial")
        yield f"No verdict on {figures['errors']:,} of {total}{unfinished}."
    if flagged := entry["flagged_passes"]:
        yield f"Flags stand against {count(flagged, 'passing trial')}; see the run's summary."
    if entry["declared"]:
        yield f"Declared at import, and never recorded: {', '.join(entry['declared'])}."
