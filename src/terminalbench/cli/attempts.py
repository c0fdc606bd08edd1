"""Choosing one attempt of a stored run, from what was typed."""

from terminalbench.core.errors import UsageError, suggest
from terminalbench.runs.rows import Slot
from terminalbench.runs.store import RunStore


def choose_attempt(store: RunStore, task_id: str, number: int | None) -> Slot:
    """Without a number: the first that did not pass, else the first."""
    task_id = task_id.removesuffix("/")  # A shell completes the task's folder with one.
    known = [task.id for task in store.plan.tasks]
    if task_id not in known:
        hint = suggest(task_id, known) or f" `tbench show {store.directory}` lists some."
        raise UsageError(f"{store.directory}: has no task {task_id!r}.{hint}")
    slots = [(task_id, n) for n in range(1, store.plan.k + 1)]
    if number is None:
        failed = (slot for slot in slots if slot in store.rows and not store.rows[slot].correct)
        return next(failed, slots[0])
    if (task_id, number) not in slots:
        raise UsageError(f"--attempt {number}: must be from 1 to {store.plan.k} in this run.")
    return task_id, number
