"""This grades a stored try again, by putting the agent's files into a new sandbox."""

import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from terminalbench.agents.protocol import attempt
from terminalbench.core.errors import Fault, Party
from terminalbench.runs.records import Try, next_numbered
from terminalbench.runs.setup import TrialSetup
from terminalbench.sandbox.census import not_ours
from terminalbench.sandbox.launch import KEEP_ALIVE
from terminalbench.sandbox.protocol import Sandbox, TracksEntrypoint
from terminalbench.tasks.task import Task
from terminalbench.trial.agent_inputs import AgentInputs
from terminalbench.trial.outcome import Blame, StopReason
from terminalbench.trial.record import TrialRecord
from terminalbench.trial.snapshot import ChangedFiles, NotRestored
from terminalbench.trial.trial import AgentInfo, Trial


@dataclass
class _Restorer:
    """This stands in for the agent, and does at once all that it did to the files."""

    original: Try
    refusal: NotRestored | None = None
    name = "replay"
    version = "1"

    async def run(self, trial: Trial) -> StopReason:
        if fault := _failure_before_tests(self.original):
            raise Fault(fault.party, fault.message)
        trial.note_action()
        trial.for_tests.stored = self.original.trajectory()
        try:
            await self._restore(trial)
        except NotRestored as refusal:
            self.refusal = refusal
            raise
        return StopReason.COMPLETED

    async def _restore(self, trial: Trial) -> None:
        if trial.sandbox.facts.starts_service and await _entrypoint_has_state(trial.sandbox):
            raise NotRestored("what the task's entrypoint made, or still runs, is not kept.")
        files = await ChangedFiles.stored_in(self.original.folder, trial.settings.redactor.passed)
        await files.restore(trial.sandbox, trial.task)


async def _entrypoint_has_state(sandbox: Sandbox) -> bool:
    """A new entrypoint may make other files, and its servers know nothing of the agent."""
    running = not_ours(await sandbox.processes(), sandbox.facts.tools, has_shell=False)
    if not isinstance(sandbox, TracksEntrypoint) or set(running) - {*map(" ".join, KEEP_ALIVE)}:
        return True
    with tempfile.TemporaryFile() as unused:
        made = await sandbox.changes_since_start(unused, 0)
    return bool(made.files) or not made.complete


async def grade_files(setup: TrialSetup, task: Task, original: Try) -> tuple[Path, TrialRecord]:
    """The new grading's folder, and its record, which is not yet stored. Raises `NotRestored`."""
    # Putting the files back is no agent's work, and they are stored already.
    settings = replace(setup.settings, agent_timeout=1e9, max_agent_timeout=None, keep_changes_mb=0)
    setup = replace(setup, settings=replace(settings, bundle=None, inputs=AgentInputs()))
    folder, agent = next_numbered(original.folder, "regrade"), _Restorer(original)
    async with setup.backends[task.id].reserve(task):
        trial = setup.trial(task, folder, AgentInfo(agent.name, agent.version))
        graded = await attempt(agent, trial)
    if agent.refusal:
        raise agent.refusal
    first = original.gradings[0][1].conditions
    of_the_agent = {name: getattr(first, name) for name in ("agent_timeouts", "translations")}
    return folder, replace(
        graded, conditions=replace(graded.conditions, **of_the_agent, regraded="files")
    )


def why_replay(task: Task, original: Try) -> str | None:
    """Why a copy of its files is not all that the tests would have found."""
    if _failure_before_tests(original):
        return None
    if cause := why_always_replay(task):
        return cause
    changes = original.gradings[0][1].changes
    if not changes or not changes.kept:
        return "its changed files were not kept; see --keep-changes-mb"
    if changes.processes:
        running = ", ".join(line[:60] for line in changes.processes[:3])
        return f"the tests may need live processes, which are not kept: {running}"
    if original.gradings[0][1].conditions.installed_files:
        return "the tests may need what the agent's set-up installed, which is not kept"
    return None


def why_always_replay(task: Task) -> str | None:
    """Why files are never enough at this task, whatever its agent did."""
    if len(task.steps) > 1:
        return "it has several steps, and only the files after the last are kept"
    [step], compose = task.steps, task.environment.compose
    if compose and len(compose.services) > 1:
        return "the tests may need its other services, whose state is not kept"
    if step.verifier.shell == "agent":
        return "its tests run in the agent's live shell, which is not kept"
    return None


def _failure_before_tests(original: Try) -> Blame | None:
    """An agent that broke its sandbox has failed, whatever the tests have become."""
    first = original.gradings[0][1]
    is_agents = first.fault and first.fault.party is Party.AGENT
    return first.fault if is_agents and not first.steps else None
