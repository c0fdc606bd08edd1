"""A harness is what a name on the command line stands for. Its parameters make it an agent."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from terminalbench.agents.protocol import Agent

if TYPE_CHECKING:
    from terminalbench.models.client import Model
    from terminalbench.models.providers import ApiProtocol


@dataclass(frozen=True)
class ConfiguredAgent:
    """This is an agent with its parameters applied, and what it needs of the run."""

    agent: Agent
    trial_settings: Mapping[str, Any] = field(default_factory=dict)
    """The fields of `TrialSettings` that its parameters decide."""
    prompt_digest: str | None = None
    secrets: Sequence[str] = ()
    prepare: Callable[[], Awaitable[object]] | None = None
    """Slow work that is done once, before any trial's clock runs."""
    code_digest: str | None = None
    """Of the user's code that it uses, beyond what `prompt_digest` covers."""
    changed_file: Callable[[str, str], str | None] | None = None
    """Given an entry of an earlier trial's `read_files`, this gives its path if it differs now."""


@dataclass(frozen=True)
class Harness:
    """This is a kind of agent, which may or may not take a model."""

    name: str
    model: Literal["required", "optional", "none"]
    configure: Callable[[Mapping[str, Any], "Model | None"], ConfiguredAgent]
    protocol: "ApiProtocol | None" = None
    """The only one that it speaks."""
    with_env: "Callable[[Mapping[str, str]], Harness] | None" = None
    """For one that needs the variables of `--agent-env` to be configured."""
