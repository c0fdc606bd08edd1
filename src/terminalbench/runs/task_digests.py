"""These digests tell what the agent meets in a task from how its work is graded."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import fields, is_dataclass, replace

from terminalbench.core.redaction import Redactor
from terminalbench.tasks.task import Task
from terminalbench.tasks.tree import Tree

_OF_THE_TESTS = ("verifier", "artifacts")


def agent_digest(task: Task, redactor: Redactor, *, is_reference: bool) -> str:
    """It covers all but the tests. The solution counts only where it is the agent."""
    left_out = (*_OF_THE_TESTS, *(() if is_reference else ("solution",)))
    steps = (
        replace(step, agent=replace(step.agent, network=task.agent_network(step)))
        for step in task.steps
    )
    environment = replace(task.environment, mounts={})  # The run records what those hold.
    return _digest([environment, *(_fields(step, left_out) for step in steps)], redactor)


def tests_digest(task: Task, redactor: Redactor) -> str:
    steps = ([getattr(step, name) for name in _OF_THE_TESTS] for step in task.steps)
    return _digest([task.reward_strategy, *steps], redactor)


def _digest(parts: list[object], redactor: Redactor) -> str:
    """A passed variable's value leaves no trace in it."""
    text = json.dumps(redactor.data(_plain(parts)), sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()


def _plain(value: object) -> object:
    if isinstance(value, Tree):
        return value.digest
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [*map(_plain, value)]
    # The time that a build may take changes no score.
    return _plain(_fields(value, ("start_timeout",))) if is_dataclass(value) else value


def _fields(value: object, left_out: tuple[str, ...]) -> dict[str, object]:
    """Without those at their defaults, so that a field which a release adds changes no digest."""
    assert is_dataclass(value)
    kept = (one for one in fields(value) if one.compare and one.name not in left_out)
    usual = {
        one.name: one.default_factory() if callable(one.default_factory) else one.default
        for one in kept
    }
    return {name: item for name in usual if (item := getattr(value, name)) != usual[name]}
