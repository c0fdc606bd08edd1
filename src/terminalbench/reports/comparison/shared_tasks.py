"""This module narrows agent reports to the tasks that they can be compared on."""

from collections.abc import Sequence

from terminalbench.core.json_type import Json
from terminalbench.reports.agent.figures import figures, tally, tasks_by_id
from terminalbench.reports.agent.gate import is_edited
from terminalbench.reports.comparison.entries import LabelledReport

REASONS = ("edited", "added", "removed", "no verdict")


def left_out(entries: Sequence[LabelledReport], base: int, *, is_judged: bool) -> dict[str, str]:
    """Give the reason for each task that cannot be compared, by its id.

    A run that `is_judged` keeps the tasks on which only it has no verdict. Otherwise it could
    pass by breaking them.
    """
    by_id = [tasks_by_id(entry.report) for entry in entries]

    def reason(name: str) -> str | None:
        if not (own := by_id[base].get(name)):
            return "added"
        if not all(name in tasks for tasks in by_id):
            return "removed"
        versions = [tasks[name] for tasks in by_id]
        if any(is_edited(own, other) for other in versions):
            return "edited"
        measured = [own] if is_judged else versions
        return None if all(tally(task)[1] for task in measured) else "no verdict"

    names = sorted({name for tasks in by_id for name in tasks})
    return {name: why for name in names if (why := reason(name))}


def narrowed(entry: LabelledReport, unwanted: dict[str, str]) -> LabelledReport:
    tasks = [task for task in entry.report["tasks"] if task["id"] not in unwanted]
    result = entry.report["results"][0] | {"figures": figures(tasks)}
    return entry._replace(report=entry.report | {"tasks": tasks, "results": [result]})


def by_reason(reasons: dict[str, str]) -> Json:
    return {why: [name for name in reasons if reasons[name] == why] for why in REASONS}
