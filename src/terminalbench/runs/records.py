"""The files of one try: `result.json`, published last, and the larger ones beside it."""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from terminalbench.core.errors import Party, UsageError
from terminalbench.core.publish import publish
from terminalbench.core.redaction import Redactor
from terminalbench.sandbox.protocol import RefusedConnection
from terminalbench.trial.log import read_events
from terminalbench.trial.outcome import Attempt, Blame, Flag
from terminalbench.trial.trial import EVENTS

RESULT = "result.json"
RESULT_FORMAT = "terminalbench.result.v1"

_TRAJECTORY = "trajectory.json"
_OUTPUT = "verifier.txt"

Json = dict[str, Any]


@dataclass(frozen=True)
class Row:
    """What a summary needs of an attempt, from its last try and its last grading."""

    task_id: str
    attempt: int
    """From 1."""
    task_digest: str
    reward: float | None
    correct: bool | None
    """None when it has no verdict."""
    stop_reason: str
    fault: Blame | None
    reason: str | None
    flags: tuple[Flag, ...]
    metrics: Json
    conditions: Json
    tries: int
    spent: float | None
    """Over all its tries, in dollars. None if unknown."""
    raw_reward: float | None = None
    """What the tests gave, before any evidence against it."""
    discarded: tuple[Blame, ...] = ()
    """Why each earlier try was given up."""

    @property
    def limits_hit(self) -> list[str]:
        return list(self.metrics.get("limits_hit", ["memory"] if self.metrics["oom_kills"] else []))

    @property
    def provider_failures(self) -> int:
        return int(self.metrics.get("provider_failures", 0))

    @property
    def provider_seconds(self) -> float:
        """Lost to those failures, and left out of the agent's time."""
        return float(self.metrics.get("provider_seconds", 0))

    @property
    def translations(self) -> list[str]:
        return list(self.conditions.get("translations", ()))

    @property
    def refused(self) -> list[RefusedConnection]:
        return [
            RefusedConnection(one["host"], one["port"], one["kind"])
            for one in self.metrics.get("refused", ())
        ]

    @property
    def limits_not_enforced(self) -> list[str]:
        """Those that were not what the task declared, or were missing where it declared none."""
        declared, enforced = self.conditions["declared"], self.conditions["enforced"]
        return [
            name
            for name, wanted in (declared.items() if enforced else ())
            if (enforced[name] != wanted if wanted else name != "cpus" and not enforced[name])
        ]


def to_row(
    task_id: str,
    attempt: int,
    result: Json,
    tries: int,
    spent: float | None,
    discarded: Iterable[Json | None] = (),
) -> Row:
    def blame(fault: Json) -> Blame:
        return Blame(Party(fault["party"]), fault["message"])

    return Row(
        task_id=task_id,
        attempt=attempt,
        task_digest=result["task_digest"],
        reward=result["reward"],
        correct=result["correct"],
        stop_reason=result["stop_reason"],
        fault=result["fault"] and blame(result["fault"]),
        reason=result["reason"],
        flags=tuple(Flag(**flag) for flag in result["flags"]),
        metrics=result["metrics"],
        conditions=result["conditions"],
        tries=tries,
        spent=spent,
        raw_reward=result.get("raw_reward", result["reward"]),
        discarded=tuple(map(blame, filter(None, discarded))),
    )


def write_result(folder: Path, attempt: Attempt, task_digest: str, redactor: Redactor) -> None:
    def blame(fault: Blame | None) -> Json | None:
        return {"party": fault.party, "message": fault.message} if fault else None

    steps = []
    outputs = []
    for step in attempt.steps:
        verdict = vars(step.verdict) | {"fault": blame(step.verdict.fault)}
        del verdict["output"]
        output = step.verdict.output
        outputs.append(f"=== step {step.name} ===\n{output}" if step.name else output)
        steps.append({"name": step.name, "stop_reason": step.stop_reason, **verdict})
    result = {
        "format": RESULT_FORMAT,
        "task_digest": task_digest,
        "reward": attempt.reward,
        "raw_reward": attempt.raw_reward,
        "rewards": attempt.rewards,
        "correct": attempt.correct,
        "stop_reason": attempt.stop_reason,
        "fault": blame(attempt.fault),
        "reason": attempt.reason,
        "flags": [asdict(flag) for flag in attempt.flags],
        "metrics": attempt.metrics,
        "conditions": attempt.conditions,
        "changes": attempt.changes,
        "steps": steps,
    }
    folder.mkdir(parents=True, exist_ok=True)
    publish(folder / _TRAJECTORY, redactor.json(attempt.trajectory))
    publish(folder / _OUTPUT, redactor.text("\n".join(outputs)))
    publish(folder / RESULT, redactor.json(result))


def read_json(path: Path, expected_format: str) -> Json | None:
    """None for a file that is missing, or that a power cut left unfinished."""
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
class Try:
    folder: Path
    gradings: list[tuple[Path, Json]]
    """The first result, then each regrading. Empty if the try was interrupted."""

    @classmethod
    def read(cls, folder: Path) -> "Try":
        first = read_json(folder / RESULT, RESULT_FORMAT)
        if first is None:
            return cls(folder, [])
        later = [(at, read_json(at / RESULT, RESULT_FORMAT)) for at in numbered(folder, "regrade")]
        return cls(folder, [(folder, first), *((at, result) for at, result in later if result)])

    @property
    def result(self) -> Json | None:
        """The agent's facts as first recorded, with the latest verdict."""
        if not self.gradings:
            return None
        first, latest = self.gradings[0][1], self.gradings[-1][1]
        return latest | {name: first[name] for name in ("stop_reason", "metrics", "changes")}

    @property
    def spent(self) -> float | None:
        if self.result:
            cost: float | None = self.result["metrics"]["cost_usd"]
            return cost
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
