"""This makes one reward for an attempt from those of its steps."""

import math
from collections.abc import Mapping, Sequence

from terminalbench.tasks.task import Task
from terminalbench.trial.outcome import StepResult


def combine(task: Task, steps: Sequence[StepResult]) -> tuple[float | None, dict[str, float]]:
    """The headline reward and the named ones, over the steps that ran, as Harbor has it."""
    verdicts = [step.verdict for step in (steps[-1:] if task.reward_strategy == "final" else steps)]
    headlines = [verdict.reward for verdict in verdicts if verdict.reward is not None]
    if not verdicts or len(headlines) < len(verdicts):
        return None, {}
    names = dict.fromkeys(name for verdict in verdicts for name in verdict.rewards)
    rewards = {
        name: _mean([verdict.rewards.get(name, 0) for verdict in verdicts]) for name in names
    }
    return _mean(headlines), rewards


def _mean(values: Sequence[float]) -> float:
    return math.fsum(values) / len(values)


def reaches(rewards: Mapping[str, float], minimum: Mapping[str, float]) -> bool:
    return all(rewards.get(name, -math.inf) >= value for name, value in minimum.items())
