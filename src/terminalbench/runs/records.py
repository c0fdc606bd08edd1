"""This writes and reads the files of one try. Its `result.json` is published last."""

import json
import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from terminalbench.core.errors import UsageError
from terminalbench.core.json_type import Json
from terminalbench.core.publish import publish
from terminalbench.core.redaction import Redactor
from terminalbench.trial.log import read_events
from terminalbench.trial.record import FORMAT, TrialRecord
from terminalbench.trial.trial import EVENTS

RESULT = "result.json"

_ORIGIN = "origin.json"
_ORIGIN_FORMAT = "terminalbench.origin.v1"
_TRAJECTORY = "trajectory.json"
_OUTPUT = "verifier.txt"
RESULT_FILES = (_TRAJECTORY, _OUTPUT, RESULT)
"""In the order in which they are published."""


def write_result(folder: Path, record: TrialRecord, redactor: Redactor) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in result_files(record, redactor).items():
        publish(folder / name, text)


def result_files(record: TrialRecord, redactor: Redactor) -> dict[str, str]:
    """The text of each of `RESULT_FILES`."""
    outputs = (
        f"=== step {step.name} ===\n{step.verdict.output}" if step.name else step.verdict.output
        for step in record.steps
    )
    return {
        _TRAJECTORY: redactor.json(record.trajectory),
        _OUTPUT: redactor.text("\n".join(outputs)),
        RESULT: redactor.json({"format": FORMAT, **record.to_json()}),
    }


def read_json(path: Path, expected_format: str) -> Json | None:
    """Read a record, or return None if it is missing or a power cut left it unfinished."""
    try:
        document = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
    found = document.get("format") if isinstance(document, dict) else None
    if found != expected_format:
        raise UsageError(
            f"{path}: has the format {found!r}, and this terminalbench reads {expected_format!r}. "
            "Upgrade terminalbench."
        )
    return dict(document)


@dataclass(frozen=True)
class Origin:
    """This names the run that made a try and paid for it, however often it was copied since."""

    run: str
    """Its folder, when the try was first copied."""
    uid: str | None
    attempt: int


@dataclass(frozen=True)
class Try:
    """This is the folder of one try, with each grading that it holds."""

    folder: Path
    gradings: list[tuple[Path, TrialRecord]]
    """The first, then each regrading. Empty if the try was interrupted."""
    origin: Origin | None = None
    """None for a try that this run made."""

    @classmethod
    def read(cls, folder: Path) -> "Try":
        stored = read_json(folder / _ORIGIN, _ORIGIN_FORMAT)
        origin = Origin(stored["run"], stored["uid"], stored["attempt"]) if stored else None
        if (first := read_json(folder / RESULT, FORMAT)) is None:
            return cls(folder, [], origin)
        later = [(at, read_json(at / RESULT, FORMAT)) for at in numbered(folder, "regrade")]
        found = [(folder, first), *later]
        return cls(folder, [(at, TrialRecord.from_json(one)) for at, one in found if one], origin)

    def copy_to(self, folder: Path, origin: Origin) -> "Try":
        """`origin` is for a try that has none yet. A link that an agent left stays a link."""
        shutil.copytree(self.folder, folder, symlinks=True)
        for below, _, _ in os.walk(folder):  # The original may have been made read-only.
            os.chmod(below, os.stat(below).st_mode | 0o700)
        about = {"format": _ORIGIN_FORMAT, **vars(self.origin or origin)}
        publish(folder / _ORIGIN, json.dumps(about))
        return Try.read(folder)

    @property
    def record(self) -> TrialRecord | None:
        """The agent's facts as first recorded, with the latest verdict."""
        if not self.gradings:
            return None
        first, latest = self.gradings[0][1], self.gradings[-1][1]
        return replace(
            latest, stop_reason=first.stop_reason, metrics=first.metrics, changes=first.changes
        )

    @property
    def spent(self) -> float | None:
        if self.gradings:
            return self.gradings[0][1].metrics.cost_usd
        return add_costs(self._logged_costs())  # An interrupted try was paid for too.

    @property
    def estimated_cost(self) -> float:
        """What it counts towards the run's limit, also where `spent` is unknown."""
        spent = self.spent
        return sum(filter(None, self._logged_costs())) if spent is None else spent

    def _logged_costs(self) -> list[float | None]:
        turns, others = {}, []
        with suppress(FileNotFoundError):
            for event in read_events(self.folder / EVENTS):
                if event["event"] == "turn" and "metrics" in event["step"]:
                    turns[event["step"]["step_id"]] = event["step"]["metrics"].get("cost_usd")
                elif event["event"] == "charged":
                    others.append(event["usd"])
        return [*turns.values(), *others]

    def trajectory(self) -> Json | None:
        with suppress(FileNotFoundError, ValueError):
            return dict(json.loads((self.folder / _TRAJECTORY).read_bytes()))
        return None

    def output(self) -> str:
        with suppress(FileNotFoundError):
            return (self.gradings[-1][0] / _OUTPUT).read_bytes().decode(errors="replace")
        return ""


def repeat_verdict(one: Try, task_digest: str) -> None:
    """Record that its verdict holds for another version of the task, which has the same tests."""
    (folder := next_numbered(one.folder, "regrade")).mkdir()
    files = result_files(replace(one.gradings[-1][1], task_digest=task_digest), Redactor())
    publish(folder / _OUTPUT, one.output())
    publish(folder / RESULT, files[RESULT])


def last_finished(tries: list[Try]) -> Try | None:
    """The try that speaks for its attempt."""
    return next((one for one in reversed(tries) if one.gradings), None)


def add_costs(costs: Iterable[float | None]) -> float | None:
    total = 0.0
    for cost in costs:
        if cost is None:
            return None
        total += cost
    return total


def numbered(folder: Path, stem: str) -> list[Path]:
    """The entries `stem-1`, `stem-2` and so on, in that order."""
    try:
        suffixes = [name.removeprefix(f"{stem}-") for name in os.listdir(folder)]
    except FileNotFoundError:
        return []
    numbers = sorted(int(suffix) for suffix in suffixes if suffix.isascii() and suffix.isdigit())
    return [folder / f"{stem}-{number}" for number in numbers]


def next_numbered(folder: Path, stem: str) -> Path:
    taken = numbered(folder, stem)
    return folder / f"{stem}-{int(taken[-1].name.rpartition('-')[2]) + 1 if taken else 1}"
