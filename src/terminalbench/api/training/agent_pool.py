"""An agent pool lets one of our harnesses work with the trainer's server, and gives its tokens."""

import asyncio
import os
import tempfile
import uuid
from collections.abc import Mapping
from contextlib import AsyncExitStack, ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from terminalbench.agents.protocol import attempt
from terminalbench.api.evaluation import checked_options, harness_name
from terminalbench.api.training.episode import EpisodeResult, result_of
from terminalbench.api.training.warm_pool import FOR_RUNS_ONLY, NOT_OPEN, task_named
from terminalbench.core.aio import BackgroundTasks, uninterrupted
from terminalbench.core.errors import Fault, Party, UsageError
from terminalbench.core.json_type import Json
from terminalbench.core.paths import absolute_path
from terminalbench.runs.config import make_config
from terminalbench.runs.executors import local_concurrency
from terminalbench.runs.loading import load_tasks
from terminalbench.runs.plan import file_name
from terminalbench.runs.records import write_result
from terminalbench.runs.setup import RunSetup, set_up_run
from terminalbench.sandbox.limits import Shortfalls
from terminalbench.tasks.task import Task
from terminalbench.trial.segments import Segment, segments_of
from terminalbench.trial.trajectory import conversations_of

__all__ = ["AgentPool", "AgentRollout", "Segment"]

_PROTOCOL = "openai-chat"
_DEFAULTS = {
    "keep_changes_mb": 0,
    "model_api_protocol": _PROTOCOL,
    "model_params": {"return_token_ids": True, "logprobs": True},
}


@dataclass(frozen=True, kw_only=True)
class AgentRollout(EpisodeResult):
    """This is an attempt's verdict, with the tokens that led to it."""

    task_id: str
    segments: tuple[Segment, ...] = field(repr=False)
    """The main conversation's first. Each sampled token has a mask of 1 in exactly one."""


class AgentPool:
    """This rolls an agent out on tasks. Use it in `async with`, whose end stops its rollouts."""

    def __init__(
        self, tasks: str | os.PathLike[str], harness: str | type, model: str, **options: Any
    ) -> None:
        given = checked_options(options)
        for name in given:
            if name in (*FOR_RUNS_ONLY, "executor"):
                raise UsageError(f"{name} is for a whole run. Leave it out.")
        if given.get("model_api_protocol", _PROTOCOL) != _PROTOCOL:
            raise UsageError(
                f"model_api_protocol: only {_PROTOCOL} gives token ids. Leave it out: whatever "
                "the agent speaks is translated."
            )
        if not model:
            raise UsageError("model: give the name by which your server knows the policy.")
        self._keeps_logs = "results_dir" in given
        self._config = make_config(
            os.fspath(tasks), harness_name(harness), model, [_DEFAULTS, given]
        )
        self._loaded = load_tasks(self._config)
        self._tasks = {task.id: task for task in self._loaded.tasks}
        self._under_way = BackgroundTasks()
        self._shortfalls = Shortfalls()
        self._setup: RunSetup | None = None

    @property
    def task_ids(self) -> tuple[str, ...]:
        return tuple(self._tasks)

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            setup = await stack.enter_async_context(set_up_run(self._config, self._loaded))
            await setup.prepare()
            self._room = asyncio.Semaphore(local_concurrency(setup))
            self._setup, self._stack = setup, stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._setup = None
        await uninterrupted(self._close())

    async def roll_out(self, task_id: str) -> AgentRollout:
        """Make one attempt, once there is room for it. Raises `Fault` if it has no verdict."""
        if self._setup is None:
            raise UsageError(NOT_OPEN)
        task = task_named(task_id, self._tasks)
        return await self._under_way.start(self._attempt(self._setup, task))

    async def _attempt(self, setup: RunSetup, task: Task) -> AgentRollout:
        async with self._room, setup.backends[task.id].reserve(task):
            with ExitStack() as stack:
                root = (
                    absolute_path(self._config.results_dir)
                    if self._keeps_logs
                    else stack.enter_context(tempfile.TemporaryDirectory(prefix="tbench-"))
                )
                folder = Path(root, file_name(task.id), uuid.uuid4().hex[:12])
                ended = await attempt(setup.agent, setup.trial(task, folder, setup.agent_info))
                if self._keeps_logs:
                    write_result(folder, ended, setup.settings.redactor)
        self._shortfalls.warn(task.environment.resources, ended.conditions.enforced)
        ended.require_verdict(setup.settings.redactor)
        segments = _checked_segments(ended.trajectory)
        return AgentRollout(**vars(result_of(ended)), task_id=task.id, segments=segments)

    async def _close(self) -> None:
        async with self._stack:
            self._under_way.cancel()
            await self._under_way.wait()


def _checked_segments(trajectory: Mapping[str, Any]) -> tuple[Segment, ...]:
    """Raises unless the server gave the tokens of every reply."""
    model = trajectory["agent"]["model_name"]
    conversations = [
        [step for step in one["steps"] if step.get("model_name") == model and _is_sampled(step)]
        for one in conversations_of(trajectory)
    ]
    lacks = [_lack(step["metrics"]) for steps in conversations for step in steps]
    if not lacks:
        raise Fault(Party.MODEL, f"{model} finished no reply, so there is nothing to train on.")
    if all(lacks):
        raise UsageError(
            f"The server of {model} gave no {lacks[0]}. Training needs one that answers "
            '"return_token_ids": true and "logprobs": true over Chat Completions, as vLLM does.'
        )
    if lack := next(filter(None, lacks), None):
        raise Fault(Party.MODEL, f"The server of {model} gave no {lack} for one of its replies.")
    return tuple(segment for steps in conversations for segment in segments_of(steps))


def _is_sampled(step: Json) -> bool:
    """A reply that was cut off or garbled may lack its tokens, but the agent did not act on it."""
    metrics = step.get("metrics", {})
    is_empty = not (step["message"] or step.get("tool_calls") or metrics.get("completion_tokens"))
    is_unused = is_empty or step.get("extra", {}).get("cut_off")
    return bool(metrics) and not (is_unused and _lack(metrics))


def _lack(metrics: Json) -> str | None:
    if not (metrics.get("prompt_token_ids") and metrics.get("completion_token_ids")):
        return "token ids"
    logprobs = metrics.get("logprobs", ())
    if len(logprobs) != len(metrics["completion_token_ids"]) or None in logprobs:
        return "log-probability for each token"
    return None
