"""This applies corrected tests to the work of a run's agents, with no model call."""

from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from terminalbench.core.aio import Once, for_each
from terminalbench.core.errors import Party, UsageError
from terminalbench.runs.config import NO_KEY, RunConfig
from terminalbench.runs.executors import local_concurrency
from terminalbench.runs.image_pins import ImagePins
from terminalbench.runs.plan import PlannedTask, plan_task, regraded_plan
from terminalbench.runs.records import (
    Try,
    last_finished,
    repeat_verdict,
    write_result,
)
from terminalbench.runs.regrade.choice import NotRegraded, grade_again, withdrawn
from terminalbench.runs.regrade.replay import NotReplayed
from terminalbench.runs.rows import Row
from terminalbench.runs.run import refuse_changed_setup, write_outputs
from terminalbench.runs.setup import RunSetup, TrialSetup, set_up_run, set_up_trials
from terminalbench.runs.store import RunStore
from terminalbench.runs.task_digests import agent_digest
from terminalbench.tasks.load import TaskSet
from terminalbench.tasks.task import Task
from terminalbench.trial.record import TrialRecord


@dataclass(frozen=True)
class Regraded:
    """This is one attempt before and after it was graded again."""

    before: Row
    after: Row
    obstacle: str | None = None
    """Why it has no verdict of today's tests."""


class _StoredAgent:
    """This loads the run's agent when a replay first needs it. Its model is never asked."""

    def __init__(self, trials: TrialSetup, store: RunStore, stack: AsyncExitStack) -> None:
        self._trials, self._store, self._stack = trials, store, stack
        self._once: Once[RunSetup | UsageError] = Once()
        stack.push_async_callback(self._once.cancel)

    async def setup_for(self, task: Task) -> RunSetup:
        [was] = (one.agent_digest for one in self._store.plan.tasks if one.id == task.id)
        if was != agent_digest(task, self._trials.settings.redactor, is_reference=False):
            raise NotReplayed("a replay may not have the limits, network or variables that it had")
        if isinstance(setup := await self._once.get(None, self._load), UsageError):
            raise NotReplayed(f"its agent cannot replay it. {setup}")
        return setup

    async def _load(self) -> RunSetup | UsageError:
        trials, store = self._trials, self._store
        keyless = replace(trials.config, model_api_key=NO_KEY, max_cost=None)
        try:
            opening = set_up_run(keyless, trials.tasks, None, store.directory, store.plan.model)
            setup = await self._stack.enter_async_context(opening)
            await refuse_changed_setup(setup, store)
            await setup.prepare()
        except UsageError as error:
            return error
        return setup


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
        task = by_id[row.task_id]
        results.append(await _regrade(setup, store, task, row, agent, graded_alike[task.id]))

    try:
        async with (
            set_up_trials(config, tasks, store.directory) as setup,
            AsyncExitStack() as stack,
        ):
            agent = _StoredAgent(setup, store, stack)
            await ImagePins(setup, store).refuse_changes()
            store.redactor = setup.settings.redactor.keys_only
            plan = regraded_plan(store.plan, config, tasks, setup.settings.redactor)
            pairs = zip(store.plan.tasks, plan.tasks, strict=True)
            graded_alike = {now.id: _graded_alike(was, now) for was, now in pairs}
            store.save_plan(plan)
            await for_each(due, work, local_concurrency(setup))
    finally:
        write_outputs(store)
    return sorted(results, key=lambda result: (result.before.task_id, result.before.attempt))


def _graded_alike(was: PlannedTask, now: PlannedTask) -> set[str]:
    """The digests of the task's versions that are known to have today's tests."""
    return {now.digest, was.digest} if was.tests_digest == now.tests_digest else {now.digest}


def _is_due(row: Row, task: Task) -> bool:
    if row.is_unfinished:
        return False  # The agent has yet to finish it.
    return row.task_digest != task.digest or bool(row.fault and row.fault.party is Party.VERIFIER)


async def _regrade(
    setup: TrialSetup,
    store: RunStore,
    task: Task,
    row: Row,
    agent: _StoredAgent,
    graded_alike: set[str],
) -> Regraded:
    slot, redactor = (row.task_id, row.attempt), setup.settings.redactor
    original = last_finished(store.tries(slot))
    assert original
    store.details_path(task.id).unlink(missing_ok=True)
    outcome = await _graded(setup, store, task, original, agent)
    cause = None
    if not isinstance(outcome, str):
        write_result(*outcome, redactor)
    elif held := [
        one
        for one in original.gradings
        if one[1].task_digest in graded_alike and one[1].correct is not None
    ]:
        repeat_verdict(replace(original, gradings=held), task.digest)
    else:
        cause = redactor.text(outcome)
        if row.correct is not None:
            write_result(*withdrawn(original, cause), redactor)
    after = store.refresh(slot)
    assert after
    store.log("regraded", task=task.id, attempt=row.attempt, reward=after.reward)
    return Regraded(row, after, cause)


async def _graded(
    setup: TrialSetup, store: RunStore, task: Task, original: Try, agent: _StoredAgent
) -> tuple[Path, TrialRecord] | str:
    """The new grading's folder and record, or why there is none."""
    with_agent = partial(agent.setup_for, task)
    try:
        folder, graded = await grade_again(setup, store.plan, task, original, with_agent)
    except NotRegraded as refusal:
        return str(refusal)
    return graded.fault.message if graded.fault and graded.is_unfinished else (folder, graded)
