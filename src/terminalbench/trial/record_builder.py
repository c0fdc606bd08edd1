"""This gathers what a trial learns as it goes, and makes its `TrialRecord` of that."""

import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple
from pathlib import Path
from typing import IO, Literal

from terminalbench.sandbox.census import not_ours
from terminalbench.sandbox.protocol import Changes, Facts, RefusedConnection, Sandbox
from terminalbench.tasks.task import Step, Task
from terminalbench.trial import scoring, snapshot
from terminalbench.trial.grading import flags
from terminalbench.trial.grading.grader import Grade
from terminalbench.trial.originals import keep_originals
from terminalbench.trial.outcome import Blame, Flag, StepResult, StopReason
from terminalbench.trial.record import ChangeSummary, Conditions, Metrics, Seconds, TrialRecord
from terminalbench.trial.settings import TrialSettings
from terminalbench.trial.trajectory import Trajectory

_MAX_LISTED = 200
_MAX_COPIED = 100 * 2**20
"""Of changed files, held for a copy to grade even if they are not to be kept."""


class RecordBuilder:
    """This holds the facts of a trial that has not ended yet."""

    def __init__(self, task: Task, backend: str, settings: TrialSettings) -> None:
        self._task, self._backend, self._settings = task, backend, settings
        self.facts: Facts | None = None
        self.stop_reason = StopReason.ERROR
        self.oom_kills = self.provider_failures = 0
        self.provider_seconds = 0.0
        """These were lost to the provider, and are in no phase."""
        self.translations: set[str] = set()
        self.read_files: dict[str, str] = {}
        self.refused: dict[RefusedConnection, int] = {}
        self.limit_exceeded: str | None = None
        self.notes: list[str] = []
        """What could not be collected or kept."""
        self.seconds = Seconds()
        self.verifier_images: list[str] = []
        self.results: list[StepResult] = []
        self._processes_before: Counter[str] = Counter()
        self.flags: list[Flag] = []
        self._changes: ChangeSummary | None = None
        self._is_installing = self._has_installed = False

    @contextmanager
    def timing(self, phase: Literal["start", "setup", "verifier"]) -> Iterator[None]:
        started = time.monotonic()
        try:
            yield
        finally:
            vars(self.seconds)[phase] += time.monotonic() - started

    async def begin_install(self, sandbox: Sandbox) -> None:
        await sandbox.mark()
        self._is_installing = True

    async def mark(self, sandbox: Sandbox, *, was_set_up: bool) -> None:
        """What is there now is not the agent's doing."""
        if self._is_installing:
            with tempfile.TemporaryFile() as unused:
                found = await sandbox.changes(unused, 0)
            installed = (one for one in found.files if not f"{one.path}/".startswith("/logs/"))
            self._has_installed = any(installed) or not found.complete
        await sandbox.mark()
        if sandbox.facts.starts_service or was_set_up:
            self._processes_before.update(await sandbox.processes())

    @property
    def is_swayed(self) -> bool:
        return any(flag.kind == flags.SWAYED for flag in self.flags)

    async def inspect(
        self, sandbox: Sandbox, archive: IO[bytes], began: float, directory: Path, has_shell: bool
    ) -> Changes:
        """Keep what the agent changed, before the tests change more."""
        limit, redactor = self._settings.keep_changes_mb * 2**20, self._settings.redactor
        changes = await sandbox.changes(archive, max(limit, _MAX_COPIED))
        kept = await snapshot.keep_changes(changes, archive, began, directory, limit, redactor)
        if kept:
            await keep_originals(sandbox, self._task, changes.files, directory, redactor)
        alive = Counter(await sandbox.processes()) - self._processes_before
        theirs = not_ours(alive.elements(), sandbox.facts.tools, has_shell=has_shell)
        counts = Counter(change.kind for change in changes.files)
        self._changes = ChangeSummary(
            *(counts["added"], counts["modified"], counts["deleted"]),
            files=list(changes.files[:_MAX_LISTED]),
            kept=kept,
            processes=theirs[:_MAX_LISTED],
        )
        return changes

    def add_grade(self, step: Step, grade: Grade) -> None:
        self.flags += grade.flags
        self.results.append(StepResult(step.name, self.stop_reason, grade.verdict))

    def build(self, fault: Blame | None, trajectory: Trajectory) -> TrialRecord:
        task, settings, facts = self._task, self._settings, self.facts
        raw_reward, rewards = scoring.combine(task, self.results)
        reward, rewards = (None, {}) if fault else (raw_reward, rewards)
        found = tuple(dict.fromkeys(self.flags))
        reasons = [result.verdict.reason for result in self.results if result.verdict.reason]
        against = [flag.message for flag in found if flag.kind == flags.SWAYED]
        if settings.fail_flagged:
            against += (f"flagged: {f.message}" for f in found if f.kind in flags.TAMPERING)
        if against and reward:
            reward, rewards, reasons = 0.0, dict.fromkeys(rewards, 0.0), against
        limits_hit = {self.limit_exceeded, "memory" if self.oom_kills else None}
        missing = ", ".join(facts.missing) if facts else ""
        return TrialRecord(
            task_digest=task.digest,
            reward=reward,
            raw_reward=None if fault and raw_reward else raw_reward,
            rewards=rewards,
            stop_reason=self.stop_reason,
            fault=fault,
            reason=fault.message if fault else reasons[0] if reasons and reward != 1 else None,
            flags=found,
            metrics=Metrics(
                turns=trajectory.turns,
                **vars(trajectory.usage),
                oom_kills=self.oom_kills,
                seconds=Seconds(*(round(value, 4) for value in astuple(self.seconds))),
                provider_failures=self.provider_failures,
                provider_seconds=round(self.provider_seconds, 4),
                limits_hit=sorted(filter(None, limits_hit)),
                refused=self.refused,
            ),
            conditions=Conditions(
                backend=self._backend + (f" without {missing}" if missing else ""),
                image=facts.image if facts else None,
                declared=task.environment.resources,
                enforced=facts.limits if facts else None,
                network=not task.environment.network.is_off,
                agent_timeouts=list(map(settings.agent_seconds, task.steps)),
                verifier_timeouts=list(map(settings.verifier_seconds, task.steps)),
                notes=self.notes[:_MAX_LISTED],
                network_policy=_describe_network(task),
                translations=sorted(self.translations),
                verifier_images=self.verifier_images,
                read_files=self.read_files or None,
                installed_files=self._has_installed or None,
            ),
            changes=self._changes,
            steps=tuple(self.results),
            trajectory=trajectory.to_atif(),
        )


def _describe_network(task: Task) -> str | dict[str, object]:
    if len(set(task.networks)) == 1:
        return str(task.environment.network)
    return {
        "environment": str(task.environment.network),
        "agent": [str(task.agent_network(step)) for step in task.steps],
        "verifier": [str(task.verifier_network(step)) for step in task.steps],
    }
