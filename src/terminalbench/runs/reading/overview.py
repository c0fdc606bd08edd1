"""A run's score, and a line for each of its trials."""

from collections import Counter

from terminalbench.reports.agent.estimates import interval_across_tasks
from terminalbench.runs.records import Json, Row
from terminalbench.runs.store import RunStore
from terminalbench.runs.tally import Tally


def outcome(row: Row) -> str:
    return {True: "pass", False: "fail", None: "error"}[row.correct]


def reasons(row: Row) -> list[str]:
    """Why it did not pass, or should be looked at."""
    parts = []
    if row.stop_reason != "completed" and not (row.stop_reason == "error" and row.fault):
        parts.append(f"agent stopped: {row.stop_reason}")
    if row.metrics["oom_kills"]:
        parts.append("ran out of memory")
    if row.reason:
        parts.append(f"{row.fault.party} fault: {row.reason}" if row.fault else row.reason)
    return parts + [f"flagged: {flag.message}" for flag in row.flags[:2]]


def seconds(row: Row) -> float:
    return float(sum(row.metrics["seconds"].values()))


def overview(store: RunStore) -> Json:
    rows, plan = list(store.rows.values()), store.plan
    tally = Tally.of(rows, store.total)
    passes = Counter(row.task_id for row in rows if row.correct)
    verdicts = Counter(row.task_id for row in rows if row.correct is not None)
    by_task = [(passes[task], count) for task, count in verdicts.items()]
    return {
        "id": store.directory.absolute().name,
        "dataset": plan.dataset["name"],
        "agent": plan.agent["name"],
        "model": plan.model and plan.model["name"],
        "created": plan.created,
        "tasks": len(plan.tasks),
        "k": plan.k,
        **{name: getattr(tally, name) for name in ("total", "finished", "evaluated", "passed")},
        "accuracy": tally.accuracy,
        "accuracy_all": tally.accuracy_all,
        "interval": interval_across_tasks(by_task) if by_task else None,
        "cost_usd": store.spent,
        "seconds": sum(map(seconds, rows)),
        "faults": Counter(row.fault.party.value for row in rows if row.fault),
        "flagged": sum(bool(row.flags) for row in rows),
    }
