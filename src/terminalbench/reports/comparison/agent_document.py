"""This module lays out a comparison of agent runs as a document: findings, charts and tasks."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import compress

from terminalbench.core.json_type import Json
from terminalbench.reports.comparison import sections
from terminalbench.reports.comparison.agents import pass_rate
from terminalbench.reports.decision import quote, some
from terminalbench.reports.document import Block, Bullets, Cell, Chart, Heading, Paragraph, Table
from terminalbench.reports.numbers import (
    NOTHING,
    count,
    dollars,
    duration,
    percent,
    percent_range,
    points,
)
from terminalbench.reports.page import charts

_MAX_TASKS = 600
_MAX_FLIPS = 60
_DIGEST = re.compile(r"\b([0-9a-f]{12})[0-9a-f]{52}\b")


def blocks(comparison: Json) -> Iterator[Block]:
    yield from sections.opening(comparison, "runs", "task", len(comparison["tasks"]))
    yield from _findings(comparison)
    yield from _unlike(comparison)
    yield from _overview(comparison)
    yield from _glance(comparison["entries"])
    yield from _accuracy(comparison["entries"])
    yield from _spending(comparison["entries"])
    yield from _categories(comparison["entries"])
    yield from sections.win_tally(
        comparison,
        {"alone": "First alone", "shared": "First in a tie"},
        "The tasks on which each run has the highest pass rate, of those that some run passed "
        "and every run has a verdict on.",
    )
    yield from _flips(comparison)
    yield from _grid(comparison)
    yield Heading("What these numbers do not show")
    yield Bullets(comparison["excluded_claims"])
    yield Paragraph(" ".join(comparison["limitations"]))
    yield from sections.provenance(
        comparison, ("agent", "model", "dataset", "harness", "timestamp")
    )


def _unlike(comparison: Json) -> Iterator[Block]:
    settings = {one["key"]: one for one in (*comparison["varied"], *comparison["parameters"])}
    rows = [[key, *map(_setting, one["values"])] for key, one in settings.items() if _differs(one)]
    if rows:
        yield Heading("What differed")
        yield Table(("Setting", *sections.labels(comparison)), rows, len(rows[0]))


def _differs(setting: Json) -> bool:
    return any(value != setting["values"][0] for value in setting["values"])


def _setting(value: object) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return "the default" if value is None else _DIGEST.sub(r"\1", quote(value))


def _overview(comparison: Json) -> Iterator[Block]:
    labels = sections.labels(comparison)
    marks, rows = [], []
    for difference in comparison["differences"]:
        index, plain, strict = (difference[n] for n in ("entry", "accuracy", "accuracy_all"))
        kinds = {
            "": plain,
            ", errors as failures": strict != plain and strict,
            ", mean reward": difference["reward"],
        }
        for label, paired in ((labels[index] + kind, one) for kind, one in kinds.items() if one):
            gap, interval = (
                points(paired["difference"]),
                " to ".join(map(points, paired["interval"])),
            )
            is_noise, least = paired["within_noise"], paired["detectable"]
            marks.append(
                charts.Mark(
                    label,
                    index,
                    paired["difference"],
                    gap,
                    interval,
                    interval=paired["interval"],
                    is_faint=is_noise,
                )
            )
            rows.append(
                [
                    label,
                    Cell(gap, "within noise" if is_noise else "", not is_noise),
                    interval,
                    _p_value(paired).removeprefix("p ").removeprefix("= "),
                    f"{least * 100:.1f}" if least else "none",
                    str(paired["tasks"]),
                ]
            )
    yield Heading(f"Relative to {sections.baseline(comparison)}")
    text = (
        "The mean change in each task's pass rate, in points, with its 95% interval. "
        "A difference is within noise if its interval includes 0, which is when p is over 0.05."
    )
    if len(labels) > 2:
        text += " Each is for one pair: among many pairs, one in twenty misses by chance."
    yield Paragraph(text)
    bounds = [bound for mark in marks for bound in (mark.value, *mark.interval)]
    axis = charts.difference_axis([bound for bound in bounds if bound is not None])
    head = ("Run", "Difference", "95% interval", "p", "Smallest detectable gap", "Tasks")
    yield Chart(partial(charts.dots, marks, axis), [Table(head, rows)])


def _glance(entries: list[Json]) -> Iterator[Block]:
    def ranked(title: str, name: str, show: Callable[[float | None], str]) -> list[str | Cell]:
        return [
            title,
            *(sections.ranked(show(e["figures"][name]), e["ranks"][name]) for e in entries),
        ]

    def plain(title: str, show: Callable[[Json], str]) -> list[str | Cell]:
        return [title, *(show(entry["figures"]) for entry in entries)]

    rows = [
        ranked("Accuracy, of evaluated trials", "accuracy", percent),
        ranked("Accuracy, of all trials", "accuracy_all", percent),
        plain("Passed / evaluated / all", "{passed} / {evaluated} / {total}".format_map),
    ]
    if (k := min(len(entry["figures"]["pass_k"]) for entry in entries)) > 1:
        at_k = [entry["figures"]["pass_k"][k - 1] for entry in entries]
        for name, title in (("any", "pass@{k}: any of {k} passes"), ("all", "pass^{k}: all pass")):
            rows.append([title.format_map(at_k[0]), *(percent(own[name]) for own in at_k)])
    rows += [
        ranked("Cost per pass", "cost_usd_per_pass", dollars),
        plain("Cost in all", lambda figures: dollars(figures["cost_usd"])),
        ranked("Time per pass", "seconds_per_pass", duration),
    ]
    yield Heading("Results at a glance")
    yield Paragraph("The best is in bold. Exact ties share a rank, and a rank ignores noise.")
    yield Table(("Figure", *(entry["label"] for entry in entries)), rows)


def _accuracy(entries: list[Json]) -> Iterator[Block]:
    panels = []
    for name, title, caption in (
        ("across_tasks", "Across tasks", "other tasks like these"),
        ("across_reruns", "Across re-runs", "these same tasks, in the long run"),
    ):
        marks = [
            charts.Mark(
                entry["label"],
                index,
                entry["figures"]["accuracy"],
                percent(entry["figures"]["accuracy"]),
                percent_range(entry["figures"][name]),
                interval=entry["figures"][name] or (),
            )
            for index, entry in enumerate(entries)
        ]
        if any(mark.interval for mark in marks):
            panels.append(charts.Panel(title, caption, marks, charts.SHARES))
    if not panels:
        return
    yield Heading("Accuracy, with 95% intervals")
    yield Paragraph(
        "Across tasks: the accuracy to expect on other tasks like these. Across re-runs: the "
        "long-run accuracy on these same tasks, which needs two attempts at each. Two runs may "
        "differ though these overlap; the paired difference decides."
    )
    rows = [
        [marks[0].label, marks[0].text, *(mark.note for mark in marks)]
        for marks in zip(*(panel.marks for panel in panels), strict=True)
    ]
    table = Table(("Run", "Accuracy", *(panel.title for panel in panels)), rows)
    yield Chart(partial(charts.panels, panels), [table])


def _spending(entries: list[Json]) -> Iterator[Block]:
    plots, notes = [], []
    for name, noun, show in (("cost_usd", "cost", dollars), ("seconds", "time", duration)):
        plotted, missing = [], []
        for index, entry in enumerate(entries):
            figures = entry["figures"]
            if figures[name] is None or figures["accuracy"] is None:
                missing.append(entry["label"])
            else:
                each, interval = figures[name] / figures["total"], figures["across_tasks"]
                plotted.append(
                    charts.ScatterPoint(entry["label"], index, each, figures["accuracy"], interval)
                )
        if any(point.spent for point in plotted):
            plots.append(charts.ScatterPlot(f"Accuracy against {noun} per trial", plotted, show))
        elif plotted:
            notes.append(f"No {noun} was recorded above zero.")
        if missing:
            notes.append(f"The {noun} or the accuracy is unknown for {', '.join(missing)}.")
    rows = [
        [
            entry["label"],
            percent(own["accuracy"]),
            *(
                NOTHING if own[name] is None else show(own[name] / own["total"])
                for name, show in (("cost_usd", dollars), ("seconds", duration))
            ),
        ]
        for entry in entries
        for own in [entry["figures"]]
    ]
    yield Heading("Accuracy against cost")
    yield Paragraph(" ".join(["The mean of all trials, whether they passed or not.", *notes]))
    table = Table(("Run", "Accuracy", "Cost per trial", "Time per trial"), rows)
    yield Chart(partial(charts.plots, plots), [table])


def _categories(entries: list[Json]) -> Iterator[Block]:
    tables = [{own["category"]: own for own in e["figures"]["categories"]} for e in entries]
    names = [name for name in tables[0] if all(name in table for table in tables)]
    if not any(names):
        return

    def cell(own: Json) -> Cell:
        return Cell(percent(own["accuracy"]), f"{own['passed']}/{own['evaluated']}")

    rows = [
        [name or "(none)", str(tables[0][name]["tasks"]), *(cell(table[name]) for table in tables)]
        for name in names
    ]
    yield Heading("By category")
    yield Table(("Category", "Tasks", *(entry["label"] for entry in entries)), rows)


def _findings(comparison: Json) -> Iterator[Paragraph]:
    yield from _regressions(comparison)
    for difference in comparison["differences"]:
        yield _verdict(comparison, difference)
    for setting in comparison["varied"]:
        if doubt := _without_effect(setting, sections.labels(comparison)):
            yield Paragraph(doubt, f"{setting['key']}:", "caution")
    for entry in comparison["entries"]:
        if caveats := [*_caveats(entry)]:
            yield Paragraph(" ".join(caveats), f"{entry['label']}:", "caution")


def _regressions(comparison: Json) -> Iterator[Paragraph]:
    if (threshold := comparison["threshold"]) is None:
        return
    if not comparison["regressions"]:
        beyond = " and beyond noise" if comparison["beyond_noise"] else ""
        text = f"No accuracy fell by more than {threshold:g} points{beyond}."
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
    unlike = "".join(_unlike_pair(comparison, difference["entry"]))
    if not paired:
        text = f"No task has a verdict in both.{unlike}"
        return Paragraph(text, f"{label} against {base}:", "caution")
    text = (
        f"{_gap(paired)}, paired over {count(paired['tasks'], 'task')}: "
        f"{difference['better']:,} better and {difference['worse']:,} worse.{unlike}"
    )
    if strict != paired:
        noise = ", within noise" if strict["within_noise"] else ""
        text += f" With errors counted as failures: {_gap(strict)}{noise}."
    if reward := difference["reward"]:
        noise = "within" if reward["within_noise"] else "beyond"
        text += f" Mean reward: {_gap(reward)}, {noise} noise."
    if paired["within_noise"]:
        if least := paired["detectable"]:
            gap = f"{least * 100:.1f} points"
            text += f" The smallest gap that these runs would reliably detect is {gap}."
        else:
            text += " These are too few tasks to detect any gap reliably."
        return Paragraph(text, f"{label} is within noise of {base}.", "even")
    if paired["difference"] > 0:
        return Paragraph(text, f"{label} is ahead of {base}.", "good")
    return Paragraph(text, f"{label} is behind {base}.", "bad")


def _gap(paired: Json) -> str:
    low, high = map(points, paired["interval"])
    return (
        f"{points(paired['difference'])} points (95% interval {low} to {high}, {_p_value(paired)})"
    )


def _p_value(paired: Json) -> str:
    return "p < 0.001" if paired["p_value"] < 0.001 else f"p = {paired['p_value']:.3f}"


def _unlike_pair(comparison: Json, index: int) -> Iterator[str]:
    """Name all that differs between one run and the baseline, beside its agent and model."""
    named = {one["key"] for one in comparison["varied"]}
    others = [one for one in comparison["parameters"] if one["key"] not in named]
    for lead, settings in (("Varied", comparison["varied"]), ("Agent parameters differ", others)):
        said = []
        for one in settings:
            now, was = (one["values"][side] for side in (index, comparison["baseline"]))
            if now != was:
                said.append(f"{one['key']} is {_setting(now)}, against {_setting(was)}")
            elif one.get("tasks_changed") and not _differs(one):
                said.append(f"{one['key']} differs on {count(one['tasks_changed'], 'task')}")
        if said:
            yield f" {lead}: {'; '.join(said)}."


def _without_effect(setting: Json, labels: list[str]) -> str | None:
    if lacking := [*compress(labels, setting["not_enforced"])]:
        return f"The limit was not enforced as declared in {', '.join(lacking)}."
    if setting["tasks_changed"]:
        return None
    if not _differs(setting):
        return "It was allowed to differ, but is the same in every run."
    return (
        "It differs, but changed no task's conditions." if setting["tasks_changed"] == 0 else None
    )


def _caveats(entry: Json) -> Iterator[str]:
    figures = entry["figures"]
    if figures["errors"]:
        unfinished = f", {entry['unfinished']:,} of them unfinished" if entry["unfinished"] else ""
        total = count(figures["total"], "trial")
        yield f"No verdict on {figures['errors']:,} of {total}{unfinished}."
    if flagged := entry["flagged_passes"]:
        yield f"Flags stand against {count(flagged, 'passing trial')}; see the run's summary."
    if entry["declared"]:
        yield f"Declared at import, and never recorded: {', '.join(entry['declared'])}."


def _flips(comparison: Json) -> Iterator[Block]:
    rows = [
        [
            sections.labels(comparison)[difference["entry"]],
            f"{name} {len(difference[name]):,}",
            some(difference[name], _MAX_FLIPS),
        ]
        for difference in comparison["differences"]
        for name in ("gained", "lost")
        if difference[name]
    ]
    base = sections.baseline(comparison)
    yield Heading("Tasks that flipped")
    if rows:
        yield Paragraph(f"Gained: passed at least once, and never by {base}. Lost: the reverse.")
        yield Table(("Run", "Change", "Tasks"), rows, 3)
    else:
        yield Paragraph(f"None: no run passed a task that {base} always failed, nor the reverse.")


def _grid(comparison: Json) -> Iterator[Block]:
    labels = sections.labels(comparison)
    tasks = sorted(comparison["tasks"], key=_grid_order)
    differing = [task for task in tasks if len({*map(pass_rate, task["verdicts"])}) > 1]
    text = f"The runs differ on {len(differing):,} of {count(len(tasks), 'task')}."
    if len(tasks) > _MAX_TASKS:
        text += f" At most {_MAX_TASKS} are shown, and --format json has them all."
    yield Heading("Task by task")
    yield Paragraph(text)
    shown = [(task["id"], task["verdicts"]) for task in tasks[:_MAX_TASKS]]
    rows = [[task["id"], *map(charts.score, task["verdicts"])] for task in differing[:_MAX_TASKS]]
    instead = [Table(("Task", *labels), rows)] if rows else []
    yield Chart(partial(charts.task_grid, labels, shown), instead)


def _grid_order(task: Json) -> tuple[bool, float, float]:
    """Sort the widest disagreements first, then from easy to hard."""
    rates = [*map(pass_rate, task["verdicts"])]
    numbers = [rate for rate in rates if rate is not None] or [0]
    return len(set(rates)) == 1, min(numbers) - max(numbers), -sum(numbers)
