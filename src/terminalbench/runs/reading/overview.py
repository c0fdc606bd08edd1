"""This gives a run's score and totals, for the viewer and `tbench show`."""

from collections import Counter
from itertools import groupby
from pathlib import PurePath

from terminalbench.core.json_type import Json
from terminalbench.reports.agent.estimates import interval_across_tasks
from terminalbench.reports.agent.figures import Counts
from terminalbench.runs.store import RunStore

_SCORES = ("accuracy", "accuracy_all", "interval")


def overview(store: RunStore) -> Json:
    """A retry has no score."""
    plan = store.plan
    by_task, faults = [], Counter[str]()
    flagged, taken_over, taken = 0, 0, 0.0
    # Once, and keeping one task's at a time: there may be millions.
    for _, attempts in groupby(store.rows.values(), lambda row: row.task_id):
        rows = list(attempts)
        by_task.append(Counts.of(((row.correct, row.raw_reward) for row in rows), plan.k))
        faults.update(row.fault.party.value for row in rows if row.fault)
        flagged += sum(bool(row.flags) for row in rows)
        taken_over += sum(bool(row.origin) for row in rows)
        taken += sum(row.metrics.seconds.total for row in rows)
    tallies = [(counts.passed, counts.evaluated) for counts in by_task if counts.evaluated]
    counts = Counts.joined(by_task)._replace(total=store.total)
    facts = {
        "id": store.run_id,
        "uid": plan.uid,
        "dataset": plan.dataset["name"],
        "agent": plan.agent["name"],
        "model": plan.model and plan.model["name"],
        "created": plan.created,
        "tasks": len(plan.tasks),
        "k": plan.k,
        "finished": len(store.rows),
        **counts.to_json(),
        "raw_passed": counts.raw_passed,
        "evaluated_tasks": len(tallies),
        "interval": interval_across_tasks(tallies) if tallies else None,
        "cost_usd": store.spent,
        "seconds": taken,
        "faults": faults,
        "flagged": flagged,
        "taken_over": taken_over,
        "retry": plan.retry and _retried(plan.retry),
    }
    return facts | dict.fromkeys(_SCORES) if plan.retry else facts


def _retried(retry: Json) -> Json:
    """It names no folder, since a page may be sent to others."""
    place = {name: retry[name] for name in ("task", "attempt", "turn")}
    return {"id": PurePath(retry["run"]).name, **place}
