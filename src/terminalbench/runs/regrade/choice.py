"""This chooses how a stored try is graded again. It reads no reward."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from pathlib import Path

from terminalbench.core.errors import Party
from terminalbench.runs.plan import Plan
from terminalbench.runs.records import Try, next_numbered
from terminalbench.runs.regrade.files import grade_files, why_replay
from terminalbench.runs.regrade.replay import NotReplayed, replay, replay_obstacle
from terminalbench.runs.setup import RunSetup, TrialSetup
from terminalbench.tasks.task import Task
from terminalbench.trial.outcome import Blame
from terminalbench.trial.record import TrialRecord
from terminalbench.trial.snapshot import NotRestored


class NotRegraded(Exception):
    """Neither a try's files nor a replay of it would give the tests what its agent left."""

    def __init__(self, of_files: str, of_replay: object) -> None:
        super().__init__(f"{of_files.rstrip('.')}; and {of_replay}")


def foreseen_work(plan: Plan, task: Task, original: Try | None) -> str:
    """`regrade` from its files, `replay`, or `no_verdict` if neither is worth beginning."""
    if not (original and why_replay(task, original)):
        return "regrade"
    return "no_verdict" if replay_obstacle(plan, original) else "replay"


def withdrawn(original: Try, cause: str) -> tuple[Path, TrialRecord]:
    """The folder and the record of a grading that takes its verdict away.

    As a fault of the verifier, it is due at the next regrade and is not paid for again.
    """
    fault = Blame(Party.VERIFIER, f"Its task has changed, and it cannot be regraded: {cause}")
    return next_numbered(original.folder, "regrade"), replace(
        original.gradings[-1][1],
        reward=None,
        raw_reward=None,
        rewards={},
        fault=fault,
        reason=fault.message,
        steps=(),
    )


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
