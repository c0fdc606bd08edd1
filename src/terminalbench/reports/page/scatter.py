"""Accuracy against what it took."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from terminalbench.reports.numbers import percent
from terminalbench.reports.page.axes import SHARES, Axis, spending_axis
from terminalbench.reports.page.charts import caption, grid_lines, scale
from terminalbench.reports.page.markup import Markup, colour, tag
from terminalbench.reports.values import shorten

_LABEL_HEIGHT = 6
"""In percent of the plot's height."""


class Spot(NamedTuple):
    label: str
    series: int
    spent: float
    accuracy: float
    interval: Sequence[float]


class Plot(NamedTuple):
    title: str
    spots: Sequence[Spot]
    show: Callable[[float], str]


def plots(each: Sequence[Plot]) -> Markup:
    return tag("div", map(_plot, each), class_="panels")


def frontier(spots: Sequence[Spot]) -> list[Spot]:
    """Those that no other beats for as little, from the cheapest up."""
    best: list[Spot] = []
    for spot in sorted(spots, key=lambda spot: (spot.spent, -spot.accuracy)):
        if not best or spot.accuracy > best[-1].accuracy:
            best.append(spot)
    return best


def _plot(plot: Plot) -> Markup:
    axis = spending_axis([spot.spent for spot in plot.spots], plot.show)
    drawn = [*grid_lines(axis)]
    for share, text in SHARES.ticks:
        y = _y(share)
        drawn.append(tag("line", x1=0, x2="100%", y1=y, y2=y, class_="tick" if share else "origin"))
        drawn.append(tag("text", text, x=-8, y=y, class_="share"))
    best = [(f"{axis.place(spot.spent)}%", _y(spot.accuracy)) for spot in frontier(plot.spots)]
    for (x1, y1), (x2, y2) in pairwise(best):
        drawn.append(tag("line", x1=x1, y1=y1, x2=x2, y2=y2, class_="frontier"))
    said = "; ".join(
        f"{spot.label}: {percent(spot.accuracy)} for {plot.show(spot.spent)}" for spot in plot.spots
    )
    words = "the dashed line joins the best for the least" if len(best) > 1 else ""
    words = " · ".join(filter(None, (words, "log scale" * axis.is_logarithmic)))
    picture = tag("svg", drawn, _spots(plot, axis), class_="field", role="img", aria_label=said)
    return tag(
        "figure", caption(plot.title, words), tag("div", picture, scale(axis), class_="scatter")
    )


def _spots(plot: Plot, axis: Axis) -> Iterator[Markup]:
    taken: list[tuple[float, float]] = []
    for spot in sorted(plot.spots, key=lambda spot: -spot.accuracy):
        x, wanted = axis.place(spot.spent), 100 - SHARES.place(spot.accuracy)
        near = [height for other, height in taken if abs(other - x) < 50]
        heights = sorted(range(99), key=lambda height: abs(height - wanted))
        free = (h for h in heights if all(abs(h - other) >= _LABEL_HEIGHT for other in near))
        taken.append((x, height := next(free, wanted)))
        low, high = map(_y, spot.interval)
        side = {"dx": -10, "text_anchor": "end"} if x > 55 else {"dx": 10}
        yield tag(
            "g",
            tag("title", f"{spot.label}: {percent(spot.accuracy)}, {plot.show(spot.spent)}"),
            tag("line", x1=f"{x}%", x2=f"{x}%", y1=low, y2=high, class_="interval"),
            tag("circle", cx=f"{x}%", cy=_y(spot.accuracy), r=5.5),
            tag("text", shorten(spot.label, 30), x=f"{x}%", y=f"{height:.1f}%", **side),
            class_=colour(spot.series),
        )


def _y(share: float) -> str:
    return f"{100 - SHARES.place(share):.2f}%"
