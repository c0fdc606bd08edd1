"""This module lays out a comparison of terminal emulators as a document."""

from collections import Counter
from collections.abc import Iterator
from functools import partial

from terminalbench.core.json_type import Json
from terminalbench.reports.comparison import sections
from terminalbench.reports.document import Block, Cell, Chart, Heading, Paragraph, Table
from terminalbench.reports.numbers import NOTHING, count, number
from terminalbench.reports.page import charts


def blocks(comparison: Json) -> Iterator[Block]:
    yield from sections.opening(comparison, "terminals", "measurement", len(comparison["metrics"]))
    yield from _regressions(comparison)
    yield from (_finding(comparison, index) for index in _non_baselines(comparison))
    yield from _overview(comparison)
    yield from _glance(comparison)
    yield from _spreads(comparison)
    yield from sections.win_tally(
        comparison,
        {"alone": "First alone", "clear": "Of those, clear", "shared": "First in a tie"},
        "How often each has the best median. A win is clear if its interval overlaps no other. "
        "The measurements are neither independent nor equally important, so this names no "
        "fastest terminal.",
    )
    yield from _claims(comparison["metrics"])
    yield from sections.provenance(comparison, ("terminal", "timestamp"))


def _non_baselines(comparison: Json) -> list[int]:
    return [index for index in range(len(comparison["entries"])) if index != comparison["baseline"]]


def _ranked_metrics(comparison: Json) -> list[Json]:
    return [metric for metric in comparison["metrics"] if metric["ranked"]]


def _regressions(comparison: Json) -> Iterator[Paragraph]:
    if (threshold := comparison["threshold"]) is None:
        return
    if not comparison["regressions"]:
        yield Paragraph(f"Nothing got worse by more than {threshold:g}%.", "No regression.", "good")
    for found in comparison["regressions"]:
        who = ", ".join(sections.labels(comparison)[index] for index in found["entries"])
        text = f"In {who}, {found['name']} went from {number(found['before'])} to "
        text += number(found["after"])
        if found["worse_by_percent"] is not None:
            text += f": {number(found['worse_by_percent'])}% worse, past the {threshold:g}% allowed"
        if found["p_value"] is not None:
            text += f" (p = {found['p_value']:.2g})"
        yield Paragraph(f"{text}.", "Regression.", "bad")


def _finding(comparison: Json, index: int) -> Paragraph:
    outcomes: Counter[str] = Counter()
    unsampled = 0
    for metric in _ranked_metrics(comparison):
        own, base = (metric["values"][each] for each in (index, comparison["baseline"]))
        unsampled += own["within_noise"] is None
        if own["rank"] == base["rank"]:
            outcomes["equal"] += 1
        elif own["within_noise"]:
            outcomes["within noise"] += 1
        else:
            outcomes["better" if own["rank"] < base["rank"] else "worse"] += 1
    names = ("better", "worse", "within noise", "equal")
    text = ", ".join(f"{name} in {outcomes[name]}" for name in names if outcomes[name])
    text = f"{text or 'nothing is ranked'}."
    if unsampled:
        text += (
            f" Noise cannot be judged for {count(unsampled, 'measurement')} without samples: "
            "run with --keep-samples."
        )
    lead = f"{sections.labels(comparison)[index]} against {sections.baseline(comparison)}:"
    return Paragraph(text, lead, "even")


def _overview(comparison: Json) -> Iterator[Block]:
    labels, others = sections.labels(comparison), _non_baselines(comparison)
    marks, rows = [], []
    for metric in _ranked_metrics(comparison):
        cells = [_relative(metric["values"][index]) for index in others]
        rows.append([metric["name"], *cells])
        marks += [
            charts.Mark(
                labels[index],
                index,
                metric["values"][index]["advantage"],
                cell.text,
                cell.note,
                group=metric["name"],
                is_faint=bool(cell.note),
            )
            for index, cell in zip(others, cells, strict=True)
        ]
    if not rows:
        return
    yield Heading(f"Relative to {sections.baseline(comparison)}")
    yield Paragraph(
        "The ratio of the medians, turned so that better always means better. A difference is "
        "within noise if the two 95% intervals overlap."
    )
    axis = charts.ratio_axis([mark.value for mark in marks if mark.value])
    table = Table(("Measurement", *(labels[index] for index in others)), rows)
    yield Chart(partial(charts.bars, marks, axis), [table])


def _relative(value: Json) -> Cell:
    ratio = value["advantage"]
    if ratio is None or ratio == 1:
        return Cell("equal" if ratio else NOTHING)
    times = max(ratio, 1 / ratio)
    text = f"{times:.2f}" if 1.005 <= times < 10 else number(times)
    noise = "within noise" if value["within_noise"] else ""
    return Cell(f"{text}\N{MULTIPLICATION SIGN} {'better' if ratio > 1 else 'worse'}", noise)


def _better(metric: Json) -> str:
    return metric["direction"].removesuffix("-is-better") if metric["ranked"] else "not ranked"


def _glance(comparison: Json) -> Iterator[Block]:
    yield Heading("Results at a glance")
    yield Paragraph("Medians, with the best in bold. Exact ties share a rank.")
    rows = [
        [
            metric["name"],
            _better(metric),
            *(sections.ranked(number(own["median"]), own["rank"]) for own in metric["values"]),
        ]
        for metric in comparison["metrics"]
    ]
    yield Table(("Measurement", "Better", *sections.labels(comparison)), rows, 2)


def _spreads(comparison: Json) -> Iterator[Block]:
    labels = sections.labels(comparison)
    panels, rows = [], []
    for metric in comparison["metrics"]:
        marks = [_spread(labels[index], index, own) for index, own in enumerate(metric["values"])]
        top = max(
            max(own["median"], *(own["interval"] or [own["p95"]])) for own in metric["values"]
        )
        better = f"{_better(metric)} is better" if metric["ranked"] else _better(metric)
        caption = f"{better} · {metric['classification']}"
        panels.append(charts.Panel(metric["name"], caption, marks, charts.linear_axis(top, number)))
        rows.append([metric["name"], *(mark.note for mark in marks)])
    yield Heading("Each measurement")
    yield Paragraph(
        "The bootstrap 95% interval of each median, where its report kept the samples. Otherwise "
        "the stretch from the median to p95, which is a spread and no confidence interval."
    )
    yield Chart(partial(charts.panels, panels), [Table(("Measurement", *labels), rows)])


def _spread(label: str, index: int, own: Json) -> charts.Mark:
    interval = own["interval"]
    return charts.Mark(
        label,
        index,
        own["median"],
        number(own["median"]),
        " to ".join(map(number, interval)) if interval else f"p95 {number(own['p95'])}",
        interval=interval or (own["median"], own["p95"]),
        is_dashed=not interval,
    )


def _claims(metrics: list[Json]) -> Iterator[Block]:
    rows = dict.fromkeys(
        (
            metric["metric"],
            f"{metric['classification']}: {metric['observed_boundary']}",
            "; ".join(metric["excluded_claims"]),
            " ".join(metric["limitations"]),
        )
        for metric in metrics
    )
    yield Heading("What these numbers do not show")
    yield Table(("Metric", "Observed", "Says nothing of", "Limitations"), [*rows], 4)
