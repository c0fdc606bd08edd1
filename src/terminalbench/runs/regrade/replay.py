"""This grades a stored try again, by giving its agent the stored replies in a new sandbox."""

from dataclasses import replace
from pathlib import Path

from terminalbench.agents.protocol import attempt
from terminalbench.agents.replay.outputs import Outputs
from terminalbench.agents.replay.trial import ReplayedTrial
from terminalbench.core.errors import UsageError
from terminalbench.models.usage import Usage
from terminalbench.runs.plan import Plan
from terminalbench.runs.records import Try, next_numbered
from terminalbench.runs.setup import RunSetup
from terminalbench.tasks.task import Task
from terminalbench.trial.record import TrialRecord

_TRIES = 2
"""A difference may be one of timing."""


class NotReplayed(Exception):
    """A replay did not lead to where the stored try ended."""


def replay_obstacle(plan: Plan, original: Try) -> str | None:
    """Why a replay is not worth beginning."""
    if not (plan.model and original.gradings[0][1].metrics.turns):
        return "it has no replies of a model to replay"  # That would be a new attempt.
    from terminalbench.runs.retry.executor import doubts, read_attempt

    try:
        stored = read_attempt(original.folder, plan)
    except UsageError as error:
        return str(error).rstrip(".")
    if next(doubts(stored, len(stored.turns)), None):
        return "a key or a passed variable was masked in its replies"
    return None


async def replay(
    setup: RunSetup, plan: Plan, task: Task, original: Try
) -> tuple[Path, TrialRecord]:
    """The new grading's folder, and its record, which is not yet stored. Raises `NotReplayed`."""
    from terminalbench.agents.replay.replayer import ReplayPlan
    from terminalbench.runs.retry.executor import read_attempt

    first, backend = original.gradings[0][1], setup.backends[task.id]
    whole = ReplayPlan.whole(read_attempt(original.folder, plan), first.conditions.translations)
    for _ in range(_TRIES):
        folder = next_numbered(original.folder, "regrade")
        async with backend.reserve(task):
            trial = ReplayedTrial(task, backend, folder, setup.agent_info, setup.settings, whole)
            if len(task.steps) == 1:
                trial.for_tests.stored = original.trajectory()
            trial.note("It was regraded after a replay of its turns, with no model call.")
            graded = await attempt(setup.agent, trial)
        if obstacle := trial.replayer.obstacle:
            raise NotReplayed(obstacle.rstrip("."))
        difference = trial.replayer.difference or _in_processes(first, graded, setup)
        if not difference:
            conditions = replace(
                graded.conditions, translations=first.conditions.translations, regraded="replay"
            )
            unpaid = replace(graded.metrics, **vars(Usage()))
            return folder, replace(graded, conditions=conditions, metrics=unpaid)
    raise NotReplayed(f"its replay is not exact. {difference}".rstrip("."))


def _in_processes(first: TrialRecord, now: TrialRecord, setup: RunSetup) -> str | None:
    """No turn need have shown whether a server still ran when the tests began."""
    if not (first.changes and now.changes) or len(first.steps) != len(now.steps):
        return None
    masked = setup.settings.redactor.text
    was, is_now = (
        "\n".join(sorted(map(masked, c.processes))) for c in (first.changes, now.changes)
    )
    difference = Outputs().difference(was, is_now, "")
    return difference and f"The list of running processes differs. {difference}"
