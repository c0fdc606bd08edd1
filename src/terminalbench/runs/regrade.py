"""This applies corrected tests to the files that agents left, with no model call."""

from dataclasses import dataclass

from terminalbench.core.aio import for_each
from terminalbench.core.errors import Party, UsageError
from terminalbench.runs.config import RunConfig
from terminalbench.runs.executors import local_concurrency
from terminalbench.runs.image_pins import ImagePins
from terminalbench.runs.plan import plan_task, regraded_plan
from terminalbench.runs.records import last_finished, write_result
from terminalbench.runs.replay import missing_from_copy, obstacle, replay
from terminalbench.runs.rows import Row
from terminalbench.runs.run import write_outputs
from terminalbench.runs.setup import TrialSetup, set_up_trials
from terminalbench.runs.store import RunStore
from terminalbench.tasks.load import TaskSet
from terminalbench.tasks.task import Task
from terminalbench.trial.snapshot import NotRestored


@dataclass(frozen=True)
class Regraded:
    """This is one attempt before and after it was graded again."""

    before: Row
    after: Row | None
    obstacle: str | None = None
    """Why the earlier verdict stands."""


async def regrade(store: RunStore, config: RunConfig, tasks: TaskSet) -> list[Regraded]:
    """Regrades each attempt whose task has changed since its verdict, or whose verifier failed."""
    by_id = {task.id: task for task in tasks.tasks}
    planned = {task.id: plan_task(task) for task in tasks.tasks}
    if moved := [t.id for t in store.plan.tasks if t.setup_digest != planned[t.id].setup_digest]:
        raise UsageError(
            f"The instruction or the environment has changed in {', '.join(moved)}. The agent "
            "worked on another task, so only a new run can score this one."
        )
    due = [row for row in store.rows.values() if _is_due(row, by_id[row.task_id])]
    results: list[Regraded] = []

    async def work(row: Row) -> None:
        results.append(await _regrade(setup, store, by_id[row.task_id], row))

    try:
        async with set_up_trials(config, tasks, store.directory) as setup:
            await ImagePins(setup, store).refuse_changes()
            store.redactor = setup.settings.redactor.keys_only
            store.save_plan(regraded_plan(store.plan, config, tasks, setup.settings.redactor))
            await for_each(due, work, local_concurrency(setup))
    finally:
        write_outputs(store)
    return sorted(results, key=lambda result: (result.before.task_id, result.before.attempt))


def _is_due(row: Row, task: Task) -> bool:
    if row.is_unfinished:
        return False  # The agent has yet to finish it.
    return row.task_digest != task.digest or bool(row.fault and row.fault.party is Party.VERIFIER)


async def _regrade(setup: TrialSetup, store: RunStore, task: Task, row: Row) -> Regraded:
    slot = (row.task_id, row.attempt)
    original = last_finished(store.tries(slot))
    assert original
    if reason := obstacle(task, original):
        return Regraded(row, None, reason)
    try:
        folder, graded = await replay(setup, task, original)
    except NotRestored as refusal:
        return Regraded(row, None, refusal.message)
    if graded.fault and graded.is_unfinished:
        return Regraded(row, None, graded.fault.message)
    # A pass without the processes is a pass, but a failure may be only for want of them.
    if not graded.correct and (reason := missing_from_copy(task, original)):
        return Regraded(row, None, reason)

    store.details_path(task.id).unlink(missing_ok=True)
    write_result(folder, graded, setup.settings.redactor)
    store.log("regraded", task=task.id, attempt=row.attempt, reward=graded.reward)
    return Regraded(row, store.refresh(slot))
