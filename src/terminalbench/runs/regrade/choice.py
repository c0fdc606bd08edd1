"""This chooses how a stored try is graded again. It reads no reward."""

from collections.abc import Awaitable, Callable
from pathlib import Path

from terminalbench.runs.plan import Plan
from terminalbench.runs.records import Try
from terminalbench.runs.regrade.files import grade_files, missing_from_copy, obstacle
from terminalbench.runs.regrade.replay import NotReplayed, replay, replay_obstacle
from terminalbench.runs.setup import RunSetup, TrialSetup
from terminalbench.tasks.task import Task
from terminalbench.trial.record import TrialRecord
from terminalbench.trial.snapshot import NotRestored


class NotRegraded(Exception):
    """Neither a try's files nor a replay of it would give the tests what its agent left."""

    def __init__(self, of_files: str, of_replay: object) -> None:
        super().__init__(f"{of_files.rstrip('.')}; and {of_replay}")


def why_replay(task: Task, original: Try) -> str | None:
    """Why its files are not enough."""
    return obstacle(task, original) or missing_from_copy(task, original)


def foreseen_refusal(plan: Plan, task: Task, original: Try) -> NotRegraded | None:
    if (cause := why_replay(task, original)) and (other := replay_obstacle(plan, original)):
        return NotRegraded(cause, other)
    return None


async def grade_again(
    setup: TrialSetup,
    plan: Plan,
    task: Task,
    original: Try,
    with_agent: Callable[[], Awaitable[RunSetup]],
) -> tuple[Path, TrialRecord]:
    """The new grading's folder, and its record, which is not yet stored. Raises `NotRegraded`.

    `with_agent` is called only for a replay, and may raise `NotReplayed`.
    """
    if not (cause := why_replay(task, original)):
        try:
            return await grade_files(setup, task, original)
        except NotRestored as refusal:
            cause = refusal.message
    try:
        if unfit := replay_obstacle(plan, original):
            raise NotReplayed(unfit)
        return await replay(await with_agent(), plan, task, original)
    except NotReplayed as refusal:
        raise NotRegraded(cause, refusal) from None
