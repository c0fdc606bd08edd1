"""The importers share this record of a run, and these helpers that read its files."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from terminalbench.core.errors import UsageError
from terminalbench.core.json_type import Json
from terminalbench.reports.agent import build
from terminalbench.reports.values import is_amount, known, unknown

UNNAMED = "(tasks that never started)"


@dataclass
class ForeignRun:
    """A foreign run holds another harness's trials of one agent and model on one dataset."""

    id: str
    harness: str
    started: str
    dataset: str
    facts: Json
    """`counting`, `dataset_revision`, `whole_dataset` and `overrides`."""
    agent: Json
    model: Json
    trials: dict[str, list[Json]] = field(default_factory=dict)
    controls: dict[str, list[Json]] = field(default_factory=dict)
    categories: dict[str, str] = field(default_factory=dict)

    def add(self, task: str, trial: Json, controls: Mapping[str, object] | None = None) -> None:
        self.trials.setdefault(task, []).append(trial)
        seen = {name: known(value) for name, value in (controls or {}).items() if value}
        self.controls.setdefault(task, []).append(seen)

    def pad(self, task: str, attempts: int) -> None:
        if attempts > 1_000_000:
            raise ValueError(f"{attempts} planned trials")
        for _ in range(attempts - len(self.trials.get(task, ()))):
            self.add(task, build.missing_trial() | {"cost_usd": None, "seconds": None})

    def report(self, declared: Mapping[str, str]) -> Json:
        tasks, used = [], set()
        for name, trials in sorted(self.trials.items()):
            task = build.task_entry(name, self.categories.get(name), trials, self.controls[name])
            for control in build.CONTROLS:
                if any(control in seen for seen in self.controls[name]):
                    continue
                task["controls"][control] = unknown(f"{self.harness} did not record it")
                if control in declared:
                    task["controls"][control] = known({"declared": declared[control]})
                    used.add(control)
            tasks.append(task)
        if unused := sorted(declared.keys() - used):
            raise UsageError(f"--declare: {self.harness} recorded {unused[0]}. Leave it out.")
        run = {
            "id": self.id,
            "timestamp": datetime.fromisoformat(self.started).astimezone(UTC).isoformat(),
            "harness": self.harness,
            "dataset": self.dataset,
            **self.facts,
            "declared": sorted(used),
        }
        # An agent's own settings may hold keys, so none are copied.
        subject = {"agent": self.agent, "model": self.model, "settings": {}}
        return build.agent_report(build.IMPORTED, run, subject, tasks)


def read(path: Path) -> Json | None:
    """Read a JSON object. None if the file is missing or empty, as after an interruption."""
    try:
        data = path.read_bytes() if path.is_file() else b""
        document = json.loads(data) if data.strip() else None
    except (ValueError, RecursionError) as error:
        raise UsageError(
            f"{path}: is not valid JSON ({error}). Restore it. "
            "If it is a trial's, delete it and that trial counts as unfinished."
        ) from None
    if document is not None and not isinstance(document, dict):
        raise UsageError(f"{path}: must hold a JSON object. Restore it.")
    return document


def dig(document: object, *names: str) -> Any:
    for name in names:
        document = document.get(name) if isinstance(document, dict) else None
    return document


def elapsed(start: str | None, end: str | None) -> float | None:
    if not start or not end:
        return None
    seconds = datetime.fromisoformat(end).timestamp() - datetime.fromisoformat(start).timestamp()
    return seconds if is_amount(seconds) else None


def overrides(settings: Mapping[str, object]) -> Json:
    def is_default(name: str, value: object) -> bool:
        return value in (None, [], {}) or (name.endswith("multiplier") and value == 1)

    return known({name: value for name, value in settings.items() if not is_default(name, value)})


def revision(version: str | None) -> Json:
    return known(None if version in (None, "head", "latest") else version)
