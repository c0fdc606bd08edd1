"""This says what lies behind an accuracy: the rewards, and the cause of each failure."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from terminalbench.core.errors import first_few
from terminalbench.core.json_type import Json
from terminalbench.reports.values import shorten

MAX_NAMED_REWARDS = 20

_LONGEST_NAME = 120
_TASKS_NAMED = 3
# What follows a check's name, such as the value that it found, differs between attempts.
_CHECK = re.compile(r"\b(?:FAIL(?:ED)?|not ok(?: \d+)?)[\s:-]+(.+?)(?:: |$)")


class FailureCause(NamedTuple):
    """This is the one thing that a failure is put down to."""

    kind: str
    """`flagged`, `limit`, `agent fault`, `agent stopped`, `test` or `tests`."""
    name: str

    def __str__(self) -> str:
        return f"{self.kind}: {shorten(self.name, _LONGEST_NAME)}"


class Failures(NamedTuple):
    """These failures share a cause."""

    cause: str
    trials: int
    tasks: list[str]
    """Those with the most of them are first."""

    @property
    def places(self) -> str:
        return first_few(self.tasks, _TASKS_NAMED)


class Mean(NamedTuple):
    """This is a mean reward, with the number of trials that it is over."""

    value: float
    trials: int


class Breakdown(NamedTuple):
    """This holds a run's rewards and its failures. Trials with no verdict are in neither."""

    reward: Mean | None
    named: dict[str, Mean]
    """Each is over the tasks that report it, where a trial that lacks it counts as 0."""
    above_zero: int
    """The trials that a leaderboard which takes any reward for a success would count."""
    failures: list[Failures]
    """The commonest cause is first."""


def breakdown(tasks: Iterable[Json]) -> Breakdown:
    """`tasks` are a report's, of which only `id` and `trials` are read."""
    rewards: list[Mean] = []
    named: defaultdict[str, list[Mean]] = defaultdict(list)
    causes: defaultdict[str, Counter[str]] = defaultdict(Counter)
    above_zero = 0
    for task in tasks:
        trials = [trial for trial in task["trials"] if trial["correct"] is not None]
        if not trials:
            continue
        rewards.append(_joined([Mean(trial["reward"] or 0, 1) for trial in trials]))
        above_zero += sum((trial["reward"] or 0) > 0 for trial in trials)
        given = [trial.get("rewards", {}) for trial in trials]
        for name in dict.fromkeys(name for own in given for name in own):
            named[name].append(_joined([Mean(own.get(name, 0), 1) for own in given]))
        for cause in filter(None, map(cause_of, trials)):
            causes[str(cause)][task["id"]] += 1
    failures = [
        Failures(cause, by_task.total(), [task for task, _ in by_task.most_common()])
        for cause, by_task in causes.items()
    ]
    commonest = sorted(named, key=lambda name: -len(named[name]))[:MAX_NAMED_REWARDS]
    return Breakdown(
        _joined(rewards) if rewards else None,
        {name: _joined(named[name]) for name in commonest},
        above_zero,
        sorted(failures, key=lambda group: -group.trials),
    )


def cause_of(trial: Json) -> FailureCause | None:
    """Say why a trial failed, or return None if it did not.

    What kept the agent from its work comes before the tests.
    """
    return next(_causes(trial)) if trial["correct"] is False else None


def _causes(trial: Json) -> Iterator[FailureCause]:
    if trial["flags"] and ("raw_reward" in trial or trial["reward"] == 1):
        yield FailureCause("flagged", "its reward was taken away")
    for limit in trial.get("limits_hit", ()):
        yield FailureCause("limit", limit)
    if trial["stop_reason"] not in (None, "completed", "error"):
        yield FailureCause("agent stopped", trial["stop_reason"])
    if trial["fault"]:
        yield FailureCause(
            "agent fault", re.split(r"[.:] |\n", trial["fault"]["message"])[0].rstrip(".")
        )
    if trial["stop_reason"] == "error":
        yield FailureCause("agent stopped", "error")
    if "failed_test" in trial:
        yield FailureCause("test", trial["failed_test"])
    if check := _CHECK.search(trial["reason"] or ""):
        yield FailureCause("test", check[1])
    if 0 < (trial["reward"] or 0) < 1:
        yield FailureCause("tests", "a partial reward")
    yield FailureCause("tests", trial["reason"] or "no reason was recorded")


def _joined(parts: Sequence[Mean]) -> Mean:
    trials = sum(part.trials for part in parts)
    # Weighted before they are added, since a sum of rewards could overflow.
    return Mean(math.fsum(part.value * (part.trials / trials) for part in parts), trials)
