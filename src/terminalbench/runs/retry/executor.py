"""This carries out a retry's trials, from its own copy of the stored attempt."""

import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from terminalbench.agents.replay.replayer import ReplayPlan
from terminalbench.agents.replay.stored import StoredAttempt
from terminalbench.agents.replay.trial import ReplayedTrial
from terminalbench.core.errors import UsageError
from terminalbench.core.redaction import MASK
from terminalbench.runs.executors import LocalExecutor
from terminalbench.runs.plan import Plan
from terminalbench.runs.records import RESULT_FILES, Try
from terminalbench.runs.setup import RunSetup
from terminalbench.runs.store import RunStore
from terminalbench.tasks.task import Task
from terminalbench.trial.log import read_events
from terminalbench.trial.trial import EVENTS, AgentInfo, Trial

_STORED = "stored"


@dataclass(frozen=True)
class _RetrySetup(RunSetup):
    """Each of its trials begins with the stored turns."""

    replay: ReplayPlan

    def trial(self, task: Task, folder: Path, agent: AgentInfo) -> Trial:
        backend = self.backends[task.id]
        return ReplayedTrial(task, backend, folder, agent, self.settings, self.replay)


def replaying_executor(setup: RunSetup, store: RunStore) -> LocalExecutor:
    plan, folder = store.plan, store.directory / _STORED
    assert plan.retry and plan.model
    stored, record = read_attempt(folder, plan), Try.read(folder).record
    if len(stored.turns) < plan.retry["turn"]:
        raise UsageError(f"{folder}: lacks the turns to replay. Make a new retry.")
    replay = ReplayPlan(
        stored,
        plan.retry["turn"],
        plan.retry["allow_differences"],
        is_same_model=plan.retry["model"] == plan.model["name"],
        is_same_task=not record or record.task_digest == plan.tasks[0].digest,
        translations=(record and record.conditions.translations) or (),
        doubts=[*doubts(stored, plan.retry["turn"])],
    )
    return LocalExecutor(_RetrySetup(**vars(setup), replay=replay))


def keep_stored_attempt(folder: Path, run: Path) -> None:
    """Copy the earlier attempt, so that a retry can be resumed wherever that run has gone."""
    (copy := run / _STORED).mkdir()
    for name in (EVENTS, *RESULT_FILES):
        with suppress(FileNotFoundError):  # An interrupted try has only its log.
            shutil.copyfile(folder / name, copy / name)


def read_attempt(folder: Path, plan: Plan) -> StoredAttempt:
    try:
        one = Try.read(folder)
        trajectory = one.trajectory() if one.gradings else None
        events = read_events(folder / EVENTS) if (folder / EVENTS).exists() or trajectory else ()
        stored = StoredAttempt(events, trajectory, types=plan.agent["name"] == "terminus2")
        for turn in stored.turns:
            stored.reply_to(turn)
    except (FileNotFoundError, LookupError, TypeError, ValueError, AttributeError) as error:
        raise UsageError(
            f"{folder}: its {EVENTS} or its trajectory is missing, edited or damaged ({error!r}), "
            "so it cannot be replayed."
        ) from None
    return stored


def doubts(stored: StoredAttempt, last: int) -> Iterator[str]:
    """Outputs are compared with their keys masked, but a reply would be given with its mask."""
    for turn in stored.turns[:last]:
        reply = stored.reply_to(turn)
        if MASK in str((reply.text, reply.calls, turn.summary)):
            yield f"Turn {turn.number} has {MASK}, where a key or a passed variable was masked."
