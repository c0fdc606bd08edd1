"""An episode is a trial as a trainer drives it."""

import math
import reprlib
from collections.abc import Callable, Collection, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from numbers import Real
from pathlib import Path
from typing import Any, Self

from terminalbench.api.training.fork.copy import fork, take_snapshot
from terminalbench.api.training.fork.snapshot import ForkError, Snapshot
from terminalbench.api.training.rollout import Rollout
from terminalbench.core.errors import UsageError
from terminalbench.tasks.task import Keys, ShellLine
from terminalbench.trial.outcome import StopReason, flag_kinds
from terminalbench.trial.record import TrialRecord
from terminalbench.trial.terminal.terminal import Observation
from terminalbench.trial.trajectory import bash_command

__all__ = ["Episode", "EpisodeResult", "ForkError", "Observation", "Snapshot"]


@dataclass(frozen=True)
class EpisodeResult:
    """This is the public view of an episode's record."""

    reward: float
    """0 also if the agent wrecked its sandbox."""
    correct: bool
    stop_reason: str
    reason: str | None
    flags: tuple[str, ...]
    tests: Mapping[str, str]
    output: str = field(repr=False)
    trajectory: Mapping[str, Any] = field(repr=False)
    raw_reward: float | None = None
    """What the tests gave, before any evidence that they were swayed."""
    rewards: Mapping[str, float] = field(default_factory=dict)
    """Each that the tests named."""


class Episode:
    """This is one live sandbox with a terminal, which a trainer types into and then grades.

    Any method raises `Fault`, and ends the episode, if a party other than the agent fails.
    """

    def __init__(self, rollout: Rollout) -> None:
        self.task_id = rollout.trial.task.id
        self._rollout, self._trial = rollout, rollout.trial

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @property
    def instruction(self) -> str:
        """It lists the task's MCP servers and skills, if it has any."""
        return self._rollout.instruction

    @property
    def observation(self) -> Observation:
        """The latest."""
        return self._rollout.observation

    @property
    def done(self) -> bool:
        """Time is up, or the shell or the sandbox is gone, so further steps do nothing."""
        return self._rollout.stop_reason is not None

    @property
    def steps_left(self) -> int:
        """This many of the task's steps follow the current one."""
        steps = self._trial.task.steps
        return len(steps) - steps.index(self._trial.current) - 1

    @property
    def backend(self) -> str:
        return self._trial.backend.name

    @property
    def directory(self) -> Path:
        """This folder has the episode's recording and result.

        Without `results_dir`, it is removed when the episode ends.
        """
        return self._trial.directory

    async def step(
        self,
        keys: str | Sequence[str] = "",
        *,
        wait: float | Sequence[float] = 0,
        message: str = "",
        until_idle: bool = False,
    ) -> Observation:
        """Type each string and wait after it, then look. `C-c` and the like are keys.

        With `until_idle`, the shell's prompt ends a wait. `message` goes into the trajectory.
        """
        texts = _each(keys, _is_text, "keys", "a string, or a list of strings")
        waits = _each(wait, _is_seconds, "wait", "seconds from 0, or a list of such")
        if isinstance(wait, Real):
            waits *= len(texts)
        if len(waits) != len(texts):
            raise UsageError(f"There are {len(texts)} strings to type, but {len(waits)} waits.")
        typed = [Keys(t, float(w), until_idle) for t, w in zip(texts, waits, strict=True)]
        return await self._type(typed, message)

    async def run(
        self, command: str, *, timeout: float | None = None, message: str = ""
    ) -> Observation:
        """Type a command line, and wait until it ends or `timeout` passes.

        The observation then has its `exit_code` and `output` too.
        """
        _require(_is_text(command), "command", "a string", command)
        is_limit = timeout in (None, math.inf) or _is_seconds(timeout)
        _require(is_limit, "timeout", "seconds from 0, or None", timeout)
        return await self._type([ShellLine(command, timeout)], message)

    async def advance(self) -> bool:
        """Grade the current step of a task with several. If another follows, begin it."""
        if has_begun := await self._rollout.advance():
            await self.step()
        return has_begun

    async def snapshot(self) -> Snapshot:
        """Capture the episode's state, from which a pool can reset any number of episodes."""
        return await take_snapshot(self._rollout)

    async def fork(self) -> "Episode":
        """A new episode in the same state. If that cannot be made, it raises `ForkError`."""
        return Episode(await fork(self._rollout))

    async def finish(self, stop_reason: str | None = None) -> EpisodeResult:
        """Run the tests, and end the sandbox. Every call gives the same result.

        `stop_reason` is for the record, if the trainer cut the episode short, as at `max_turns`.
        """
        if stop_reason and not self.done:
            if stop_reason not in [*StopReason]:
                raise UsageError(f"stop_reason must be one of {', '.join(StopReason)}.")
            self._rollout.stop_reason = StopReason(stop_reason)
        return result_of(await self._rollout.finish())

    async def close(self) -> None:
        """End the sandbox without grading. Safe to call twice."""
        await self._rollout.close()

    async def _type(self, keys: Sequence[Keys | ShellLine], message: str) -> Observation:
        _require(_is_text(message), "message", "a string", message)

        async def work() -> None:
            trajectory = self._trial.trajectory
            calls = [bash_command(k.text, getattr(k, "pause", 0)) for k in keys]
            trajectory.add_agent(message, calls)
            seen = await self._rollout.type(keys)
            trajectory.observe(seen.new_output or seen.screen)

        # If the episode is over, an earlier command's result is not this one's.
        self._rollout.observation = replace(self.observation, exit_code=None, output=None)
        await self._rollout.act(work)
        return self.observation


def _is_text(value: object) -> bool:
    return isinstance(value, str)


def _is_seconds(value: object) -> bool:
    return isinstance(value, Real) and 0 <= float(value) < math.inf


def _each(given: object, fits: Callable[[object], bool], name: str, expected: str) -> list[Any]:
    """An argument that is one value or several."""
    values = [given]
    if isinstance(given, Collection) and not isinstance(given, str | bytes | Mapping | Set):
        values = [*given]
    _require(all(map(fits, values)), name, expected, given)
    return values


def _require(holds: bool, name: str, expected: str, given: object) -> None:
    if not holds:
        raise UsageError(f"{name} must be {expected}, not {reprlib.repr(given)}.")


def result_of(ended: TrialRecord) -> EpisodeResult:
    verdicts = [step.verdict for step in ended.steps]
    return EpisodeResult(
        reward=ended.reward or 0.0,
        correct=bool(ended.correct),
        stop_reason=ended.stop_reason.value,
        reason=ended.reason,
        flags=flag_kinds(ended.flags),
        tests={name: outcome for verdict in verdicts for name, outcome in verdict.tests.items()},
        output="\n".join(verdict.output for verdict in verdicts),
        trajectory=ended.trajectory,
        raw_reward=ended.raw_reward,
        rewards=ended.rewards,
    )
