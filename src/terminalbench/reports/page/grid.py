"""Every attempt at every task, for each run."""

from collections.abc import Sequence

from terminalbench.reports.page.markup import Markup, colour, tag

Verdicts = list[bool | None]

_MAX_SQUARES = 10
_TASKS_IN_A_TABLE = 30
_KINDS = {True: "pass", False: "fail", None: "none"}


def score(verdicts: Verdicts) -> str:
    missing = verdicts.count(None)
    if missing == len(verdicts):
        return "no verdict"
    text = f"{verdicts.count(True)}/{len(verdicts) - missing}"
    return f"{text}, {missing} without verdict" if missing else text


def task_grid(labels: Sequence[str], tasks: Sequence[tuple[str, list[Verdicts]]]) -> Markup:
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
