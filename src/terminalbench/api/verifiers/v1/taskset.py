"""This lists a dataset's tasks for verifiers. Each starts an episode, and is graded by it."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import verifiers.v1 as vf
from pydantic import Field, field_validator

from terminalbench.api.evaluation import checked_options
from terminalbench.api.training.episode import EpisodeResult
from terminalbench.api.training.pool import Pool
from terminalbench.api.verifiers.tasks import read_tasks
from terminalbench.core.errors import Fault, Party, UsageError
from terminalbench.trial.outcome import StopReason

NAME = "terminalbench"
"""The plug-in's id, and its key in a trace's `info`."""

_THEIR_STOPS = {
    "max_turns": StopReason.MAX_TURNS,
    "agent_timeout": StopReason.TIMEOUT,
    **dict.fromkeys(
        ("context_limit", "max_input_tokens", "max_output_tokens", "max_total_tokens"),
        StopReason.CONTEXT_LIMIT,
    ),
}
_IN_INFO = ("reward", "raw_reward", "correct", "stop_reason", "reason", "flags")


class TerminalTasksetConfig(vf.TasksetConfig):  # type: ignore[misc]
    """This names the tasks, and how their sandboxes run."""

    dataset: str = "terminal-bench-core==0.1.1"
    """What `tbench eval` takes as TASKS: a dataset's name, a folder or `demo`."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Those of `terminalbench.Pool`, such as `env`, `exclude` and `timeout_multiplier`."""
    ready: int = Field(0, ge=0)
    """How many sandboxes each worker keeps started."""

    @field_validator("options")
    @classmethod
    def _are_known(cls, options: dict[str, Any]) -> dict[str, Any]:
        try:
            checked_options(options)
        except UsageError as error:
            raise ValueError(str(error)) from None
        return options


class TerminalData(vf.TaskData):  # type: ignore[misc]
    """This is what a trace records of its task."""

    digest: str


class TerminalState(vf.State):  # type: ignore[misc]
    """The task hands its episode to the harness in this."""

    episode: Any = Field(None, exclude=True)


class TerminalTask(vf.Task[TerminalData, TerminalState]):  # type: ignore[misc]
    """This runs in a sandbox of ours, and leaves verifiers' runtime unused."""

    _pool: Pool | None = None

    @property
    def key(self) -> str:
        return f"{self.data.id}@{self.data.digest}"

    def in_pool(self, pool: Pool) -> Self:
        task = copy.copy(self)
        task._pool = pool
        return task

    async def setup(self, trace: Any) -> None:
        if self._pool is None:
            raise vf.TaskError(f"The tasks of {NAME} run only in its own env. Leave env.id unset.")
        with as_rollout_error():
            trace.state.episode = await self._pool.reset(self.data.id)

    async def finalize(self, trace: Any) -> None:
        if trace.state.episode is None:
            raise vf.SandboxError("The sandbox did not start within timeout.setup.")
        with as_rollout_error():
            result = await trace.state.episode.finish(_THEIR_STOPS.get(trace.stop_condition))
        _require_fair_time(trace, result)
        if result.stop_reason != StopReason.COMPLETED:
            trace.stop(result.stop_reason, override=trace.stop_condition == "agent_completed")
        trace.info[NAME] = {name: getattr(result, name) for name in _IN_INFO}
        trace.record_metric("correct", result.correct)
        trace.record_metrics({f"rewards/{name}": value for name, value in result.rewards.items()})

    @vf.reward  # type: ignore[untyped-decorator]
    async def tests(self, trace: Any) -> float:
        # verifiers scores a rollout whose stage timed out, and would take no reward for 0.
        if NAME not in trace.info:
            raise vf.TaskError("The tests did not end within timeout.finalize.")
        return float(trace.info[NAME]["reward"])


class TerminalTaskset(vf.Taskset[TerminalTask, TerminalTasksetConfig]):  # type: ignore[misc]
    """This is any dataset that `tbench eval` reads."""

    def load(self) -> Iterator[TerminalTask]:
        for task in read_tasks(self.config.dataset, self.config.options):
            prompt = task.steps[0].instruction
            data = TerminalData(id=task.id, name=task.id, prompt=prompt, digest=task.digest)
            yield TerminalTask(data, self.config.task)


@contextmanager
def as_rollout_error() -> Iterator[None]:
    """verifiers retries by the kind of error, and trainers drop a rollout that has one."""
    try:
        yield
    except Fault as fault:
        kind = vf.SandboxError if fault.party is Party.SANDBOX else vf.TaskError
        raise kind(f"{fault.party} fault: {fault.message}") from None


def _require_fair_time(trace: Any, result: EpisodeResult) -> None:
    failures = [call.error.message for call in trace.calls if call.error]
    if failures and result.stop_reason == StopReason.TIMEOUT and not result.correct:
        raise vf.ProviderError(f"Time ran out after the model's server had failed: {failures[-1]}")
