"""This module draws the page's charts: dots, bars, scatter plots and the grid of attempts.

Labels and values are text beside the drawing, so that colour is never the only cue. Positions are
percentages, so that a chart fits any width.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

from terminalbench.reports.numbers import number, percent
from terminalbench.reports.page.html import Markup, colour, tag
from terminalbench.reports.values import shorten

_LABEL_HEIGHT = 6
"""A point's label is this high, in percent of the plot's height."""
Verdicts = list[bool | None]
_MAX_SQUARES = 10
_TASKS_IN_A_TABLE = 30
_KINDS = {True: "pass", False: "fail", None: "none"}


class Axis(NamedTuple):
    """An axis maps values to positions, and has ticks at round numbers."""

    low: float
    high: float
    ticks: Sequence[tuple[float, str]]
    origin: float = 0
    """Where bars start, and the line that is drawn stronger."""
    is_logarithmic: bool = False

    def place(self, value: float) -> float:
        """Return a value's position, from 0 to 100."""
        scale = math.log if self.is_logarithmic else float
        low, high = scale(self.low), scale(self.high)
        return round(min(1, max(0, (scale(value) - low) / (high - low))) * 100, 2)


SHARES = Axis(0, 1, [(quarter / 4, f"{quarter * 25}%") for quarter in range(5)])


def linear_axis(top: float, show: Callable[[float], str]) -> Axis:
    """Make an axis that starts at zero, so that lengths are to scale."""
    step = _round_up(top / 4) if top > 1e-300 else 1
    steps = max(1, math.ceil(top / step))
    return Axis(0, steps * step, [(n * step, show(n * step)) for n in range(steps + 1)])


def counting_axis(top: int) -> Axis:
    return linear_axis(max(top, 4), number)


def difference_axis(shares: Sequence[float]) -> Axis:
    """Make an axis in percentage points that reaches as far to each side of zero."""
    step = _round_up(max(0.01, *map(abs, shares)) / 2)
    ticks = [(n * step, f"{n * step * 100:+g}" if n else "0") for n in range(-2, 3)]
    return Axis(-2 * step, 2 * step, ticks)


def ratio_axis(ratios: Sequence[float]) -> Axis:
    """Make a logarithmic axis, so that twice as good is as far as half as good."""
    widest = min(1e100, max([1.0, *(max(ratio, 1 / ratio) for ratio in ratios)]))
    step = next((s for s in (1.1, 1.25, 1.5) if widest <= s * s), None) or _round_up(widest**0.5)
    times = f"{step:g}\N{MULTIPLICATION SIGN}"
    ticks = [(1 / step, f"{times} worse"), (1, "equal"), (step, f"{times} better")]
    return Axis(step**-2, step**2, ticks, origin=1, is_logarithmic=True)


def spending_axis(amounts: Sequence[float], show: Callable[[float], str]) -> Axis:
    """Make an axis for cost or time. It is logarithmic if the small amounts would else merge."""
    least, most = min(amounts), max(amounts)
    if not (least > 0 and 20 < most / least < 1e6):
        return linear_axis(most * 1.05, show)
    powers = range(math.floor(math.log10(least)), math.ceil(math.log10(most)) + 1)
    ticks = [(10.0**power, show(10.0**power)) for power in powers]
    return Axis(ticks[0][0], ticks[-1][0], ticks, ticks[0][0], is_logarithmic=True)


def _round_up(value: float) -> float:
    power = 10.0 ** math.floor(math.log10(value))
    return next(factor * power for factor in (1, 2, 3, 5, 10) if factor * power >= value * 0.999999)


class Mark(NamedTuple):
    """A mark is one row of a chart: a dot or a bar, with its label and its value."""

    label: str
    series: int
    value: float | None
    text: str
    note: str = ""
    interval: Sequence[float] = ()
    group: str = ""
    is_faint: bool = False
    is_dashed: bool = False


class Panel(NamedTuple):
    """A panel is a small dot chart with a title and an axis of its own."""

    title: str
    caption: str
    marks: Sequence[Mark]
    axis: Axis


def dots(marks: Sequence[Mark], axis: Axis) -> Markup:
    return tag("figure", _rows(marks, axis, _dot), class_="wide")


def bars(marks: Sequence[Mark], axis: Axis) -> Markup:
    return tag("figure", _rows(marks, axis, _bar), class_="wide")


def panels(each: Sequence[Panel]) -> Markup:
    figures = (
        tag("figure", caption(title, words), _rows(marks, axis, _dot))
        for title, words, marks, axis in each
    )
    return tag("div", figures, class_="panels")


def caption(title: str, words: str) -> Markup:
    return tag("figcaption", tag("strong", title), " ", tag("small", words))


def grid_lines(axis: Axis) -> Iterator[Markup]:
    for value, _ in axis.ticks:
        x, kind = f"{axis.place(value)}%", "origin" if value == axis.origin else "tick"
        yield tag("line", x1=x, x2=x, y1=0, y2="100%", class_=kind)


def scale(axis: Axis) -> Markup:
    labels = (tag("text", text, x=f"{axis.place(value)}%", y=14) for value, text in axis.ticks)
    return tag("svg", labels, class_="scale", aria_hidden="true")


def _rows(
    marks: Sequence[Mark], axis: Axis, shape: Callable[[Mark, float, Axis], Iterator[Markup]]
) -> Markup:
    cells = []
    for group, members in groupby(marks, lambda mark: mark.group):
        own = [*members]
        if group:
            cells.append(tag("div", group, class_="group", style=f"--rows:{len(own)}"))
        for mark in own:
            drawn = () if mark.value is None else shape(mark, axis.place(mark.value), axis)
            kind = f"track {colour(mark.series)}{' faint' if mark.is_faint else ''}"
            cells += [
                tag("div", mark.label, class_="label"),
                tag("svg", grid_lines(axis), drawn, class_=kind, aria_hidden="true"),
                tag("div", mark.text, " ", tag("small", mark.note), class_="value"),
            ]
    return tag("div", cells, scale(axis), class_="rows grouped" if marks[0].group else "rows")


def _dot(mark: Mark, x: float, axis: Axis) -> Iterator[Markup]:
    if mark.interval:
        low, high = (f"{axis.place(bound)}%" for bound in mark.interval)
        kind = "whisker" if mark.is_dashed else "interval"
        yield tag("line", x1=low, x2=high, y1="50%", y2="50%", class_=kind)
    yield tag("circle", cx=f"{x}%", cy="50%", r=4.5)


def _bar(_: Mark, x: float, axis: Axis) -> Iterator[Markup]:
    origin = axis.place(axis.origin)
    yield tag(
        "rect", x=f"{min(x, origin)}%", width=f"{abs(x - origin):.2f}%", y="22%", height="56%"
    )


class ScatterPoint(NamedTuple):
    """A point places one run by its accuracy and by what it spent on a trial."""

    label: str
    series: int
    spent: float
    accuracy: float
    interval: Sequence[float]


class ScatterPlot(NamedTuple):
    """A scatter plot shows accuracy against cost or time."""

    title: str
    points: Sequence[ScatterPoint]
    show: Callable[[float], str]


def plots(each: Sequence[ScatterPlot]) -> Markup:
    return tag("div", map(_plot, each), class_="panels")


def frontier(points: Sequence[ScatterPoint]) -> list[ScatterPoint]:
    """Return the Pareto frontier, from the cheapest point up."""
    best: list[ScatterPoint] = []
    for point in sorted(points, key=lambda point: (point.spent, -point.accuracy)):
        if not best or point.accuracy > best[-1].accuracy:
            best.append(point)
    return best


def _plot(plot: ScatterPlot) -> Markup:
    axis = spending_axis([point.spent for point in plot.points], plot.show)
    drawn = [*grid_lines(axis)]
    for share, text in SHARES.ticks:
        y = _y(share)
        drawn.append(tag("line", x1=0, x2="100%", y1=y, y2=y, class_="tick" if share else "origin"))
        drawn.append(tag("text", text, x=-8, y=y, class_="share"))
    best = [(f"{axis.place(point.spent)}%", _y(point.accuracy)) for point in frontier(plot.points)]
    for (x1, y1), (x2, y2) in pairwise(best):
        drawn.append(tag("line", x1=x1, y1=y1, x2=x2, y2=y2, class_="frontier"))
    said = "; ".join(
        f"{point.label}: {percent(point.accuracy)} for {plot.show(point.spent)}"
        for point in plot.points
    )
    notes = ["the dashed line joins the best for the least"] if len(best) > 1 else []
    if axis.is_logarithmic:
        notes.append("log scale")
    words = " · ".join(notes)
    picture = tag("svg", drawn, _points(plot, axis), class_="field", role="img", aria_label=said)
    return tag(
        "figure", caption(plot.title, words), tag("div", picture, scale(axis), class_="scatter")
    )


def _points(plot: ScatterPlot, axis: Axis) -> Iterator[Markup]:
    taken: list[tuple[float, float]] = []
    for point in sorted(plot.points, key=lambda point: -point.accuracy):
        x, wanted = axis.place(point.spent), 100 - SHARES.place(point.accuracy)
        near = [height for other, height in taken if abs(other - x) < 50]
        heights = sorted(range(99), key=lambda height: abs(height - wanted))
        free = (h for h in heights if all(abs(h - other) >= _LABEL_HEIGHT for other in near))
        taken.append((x, height := next(free, wanted)))
        low, high = map(_y, point.interval)
        side = {"dx": -10, "text_anchor": "end"} if x > 55 else {"dx": 10}
        yield tag(
            "g",
            tag("title", f"{point.label}: {percent(point.accuracy)}, {plot.show(point.spent)}"),
            tag("line", x1=f"{x}%", x2=f"{x}%", y1=low, y2=high, class_="interval"),
            tag("circle", cx=f"{x}%", cy=_y(point.accuracy), r=5.5),
            tag("text", shorten(point.label, 30), x=f"{x}%", y=f"{height:.1f}%", **side),
            class_=colour(point.series),
        )


def _y(share: float) -> str:
    return f"{100 - SHARES.place(share):.2f}%"


def score(verdicts: Verdicts) -> str:
    missing = verdicts.count(None)
    if missing == len(verdicts):
        return "no verdict"
    text = f"{verdicts.count(True)}/{len(verdicts) - missing}"
    return f"{text}, {missing} without verdict" if missing else text


def task_grid(labels: Sequence[str], tasks: Sequence[tuple[str, list[Verdicts]]]) -> Markup:
    """Draw every attempt at every task, for each run."""
    badges = [
        tag("span", str(index + 1), class_=f"badge {colour(index)}", title=label)
        for index, label in enumerate(labels)
    ]
    legend = [tag("span", badge, " ", label) for badge, label in zip(badges, labels, strict=True)]
    legend += [
        tag("span", _square(verdict), " ", words)
        for verdict, words in ((True, "pass"), (False, "fail"), (None, "no verdict"))
    ]
    head = tag("tr", tag("th", "Task", scope="col"), (tag("th", b, scope="col") for b in badges))
    rows = [tag("tr", tag("th", name, scope="row"), map(_cell, runs)) for name, runs in tasks]
    # Short tables that flow into columns, so that a wide screen shows a whole dataset.
    tables = (
        tag("table", tag("thead", head), tag("tbody", rows[start : start + _TASKS_IN_A_TABLE]))
        for start in range(0, len(rows), _TASKS_IN_A_TABLE)
    )
    return tag(
        "figure",
        tag("figcaption", legend, class_="legend"),
        tag("div", tables, class_="grid scrolls", tabindex=0),
    )


def _cell(verdicts: Verdicts) -> Markup:
    if len(verdicts) > _MAX_SQUARES:
        return tag("td", score(verdicts))
    words = score(verdicts)
    return tag("td", tag("span", map(_square, verdicts), role="img", aria_label=words, title=words))


def _square(verdict: bool | None) -> Markup:
    return tag("i", class_=_KINDS[verdict])
