"""This says what a run has yet to do, and what that cost when it was done before."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from statistics import fmean

from terminalbench.runs.launch import CheckedRun
from terminalbench.runs.regrade.awaiting import finished_try
from terminalbench.runs.regrade.choice import foreseen_work
from terminalbench.runs.run_controls import subject_of
from terminalbench.runs.scheduler import pending_slots
from terminalbench.runs.store import RunStore


def work_left(run: CheckedRun) -> dict[str, Counter[str]]:
    """Count, by task, the attempts to `take_over` and to `run`, and each `foreseen_work`."""
    counts = {task.id: run.takeover.count(task.id) for task in run.plan.tasks}
    if run.earlier:
        pending = Counter(task_id for task_id, _ in pending_slots(run.earlier))
        for task in run.setup.tasks.tasks:
            due = filter(None, map(finished_try, run.earlier.awaiting(task.id)))
            counts[task.id] = Counter(foreseen_work(run.plan, task, one) for one in due)
            counts[task.id]["take_over"] = run.plan.k - pending[task.id]
    for count in counts.values():
        count["run"] = run.plan.k - count.total()
    return counts


def likely_cost(run: CheckedRun, work: dict[str, Counter[str]]) -> float | None:
    """Estimate the cost in dollars, from earlier runs of the same agent and model.

    It takes their mean at each task, or else their mean at the other tasks.
    """
    if not run.plan.model or not any(count["run"] for count in work.values()):
        return 0
    costs = defaultdict(list)
    for row in (row for store in _precedents(run) for row in store.rows.values()):
        if not row.is_unfinished and row.spent is not None:
            costs[row.task_id].append(row.spent)
    if not (means := {name: fmean(paid) for name, paid in costs.items()}):
        return None
    usual = fmean(means.values())
    return sum(count["run"] * means.get(name, usual) for name, count in work.items())


def _precedents(run: CheckedRun) -> Iterator[RunStore]:
    yield from filter(None, [run.earlier])
    for source in run.sources:
        if subject_of(source.plan) == subject_of(run.plan):
            yield RunStore.open(source.directory)
