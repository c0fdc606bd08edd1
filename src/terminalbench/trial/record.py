"""This is the one record of a trial. Every summary, report and view is derived from it."""

from dataclasses import asdict, dataclass, field
from typing import Literal, Self

from terminalbench.core.errors import Fault, Party
from terminalbench.core.json_type import Json
from terminalbench.core.redaction import Redactor
from terminalbench.sandbox.limits import not_enforced
from terminalbench.sandbox.protocol import Change, Limits, RefusedConnection
from terminalbench.tasks.task import Resources
from terminalbench.trial.outcome import (
    CONSEQUENCES,
    Blame,
    Flag,
    StepResult,
    StepVerdict,
    StopReason,
)

FORMAT = "terminalbench.result.v1"


@dataclass
class Seconds:
    """This is the time that each phase of a trial took."""

    start: float = 0
    setup: float = 0
    agent: float = 0
    verifier: float = 0

    @property
    def total(self) -> float:
        return float(self.start + self.setup + self.agent + self.verifier)


@dataclass(frozen=True)
class Metrics:
    """This is what the agent used. The fields with a default are None in a record of 0.1.0."""

    turns: int
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    cost_usd: float | None
    calls: int
    oom_kills: int
    seconds: Seconds
    estimated_cost_usd: float | None = None
    provider_failures: int | None = None
    provider_seconds: float | None = None
    """These were lost to those failures, and are in no phase."""
    limits_hit: list[str] | None = None
    refused: dict[RefusedConnection, int] | None = None


@dataclass(frozen=True)
class Conditions:
    """This is what a trial ran under. The fields with a default are None in a record of 0.1.0."""

    backend: str
    image: str | None
    """None, as is `enforced`, if no sandbox started."""
    declared: Resources
    enforced: Limits | None
    network: bool
    agent_timeouts: list[float | None]
    verifier_timeouts: list[float | None]
    notes: list[str]
    """What could not be collected or kept."""
    network_policy: str | Json | None = None
    translations: list[str] | None = None
    verifier_images: list[str] | None = None
    """Those of its separate verifiers."""
    regraded: Literal["files", "replay"] | None = None
    """How the agent's work was brought back, if it was graded again."""
    read_files: dict[str, str] | None = None
    """The digest of each of the user's files that an agent in Python had read, by its path."""
    installed_files: bool | None = None
    """True if the agent's set-up changed files. Those are not among its changes."""


@dataclass(frozen=True)
class ChangeSummary:
    """This counts the files that the agent changed, and lists the first of them."""

    added: int
    modified: int
    deleted: int
    files: list[Change]
    kept: bool
    """Whether their content is stored."""
    processes: list[str]
    """Those that the agent left alive."""


@dataclass(frozen=True)
class TrialRecord:
    """This is all that is known of one try at a task, once it has ended."""

    task_digest: str
    reward: float | None
    raw_reward: float | None
    """What the tests gave, which is what the task's own harness would report."""
    rewards: dict[str, float]
    stop_reason: StopReason
    fault: Blame | None
    reason: str | None
    """One line on why it did not pass."""
    flags: tuple[Flag, ...]
    metrics: Metrics
    conditions: Conditions
    changes: ChangeSummary | None
    steps: tuple[StepResult, ...]
    trajectory: Json = field(default_factory=dict)
    """This and the tests' output are stored in files of their own, which `from_json` lacks."""

    @property
    def correct(self) -> bool | None:
        """None when it has no verdict."""
        if self.fault:
            return False if CONSEQUENCES[self.fault.party].fails else None
        return self.reward == 1

    @property
    def outcome(self) -> str:
        return {True: "pass", False: "fail", None: "error"}[self.correct]

    @property
    def is_unfinished(self) -> bool:
        """Whether a fault kept the agent from its try, so that `tbench resume` makes another."""
        return bool(self.fault and CONSEQUENCES[self.fault.party].resumed)

    @property
    def limits_hit(self) -> list[str]:
        return self.metrics.limits_hit or (["memory"] if self.metrics.oom_kills else [])

    @property
    def limits_not_enforced(self) -> list[str]:
        declared, enforced = self.conditions.declared, self.conditions.enforced
        return not_enforced(declared, enforced) if enforced else []

    @property
    def refused(self) -> list[RefusedConnection]:
        return [*(self.metrics.refused or ())]

    @property
    def explanations(self) -> list[str]:
        """Why it did not pass, or should be looked at."""
        parts = []
        is_plain = self.stop_reason is StopReason.ERROR and self.fault
        if self.stop_reason is not StopReason.COMPLETED and not is_plain:
            parts.append(f"agent stopped: {self.stop_reason}")
        if self.metrics.oom_kills:
            parts.append("ran out of memory")
        if self.reason:
            parts.append(f"{self.fault.party} fault: {self.reason}" if self.fault else self.reason)
        if self.refused and not self.correct:
            parts.append(self.refused[0].advice.replace("The", "the", 1))
        if self.raw_reward and self.raw_reward != self.reward:
            parts.append(f"the raw reward was {self.raw_reward:g}")
        return parts + [f"flagged: {f.message}" for f in self.flags[:2] if f.message != self.reason]

    def require_verdict(self, redactor: Redactor) -> None:
        """For callers that must never take a fault for a failure."""
        if self.fault and self.correct is None:
            raise Fault(self.fault.party, redactor.text(self.fault.message))

    def to_json(self) -> Json:
        """The content of `result.json`, but for its `format`."""
        metrics = _without_unrecorded(self.metrics) | {"seconds": vars(self.metrics.seconds)}
        if self.metrics.refused is not None:
            counted = self.metrics.refused.items()
            metrics["refused"] = [{**one._asdict(), "count": count} for one, count in counted]
        enforced = self.conditions.enforced and vars(self.conditions.enforced)
        limits = {"declared": vars(self.conditions.declared), "enforced": enforced}
        return {
            **{name: getattr(self, name) for name in _PLAIN},
            "correct": self.correct,
            "stop_reason": self.stop_reason,
            "fault": blame_json(self.fault),
            "flags": [*map(vars, self.flags)],
            "metrics": metrics,
            "conditions": _without_unrecorded(self.conditions) | limits,
            "changes": self.changes and asdict(self.changes),
            "steps": [*map(_step_json, self.steps)],
        }

    @classmethod
    def from_json(cls, stored: Json) -> Self:
        """Raises KeyError, TypeError or ValueError for a damaged one."""
        stored = {"raw_reward": stored["reward"]} | stored
        metrics, conditions = dict(stored["metrics"]), dict(stored["conditions"])
        metrics["seconds"] = Seconds(**metrics["seconds"])
        if "refused" in metrics:
            metrics["refused"] = {
                RefusedConnection(one["host"], one["port"], one["kind"]): one["count"]
                for one in metrics["refused"]
            }
        conditions["declared"] = Resources(**conditions["declared"])
        conditions["enforced"] = conditions["enforced"] and Limits(**conditions["enforced"])
        if changes := stored["changes"]:
            changes = ChangeSummary(**changes | {"files": [Change(**f) for f in changes["files"]]})
        return cls(
            **{name: stored[name] for name in _PLAIN},
            stop_reason=StopReason(stored["stop_reason"]),
            fault=_blame(stored["fault"]),
            flags=tuple(Flag(**flag) for flag in stored["flags"]),
            metrics=Metrics(**metrics),
            conditions=Conditions(**conditions),
            changes=changes,
            steps=tuple(map(_step, stored["steps"])),
        )


_PLAIN = ("task_digest", "reward", "raw_reward", "rewards", "reason")


def blame_json(fault: Blame | None) -> Json | None:
    return {"party": fault.party, "message": fault.message} if fault else None


def _blame(stored: Json | None) -> Blame | None:
    return Blame(Party(stored["party"]), stored["message"]) if stored else None


def _step_json(step: StepResult) -> Json:
    verdict = vars(step.verdict) | {"fault": blame_json(step.verdict.fault)}
    del verdict["output"]
    return {"name": step.name, "stop_reason": step.stop_reason, **verdict}


def _step(stored: Json) -> StepResult:
    verdict: Json = stored | {"fault": _blame(stored["fault"])}
    name, stop_reason = verdict.pop("name"), StopReason(verdict.pop("stop_reason"))
    return StepResult(name, stop_reason, StepVerdict(**verdict))


def _without_unrecorded(part: Metrics | Conditions) -> Json:
    """A field with a default is an attribute of its class too."""
    return {k: v for k, v in vars(part).items() if v is not None or not hasattr(type(part), k)}
