"""Charts with a row for each mark. Labels and values are text beside the drawing, so that colour
is never the only cue, and positions are percentages, so that a chart fits any width."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from terminalbench.reports.page.axes import Axis
from terminalbench.reports.page.markup import Markup, colour, tag


class Mark(NamedTuple):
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
            kind = f"track {colour(mark.series)}{' faint' * mark.is_faint}"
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
