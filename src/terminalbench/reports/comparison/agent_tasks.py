"""Agent runs task by task: what flipped, and the grid."""

from collections.abc import Iterator
from functools import partial

from terminalbench.reports.comparison import sections
from terminalbench.reports.comparison.agents import pass_rate
from terminalbench.reports.decision import some
from terminalbench.reports.document import Block, Chart, Heading, Paragraph, Table
from terminalbench.reports.numbers import count
from terminalbench.reports.page.grid import score, task_grid
from terminalbench.reports.values import Json

_MAX_TASKS = 600
_MAX_FLIPS = 60


def flips(comparison: Json) -> Iterator[Block]:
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


def grid(comparison: Json) -> Iterator[Block]:
    labels = sections.labels(comparison)
    tasks = sorted(comparison["tasks"], key=_interest)
    differing = [task for task in tasks if len({*map(pass_rate, task["verdicts"])}) > 1]
    text = f"The runs differ on {len(differing):,} of {count(len(tasks), 'task')}."
    if len(tasks) > _MAX_TASKS:
        text += f" At most {_MAX_TASKS} are shown, and --format json has them all."
    yield Heading("Task by task")
    yield Paragraph(text)
    shown = [(task["id"], task["verdicts"]) for task in tasks[:_MAX_TASKS]]
    rows = [[task["id"], *map(score, task["verdicts"])] for task in differing[:_MAX_TASKS]]
    instead = [Table(("Task", *labels), rows)] if rows else []
    yield Chart(partial(task_grid, labels, shown), instead)


def _interest(task: Json) -> tuple[bool, float, float]:
    """The widest disagreements first, then from easy to hard."""
    rates = [*map(pass_rate, task["verdicts"])]
    numbers = [rate for rate in rates if rate is not None] or [0]
    return len(set(rates)) == 1, min(numbers) - max(numbers), -sum(numbers)
