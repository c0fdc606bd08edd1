"""A session runs one agent on a TaskSpec's workspace. A workspace can also be judged alone."""

import asyncio
import os
import tempfile
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from terminalbench.agents.protocol import attempt
from terminalbench.api.evaluation import harness_name
from terminalbench.api.specs import TaskSpec, as_task
from terminalbench.api.workspace import MAX_WORKSPACE_BYTES, read_workspace, update_workspace
from terminalbench.runs.config import RunConfig
from terminalbench.runs.overrides import with_overrides
from terminalbench.runs.setup import set_up_run
from terminalbench.sandbox.registry import backend_name
from terminalbench.tasks.load import TaskSet
from terminalbench.trial.record import TrialRecord

SandboxMode = Literal["auto", "native", "docker", "harbor", "prime", "inproc"]

_BLUEPRINT_TURNS = 20


@dataclass(frozen=True)
class Provider:
    """This names a model. What is left out comes from the providers' usual variables."""

    model: str
    base_url: str | None = None
    api_key: str | None = field(default=None, repr=False)
    protocol: str | None = None
    params: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class AgentSpec:
    """This names an agent and its parameters."""

    harness: str | type = "tools"
    params: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Verdict:
    """This says whether the acceptance command passed, and why."""

    kind: Literal["aligned", "failed"]
    reason: str


@dataclass(frozen=True)
class AcceptanceResult:
    """This is what the acceptance command did."""

    verdict: Verdict
    exit_code: int
    """1 also if the command took too long or printed too much."""
    output: str
    duration_ms: float


@dataclass(frozen=True)
class SessionResult(AcceptanceResult):
    """This adds what the agent did before that."""

    stop_reason: str
    trajectory: Mapping[str, Any]


@dataclass(frozen=True)
class Session:
    """This is a TaskSpec with a workspace and a model, ready for an agent."""

    spec: TaskSpec
    workspace_root: Path
    provider: Provider | None
    sandbox_mode: SandboxMode
    image: str | None

    async def run(self, agent: AgentSpec | None = None) -> SessionResult:
        """Let the agent work, run the acceptance command, and copy the workspace back.

        Raises `Fault` if there is no verdict.
        """
        ended = await _attempt(self, agent or AgentSpec(), copy_back=True)
        return SessionResult(
            **vars(_acceptance(ended)),
            stop_reason=ended.stop_reason.value,
            trajectory=ended.trajectory,
        )


class Blueprint(NamedTuple):
    """This pairs a session with the agent to run in it."""

    session: Session
    agent_spec: AgentSpec


def build_session(
    spec: TaskSpec,
    workspace_root: str | os.PathLike[str],
    provider: Provider | None = None,
    *,
    sandbox_mode: SandboxMode = "auto",
    image: str | None = None,
) -> Session:
    """Nothing starts until `Session.run`, and nothing outlives it."""
    backend_name(sandbox_mode)
    return Session(spec, Path(workspace_root).absolute(), provider, sandbox_mode, image)


def make_terminal_bench_blueprint(
    spec: TaskSpec,
    workspace_root: str | os.PathLike[str],
    provider: Provider,
    *,
    sandbox_mode: SandboxMode = "auto",
    image: str | None = None,
    max_turns: int = _BLUEPRINT_TURNS,
) -> Blueprint:
    """A session, and the `tools` agent to run in it."""
    session = build_session(spec, workspace_root, provider, sandbox_mode=sandbox_mode, image=image)
    return Blueprint(session, AgentSpec("tools", {"max_turns": max_turns}))


async def run_acceptance(
    spec: TaskSpec,
    workspace_root: str | os.PathLike[str],
    *,
    sandbox_mode: SandboxMode = "auto",
    image: str | None = None,
) -> AcceptanceResult:
    """Run the acceptance command on a copy of the workspace, which stays as it is."""
    session = build_session(spec, workspace_root, sandbox_mode=sandbox_mode, image=image)
    return _acceptance(await _attempt(session, AgentSpec("nop"), copy_back=False))


def make_acceptance_evaluator(
    spec: TaskSpec,
    workspace_root: str | os.PathLike[str],
    *,
    sandbox_mode: SandboxMode = "auto",
    image: str | None = None,
) -> Callable[[], Awaitable[Verdict]]:
    """Make a function that judges the workspace as it is at the time of each call."""

    async def judge() -> Verdict:
        result = await run_acceptance(spec, workspace_root, sandbox_mode=sandbox_mode, image=image)
        return result.verdict

    return judge


async def _attempt(session: Session, agent: AgentSpec, *, copy_back: bool) -> TrialRecord:
    root, provider = session.workspace_root, session.provider or Provider("")
    files = await asyncio.to_thread(read_workspace, root)
    config = RunConfig(
        session.spec.id,
        harness_name(agent.harness),
        provider.model or None,
        env=session.sandbox_mode,
        image=session.image,
        harness_params=agent.params,
        model_base_url=provider.base_url,
        model_api_key=provider.api_key,
        model_api_protocol=provider.protocol,
        model_params=provider.params,
        keep_changes_mb=0,
    )
    tasks = with_overrides(TaskSet(config.tasks, (as_task(session.spec, files),)), config)
    [task] = tasks.tasks

    async def bring_back() -> None:
        after = await trial.sandbox.download(".", MAX_WORKSPACE_BYTES)
        await asyncio.to_thread(update_workspace, root, files, after)

    async with set_up_run(config, tasks) as setup:
        await setup.prepare()
        with tempfile.TemporaryDirectory(prefix="tbench-") as records:
            trial = setup.trial(task, Path(records), setup.agent_info)
            ended = await attempt(setup.agent, trial, bring_back if copy_back else None)
    ended.require_verdict(setup.settings.redactor)
    return ended


def _acceptance(ended: TrialRecord) -> AcceptanceResult:
    milliseconds = ended.metrics.seconds.verifier * 1000
    tested = ended.steps[-1].verdict if ended.steps else None
    output = tested.output if tested else ""
    if ended.correct:
        verdict = Verdict("aligned", "the acceptance command exited with 0")
        return AcceptanceResult(verdict, 0, output, milliseconds)
    code = (tested and tested.exit_code) or 1
    return AcceptanceResult(Verdict("failed", ended.reason or ""), code, output, milliseconds)
