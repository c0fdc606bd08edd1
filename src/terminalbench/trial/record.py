"""What a trial has learnt so far, and the `Attempt` that this comes to."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from terminalbench.sandbox.protocol import Facts, Sandbox
from terminalbench.tasks.task import Step, Task
from terminalbench.trial import flags, scoring, snapshot
from terminalbench.trial.originals import keep_originals
from terminalbench.trial.outcome import Attempt, Blame, Flag, StepResult, StopReason, Verdict
from terminalbench.trial.settings import TrialSettings
from terminalbench.trial.trajectory import Trajectory

_MAX_NOTES = 100


class Record:
    def __init__(self, task: Task, backend: str, settings: TrialSettings) -> None:
        self._task, self._backend, self._settings = task, backend, settings
        self.facts: Facts | None = None
        self.stop_reason = StopReason.ERROR
        self.oom_kills = 0
        self.seconds = dict.fromkeys(("start", "setup", "agent", "verifier"), 0.0)
        self.results: list[StepResult] = []
        self._processes_before: Counter[str] = Counter()
        self._flags: list[Flag] = []
        self._changes: dict[str, object] | None = None

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        started = time.monotonic()
        try:
            yield
        finally:
            self.seconds[phase] += time.monotonic() - started

    async def mark(self, sandbox: Sandbox) -> None:
        """What is there now is not the agent's doing."""
        await sandbox.mark()
        if sandbox.facts.starts_service:
            self._processes_before.update(await sandbox.processes())

    async def inspect(self, sandbox: Sandbox, step: Step, directory: Path) -> None:
        """Keep what the agent changed, before the tests change more."""
        limit, redactor = self._settings.keep_changes_mb * 2**20, self._settings.redactor
        changes = await snapshot.keep_changes(sandbox, directory, limit, redactor)
        if changes.archived:
            await keep_originals(sandbox, self._task, changes.files, directory, redactor)
        alive = Counter(await sandbox.processes()) - self._processes_before
        ours = (sandbox.facts.tools.root, "tmux:")
        theirs = [line for line in alive if not any(mark in line for mark in ours)]
        self._changes = snapshot.describe_changes(changes, theirs)
        if not step.verifier.environment:
            self._flags += await flags.flag_changes(sandbox, step.verifier, changes.files)

    def add_verdict(self, step: Step, verdict: Verdict) -> None:
        self._flags += flags.flag_verdict(verdict)
        self.results.append(StepResult(step.name, self.stop_reason, verdict))

    def attempt(self, fault: Blame | None, trajectory: Trajectory, notes: list[str]) -> Attempt:
        task, settings, facts = self._task, self._settings, self.facts
        reward, rewards = (None, {}) if fault else scoring.combine(task, self.results)
        found = tuple(dict.fromkeys(self._flags))
        reasons = [result.verdict.reason for result in self.results if result.verdict.reason]
        tampering = [flag.message for flag in found if flag.kind in flags.TAMPERING]
        if settings.fail_flagged and tampering and reward:
            reward, rewards = 0.0, dict.fromkeys(rewards, 0.0)
            reasons = [f"flagged: {tampering[0]}"]
        return Attempt(
            reward=reward,
            rewards=rewards,
            stop_reason=self.stop_reason,
            fault=fault,
            reason=fault.message if fault else reasons[0] if reasons and reward != 1 else None,
            flags=found,
            steps=tuple(self.results),
            metrics={
                "turns": trajectory.turns,
                **asdict(trajectory.usage),
                "oom_kills": self.oom_kills,
                "seconds": {name: round(value, 4) for name, value in self.seconds.items()},
            },
            conditions={
                "backend": self._backend,
                "image": facts and facts.image,
                "declared": asdict(task.environment.resources),
                "enforced": facts and asdict(facts.limits),
                "network": task.environment.network,
                "agent_timeouts": list(map(settings.agent_seconds, task.steps)),
                "verifier_timeouts": list(map(settings.verifier_seconds, task.steps)),
                "notes": notes[:_MAX_NOTES],
            },
            changes=self._changes,
            trajectory=trajectory.to_atif(),
        )
