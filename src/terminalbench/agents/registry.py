"""The agents that can be named on the command line. Each is imported only when chosen."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from terminalbench.agents.protocol import Agent
from terminalbench.errors import UsageError, suggest

if TYPE_CHECKING:
    from terminalbench.models.model import Model

NEEDS_MODEL = {"oracle": False, "nop": False, "terminus2": True}
_ALIASES = {"terminus-2": "terminus2", "terminus_2": "terminus2"}


@dataclass(frozen=True)
class Configured:
    agent: Agent
    trial_settings: Mapping[str, Any] = field(default_factory=dict)
    """The fields of `TrialSettings` that its parameters decide."""
    prompt_digest: str | None = None


def agent_name(given: str) -> str:
    name = _ALIASES.get(given, given)
    if name not in NEEDS_MODEL:
        known = ", ".join(NEEDS_MODEL)
        raise UsageError(
            f"There is no harness {given!r}; there are {known}.{suggest(given, NEEDS_MODEL)}"
        )
    return name


def configure_agent(name: str, params: Mapping[str, Any], model: "Model | None") -> Configured:
    if model is not None:
        return _terminus2(params, model)
    from terminalbench.agents.reference import Nop, Oracle

    if params:
        raise UsageError(f"--harness-params: {name} takes none, but got {', '.join(params)}.")
    return Configured(Oracle() if name == "oracle" else Nop())


def _terminus2(given: Mapping[str, Any], model: "Model") -> Configured:
    from pydantic import ValidationError

    from terminalbench.agents.terminus2.agent import Terminus2
    from terminalbench.agents.terminus2.params import Terminus2Params

    try:
        params = Terminus2Params.model_validate(given)
    except ValidationError as error:
        problems = []
        for problem in error.errors():
            key = ".".join(map(str, problem["loc"]))
            if problem["type"] == "extra_forbidden":
                hint = suggest(key, Terminus2Params.model_fields)
                problems.append(f"terminus2 has no parameter {key!r}.{hint}")
            else:
                problems.append(f"{key}: {problem['msg']}.".removeprefix(": Value error, "))
        raise UsageError(f"--harness-params: {' '.join(problems)}") from None
    agent = Terminus2(model, params)
    settings: dict[str, Any] = {"terminal_size": (params.tmux_pane_width, params.tmux_pane_height)}
    if params.timeout:
        settings["agent_timeout"] = params.timeout
    return Configured(agent, settings, agent.prompt_digest)
