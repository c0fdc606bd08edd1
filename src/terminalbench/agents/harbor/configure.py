"""This makes a harness of one of Harbor's agents, and checks it before any trial."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import AliasChoices, Field

from terminalbench.agents.harbor.agent import HarborAgent
from terminalbench.agents.harbor.messages import AgentArguments, AgentDescription, ErrorText
from terminalbench.agents.harbor.process import call_once, fork
from terminalbench.agents.harbor.routing import for_process, gateway_variables, inherited_variables
from terminalbench.agents.harbor.session import AgentTemplate
from terminalbench.agents.harness import ConfiguredAgent, Harness
from terminalbench.agents.params import Strict, parse
from terminalbench.core.errors import UsageError
from terminalbench.core.harbor_extra import require_harbor
from terminalbench.core.redaction import is_secret_name

if TYPE_CHECKING:
    from terminalbench.models.client import Model

_NOWHERE = "http://127.0.0.1:9"
_FOR_MODELS = ("harbor.llms.litellm_config", "litellm.litellm_core_utils.default_encoding")
"""These take seconds to import, which would be on the clock of each trial."""
_SETUP_TIMEOUT = ("setup_timeout", "override_setup_timeout_sec")
_NOT_PARAMS = {
    "logs_dir": "it is in the attempt's folder",
    "logger": "what it logs is in agent.log",
    "extra_env": "use --agent-env",
    "mcp_servers": "use --mcp-config",
    "skills_dir": "use --skill",
}
_BYPASSING = {
    **dict.fromkeys(("api_base", "base_url"), "use --model-base-url"),
    **dict.fromkeys(("api_key", "model_api_key_name"), "use --model-api-key"),
    "model_name": "name the model as the MODEL argument alone",
}


class _Ours(Strict):
    """We apply these parameters ourselves. The others are the agent's kwargs."""

    max_turns: int | None = Field(default=None, ge=1)
    timeout: float | None = Field(default=None, gt=0)
    setup_timeout: float | None = Field(
        default=None, gt=0, validation_alias=AliasChoices(*_SETUP_TIMEOUT)
    )
    resume_trajectory: bool = False
    host_env: tuple[str, ...] = ()


def named_harness(name: str) -> Harness:
    from harbor.agents.factory import AgentFactory

    module = AgentFactory._AGENT_MAP[name].partition(":")[0]
    return _harness(f"harbor:{name}", name, [module])


def class_harness(path: str, kind: Any) -> Harness:
    require_harbor(path)
    if missing := sorted(kind.__abstractmethods__):
        raise UsageError(f"{path}: lacks {', '.join(missing)}, which Harbor's agents must have.")
    if path.startswith("__main__:") or "<locals>" in path:
        raise UsageError(
            f"{path}: an agent of Harbor's runs in a process of its own, so it must be imported. "
            "Define it at the top of a module, and not in a script or a notebook."
        )
    try:
        name = str(kind.name())
    except TypeError:
        raise UsageError(f"{path}: name() must be a static method.") from None
    modules = [base.__module__ for base in kind.__mro__ if base.__module__.startswith("harbor.")]
    return _harness(f"harbor:{name}", path, modules)


def _harness(name: str, source: str, modules: list[str], env: Mapping[str, str] = {}) -> Harness:
    def configure(given: Mapping[str, Any], model: "Model | None") -> ConfiguredAgent:
        ours = {k: v for k, v in given.items() if k in (*_Ours.model_fields, *_SETUP_TIMEOUT)}
        params = parse(_Ours, ours, name)
        kwargs = {k: v for k, v in given.items() if k not in ours or k == "max_turns"}
        _refuse(kwargs, has_model=model is not None)
        if unset := [one for one in params.host_env if one not in os.environ]:
            raise UsageError(f"--harness-params: host_env names {unset[0]}, which is not set.")
        environ = inherited_variables(params.host_env)
        preloaded = (
            "terminalbench.agents.harbor.worker",
            *modules,
            *(_FOR_MODELS if model else ()),
        )
        template = AgentTemplate(source, kwargs, environ, preloaded, model)
        about = _describe(name, template, env)
        if params.resume_trajectory and not about.capabilities["resume"]:
            raise UsageError(f"--harness-params: resume_trajectory: {name} cannot resume.")
        agent = HarborAgent(
            name, template, about, params.max_turns, params.setup_timeout, params.resume_trajectory
        )
        named = [*((one, environ[one]) for one in params.host_env), *_leaves(kwargs)]
        secrets = [value for key, value in named if isinstance(value, str) and is_secret_name(key)]
        prepare = model.endpoint if model else None
        settings = {"agent_timeout": params.timeout}
        return ConfiguredAgent(agent, settings, about.digest, secrets, prepare)

    return Harness(name, "optional", configure, with_env=partial(_harness, name, source, modules))


def _refuse(kwargs: Mapping[str, Any], *, has_model: bool) -> None:
    if key := next((key for key in kwargs if key in _NOT_PARAMS), None):
        raise UsageError(f"--harness-params: {key} is not yours to set: {_NOT_PARAMS[key]}.")
    if not has_model:
        return
    tables = (kwargs, *(kwargs.get(name) for name in ("llm_kwargs", "llm_call_kwargs")))
    for table in (one for one in tables if isinstance(one, Mapping)):
        if key := next((key for key in table if key in _BYPASSING), None):
            raise UsageError(
                f"--harness-params: {key} would bypass the gateway: {_BYPASSING[key]}."
            )
    if kwargs.get("llm_backend", "litellm") != "litellm":
        raise UsageError("--harness-params: llm_backend would bypass the gateway. Remove it.")


def _leaves(table: Mapping[str, Any]) -> Iterator[tuple[str, object]]:
    for key, value in table.items():
        yield from _leaves(value) if isinstance(value, Mapping) else [(str(key), value)]


def _describe(name: str, template: AgentTemplate, env: Mapping[str, str]) -> AgentDescription:
    """The agent is made once, as for a trial, but with no gateway behind its address."""
    model = template.model.settings.name if template.model else None
    routes = gateway_variables(model, _NOWHERE, "tbench-no-trial") if model else {}
    environ = {**for_process(env), **template.environ, **routes}
    with tempfile.TemporaryDirectory(prefix="tbench-") as scratch:
        channel = fork(environ, Path(scratch, "log"), template.preloaded)
        given = AgentArguments(template.source, template.kwargs, model, Path(scratch), env)
        answer = call_once(channel, "describe", given)
        if answer.error:
            raise UsageError(_worded(name, answer.error, Path(scratch, "log")))
    assert isinstance(answer.value, AgentDescription)
    return answer.value


def _worded(name: str, error: ErrorText, log: Path) -> str:
    if error.kind == "UnservedProtocol":
        return (
            f"{name} speaks only {error.message}, which the gateway does not. To run it unmetered, "
            "leave MODEL out, and give model_name in --harness-params and its key in --agent-env."
        )
    if error.kind in ("ValueError", "UsageError"):
        return f"{name}: {error.message}"
    if error.kind == "Crash" and log.exists():
        return f"{name} cannot be made: {error.message}. {log.read_text(errors='replace')[-500:]}"
    message = f"{name} cannot be made: {error}."
    if error.kind == "KeyError":
        message += " It sees only the variables that --agent-env and host_env name."
    return message
