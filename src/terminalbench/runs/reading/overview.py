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
    if row.refused and not row.correct:
        parts.append(row.refused[0].advice.replace("The", "the", 1))
    if row.raw_reward and row.raw_reward != row.reward:
        parts.append(f"the raw reward was {row.raw_reward:g}")
    return parts + [f"flagged: {f.message}" for f in row.flags[:2] if f.message != row.reason]


def seconds(row: Row) -> float:
    return float(sum(row.metrics["seconds"].values()))


def run_id(store: RunStore) -> str:
    """Its folder's own name, also when it was named by a link or as `..`."""
    return store.directory.resolve().name


def overview(store: RunStore) -> Json:
    plan = store.plan
    passes, verdicts, faults = Counter[str](), Counter[str](), Counter[str]()
    flagged, taken = 0, 0.0
    for row in store.rows.values():  # Once, and without keeping them: there may be millions.
        if row.correct is not None:
            verdicts[row.task_id] += 1
            passes[row.task_id] += row.correct
        if row.fault:
            faults[row.fault.party.value] += 1
        flagged, taken = flagged + bool(row.flags), taken + seconds(row)
    tally = Tally(store.total, len(store.rows), verdicts.total(), passes.total())
    by_task = [(passes[task], count) for task, count in verdicts.items()]
    return {
        "id": run_id(store),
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
        "seconds": taken,
        "faults": faults,
        "flagged": flagged,
    }
