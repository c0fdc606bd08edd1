"""This calls one of Harbor's agents as Harbor's own trial does. It runs in the agent's process."""

import difflib
import logging
import os
import sys
import uuid
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

from harbor.agents.installed.base import BaseInstalledAgent
from harbor.models.agent.context import AgentContext
from harbor.models.task.config import EnvironmentConfig, MCPServerConfig
from harbor.models.trial.paths import TrialPaths
from harbor.utils.logger import logger

from terminalbench.agents.harbor.classes import digest, known_kwargs, load_class, takes
from terminalbench.agents.harbor.environment import SandboxEnvironment
from terminalbench.agents.harbor.messages import AgentArguments, AgentDescription
from terminalbench.agents.harbor.routing import PROTOCOLS, routed_name
from terminalbench.sandbox.commands import BoundedOutput, Result
from terminalbench.sandbox.protocol import Command, Sandbox
from terminalbench.tasks.task import McpServer
from terminalbench.tasks.tree import Tree
from terminalbench.trial.artifacts import write_files

Caller = Callable[..., Awaitable[Any]]


class UnservedProtocol(Exception):
    """The agent speaks none of the gateway's protocols."""


class _Files:
    """This is all of a sandbox that an environment uses, but for its commands."""

    def __init__(self, call: Caller) -> None:
        self._call = call

    async def upload(self, files: Tree, folder: str) -> None:
        await self._call("upload", files, folder)

    async def download(self, path: str, limit: int, service: str | None = None) -> Any:
        return await self._call("download", path, limit, service)


class _TrialEnvironment(SandboxEnvironment):
    """The harness carries out what the agent asks of this, on the trial's sandbox."""

    call: Caller

    @property
    def sandbox(self) -> Sandbox:
        return cast(Sandbox, _Files(self.call))

    async def run(self, command: Command, timeout: float | None, output: BoundedOutput) -> Result:
        return cast(Result, await self.call("run", command, timeout))

    async def start(self, force_build: bool) -> None:
        raise RuntimeError("The harness starts the environment.")

    async def stop(self, delete: bool) -> None:
        raise RuntimeError("The harness stops the environment.")


class Driver:
    """The harness calls these methods by name."""

    def __init__(self, call: Caller) -> None:
        self._call = call
        self._context = AgentContext()

    async def describe(self, given: AgentArguments) -> AgentDescription:
        """Raises whatever would keep the agent from starting in any trial."""
        kind, modules = load_class(given.source)
        connection = kind.MODEL_CONNECTION
        formats = {one.value for one in connection.supported_api_formats} if connection else ()
        if given.model and formats and not formats & PROTOCOLS:
            raise UnservedProtocol(", ".join(sorted(formats)))
        if connection and not (given.model or given.kwargs.get("model_name")):
            raise ValueError("it needs a model. Name one after it.")
        kwargs = self._kwargs(kind, given)
        if not kind.options_model:  # Such a class may read any keyword, so only slips are refused.
            known = known_kwargs(kind)
            for name in kwargs.keys() - known:
                if close := difflib.get_close_matches(name, known, n=1, cutoff=0.85):
                    raise ValueError(f"it has no parameter {name!r}. Did you mean {close[0]!r}?")
        agent = self._make(kind, given)
        common = ("model_name", "model_api_format", "skip_model_parsing", "load_trajectory")
        kind.preflight({k: v for k, v in kwargs.items() if k not in common}, given.env)
        return AgentDescription(
            agent.version(),
            digest(kind, modules, given.kwargs),
            kind.capabilities.model_dump(mode="json"),
            kind.DEFAULT_SETUP_TIMEOUT_SEC,
            issubclass(kind, BaseInstalledAgent),
            connection is not None,
            takes(kind, "max_turns"),
        )

    async def create(self, given: AgentArguments) -> str:
        """Gives the digest of the class as it is now."""
        logging.basicConfig(stream=sys.stderr, format="%(asctime)s %(levelname)s %(message)s")
        kind, modules = load_class(given.source)
        self._agent = agent = self._make(kind, given)
        self._loads = agent.load_trajectory is not None
        agent.context_id = uuid.uuid4()
        name = f"{given.task}__{agent.context_id.hex[:7]}"
        agent.session_id = f"{name}__agent"
        config = EnvironmentConfig(**given.environment)
        paths = TrialPaths(given.folder)
        self._environment = _TrialEnvironment(
            given.folder, given.task, f"{name}__env", paths, config, logger
        )
        self._environment.call, self._environment.context_id = self._call, agent.context_id
        return digest(kind, modules, given.kwargs)

    async def set_up(self, user: str | None) -> str | None:
        """Gives the version, which an installer may only now know."""
        agent, environment = self._agent, self._environment
        with environment.with_default_user(user), environment.scoped_exec_env(agent.extra_env):
            await agent.setup(environment=environment)
        return cast(str | None, agent.version())

    async def run(self, instruction: str, user: str | None, online: bool, resumes: bool) -> None:
        agent, environment = self._agent, self._environment
        work = agent.load if self._loads else agent.resume if resumes else agent.run
        self._loads, self._context = False, AgentContext()
        with environment.with_default_user(user), environment.scoped_exec_env(agent.extra_env):
            await agent.set_web_tools_disabled(not online, environment)
            await work(instruction=instruction, environment=environment, context=self._context)

    async def report(self, logs: Tree) -> dict[str, Any]:
        """Gives the context of the latest step, once the agent has its logs from the sandbox."""
        write_files(logs, self._agent.logs_dir)
        if self._context.is_empty():
            self._agent.populate_context_post_run(self._context)
        return cast(dict[str, Any], self._context.model_dump(mode="json", fallback=repr))

    def _kwargs(self, kind: Any, given: AgentArguments) -> dict[str, Any]:
        """The gateway applies `max_turns` for an agent that has no such option."""
        return {k: v for k, v in given.kwargs.items() if k != "max_turns" or takes(kind, k)}

    def _make(self, kind: Any, given: AgentArguments) -> Any:
        logs = TrialPaths(given.folder).agent_dir
        logs.mkdir(exist_ok=True)
        history = given.history and _written(given.folder / "trajectory.json", given.history)
        inputs = {
            "mcp_servers": _servers(given.mcp_servers),
            "skills_dir": given.skills_dir,
            "load_trajectory": history,
        }
        arguments = {
            "model_name": given.model and _model_name(kind, given.model),
            **{name: value for name, value in inputs.items() if value},
            **self._kwargs(kind, given),
        }
        return kind(logs_dir=logs, logger=logger, extra_env=dict(given.env), **arguments)


def _model_name(kind: Any, name: str) -> str:
    routed = routed_name(name, is_installed=issubclass(kind, BaseInstalledAgent))
    if routed.startswith("litellm_proxy/") and routed != name:
        from harbor.llms.litellm_config import litellm

        # Terminus 2 summarises by the context's size, which LiteLLM knows by the first name.
        with suppress(Exception):
            known = litellm.get_model_info(name) | {"litellm_provider": "litellm_proxy"}
            litellm.register_model({routed: known})
    return routed


def _written(path: Path, content: bytes | str) -> str:
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return str(path)


def _servers(servers: Sequence[McpServer]) -> list[Any]:
    configs = []
    for number, server in enumerate(servers):
        headers = {}
        for place, (name, value) in enumerate(server.headers.items()):
            variable = f"TBENCH_MCP_AUTH_{number}_{place}"  # Harbor takes no literal credential.
            os.environ[variable], headers[name] = value, f"${{{variable}}}"
        assigned = [f"{name}={value}" for name, value in server.env.items()]
        command, *args = (["env", *assigned] if assigned else []) + list(server.argv or [""])
        place_of = {"url": server.url} if server.url else {"command": command, "args": args}
        configs.append(
            MCPServerConfig(
                name=server.name, transport=server.transport, headers=headers, **place_of
            )
        )
    return configs
