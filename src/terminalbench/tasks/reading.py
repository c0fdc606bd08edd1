"""A loader notes here what it learns while it reads one task, whatever the format."""

import hashlib
import json
import logging
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Literal, get_args

from terminalbench.core.errors import UsageError
from terminalbench.tasks.overrides import NO_OVERRIDES, Overrides
from terminalbench.tasks.task import Environment, Feature, Lack, Requirement, Step, Task

# Replacing a shorter value, such as `1`, would garble messages and protect nothing.
_SHORTEST_SECRET = 4


class Reading:
    """A reading collects a task's digest, requirements, warnings and problems.

    The problems are raised together, so that the task's author sees them at once.
    """

    def __init__(
        self, path: Path, environ: Mapping[str, str], overrides: Overrides = NO_OVERRIDES
    ) -> None:
        self.path, self.overrides = path, overrides
        self.problems: list[str] = []
        self._environ = environ
        self.from_host: dict[str, str] = {}
        self.unpassed: dict[str, Lack] = {}
        self._warnings: list[str] = []
        self._needs: list[Requirement] = []
        self._parts: set[str] = set()

    def warn(self, message: str) -> None:
        self._warnings.append(message)

    def need(self, feature: Feature, setting: str) -> None:
        self._needs.append(Requirement(feature, setting))

    def host_variable(self, name: str) -> str | None:
        """Return a variable that the user passes, or note its absence and return None.

        If the variable has no default, the caller says so.
        """
        if (value := self.passed_variable(name)) is None:
            self.lacks(name, "default")
        return value

    def passed_variable(self, name: str) -> str | None:
        """Return a variable that the user passes, without noting its absence."""
        value = self._environ.get(name)
        if value is not None:
            self.from_host[name] = value
        return value

    def lacks(self, name: str, lack: Lack) -> None:
        self.unpassed[name] = max(lack, self.unpassed.get(name, lack), key=get_args(Lack).index)

    def record(self, part: str, content: object) -> None:
        """Add to the digest. Pass what the task's files say, never a value from the host."""
        text = json.dumps([part, content], sort_keys=True, default=str)
        self._parts.add(hashlib.sha256(text.encode()).hexdigest())

    def check(self) -> None:
        if self.problems:
            raise UsageError(self.report())

    def report(self) -> str:
        return "\n".join(self._without_secrets(self.problems))

    def task(
        self,
        task_id: str,
        environment: Environment,
        steps: Iterable[Step],
        *,
        name: str | None = None,
        category: str | None = None,
        difficulty: str | None = None,
        tags: Iterable[str] = (),
        reward_strategy: Literal["mean", "final"] = "mean",
    ) -> Task:
        self.check()
        if self.overrides.gpus:
            self.need(Feature.GPU, f"--override-gpus {self.overrides.gpus}")
        if given := self.overrides.verifier_env:
            steps = [
                replace(step, verifier=replace(step.verifier, env={**step.verifier.env, **given}))
                for step in steps
            ]
        task = Task(
            id=task_id,
            digest=hashlib.sha256("".join(sorted(self._parts)).encode()).hexdigest(),
            path=self.path.absolute(),
            environment=environment,
            steps=tuple(steps),
            reward_strategy=reward_strategy,
            requirements=tuple(dict.fromkeys(self._needs)),
            category=category,
            difficulty=difficulty,
            tags=tuple(dict.fromkeys(tags)),
            warnings=self._without_secrets(self._warnings),
            name=name,
            host_variables=tuple(sorted(self.from_host)),
            unpassed_variables=self.unpassed,
        )
        if environment.compose and not all(policy.is_public for policy in task.networks):
            compose = replace(environment.compose, has_raw_sockets=False)
            return replace(task, environment=replace(environment, compose=compose))
        return task

    def _without_secrets(self, messages: list[str]) -> tuple[str, ...]:
        """Settings are quoted as written, but a path in a message may have been interpolated."""
        for name, value in sorted(self.from_host.items(), key=lambda item: -len(item[1])):
            if len(value) >= _SHORTEST_SECRET and value not in str(self.path):
                messages = [message.replace(value, f"${{{name}}}") for message in messages]
        return tuple(dict.fromkeys(messages))


class LoggedReading(Reading):
    """This reads a user's own file. It has no task to keep warnings in, so it logs them."""

    def warn(self, message: str) -> None:
        logging.getLogger(__name__).warning("%s", message)
