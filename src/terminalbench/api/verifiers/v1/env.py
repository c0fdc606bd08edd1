"""This env keeps a pool open while verifiers serves it, and gives each task to one agent."""

import asyncio
from contextlib import AsyncExitStack
from typing import Any, Self

import verifiers.v1 as vf
from pydantic import model_validator

from terminalbench.api.training.pool import Pool
from terminalbench.api.verifiers.v1.harness import TerminalHarnessConfig
from terminalbench.api.verifiers.v1.taskset import NAME, TerminalTask


class TerminalEnvConfig(vf.EnvConfig):  # type: ignore[misc]
    """The agent's runtime is the one that starts nothing, since the sandbox is ours."""

    agent: vf.AgentConfig = vf.AgentConfig(
        harness=TerminalHarnessConfig(), runtime=vf.SubprocessConfig(), max_turns=100
    )

    @model_validator(mode="after")
    def _uses_our_sandbox(self) -> Self:
        if not isinstance(self.agent.harness, TerminalHarnessConfig | None):
            raise ValueError(
                f"agent.harness: {self.agent.harness.id} would work outside the task's sandbox. "
                f"Leave its id unset, or make it {NAME}."
            )
        if not isinstance(self.agent.runtime, vf.SubprocessConfig):
            raise ValueError(
                "agent.runtime: the tasks would not run there. Leave it unset, and name the back "
                "end in taskset.options.env."
            )
        return self


class TerminalEnv(vf.Env[TerminalEnvConfig]):  # type: ignore[misc]
    """Each of a trainer's workers has one of these, with a pool of its own."""

    def __init__(self, config: TerminalEnvConfig) -> None:
        super().__init__(config)
        self._stack = AsyncExitStack()

    async def start(self) -> None:
        tasks = self.config.taskset
        pool = await asyncio.to_thread(Pool, tasks.dataset, ready=tasks.ready, **tasks.options)
        self._pool = await self._stack.enter_async_context(pool)

    async def stop(self) -> None:
        await self._stack.aclose()

    async def run(self, task: TerminalTask, agents: Any) -> None:
        await agents.agent.run(task.in_pool(self._pool))
