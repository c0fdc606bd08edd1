"""What a name on the command line stands for, before and after it has its parameters."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from terminalbench.agents.protocol import Agent

if TYPE_CHECKING:
    from terminalbench.models.client import Model
    from terminalbench.models.providers import ApiProtocol


@dataclass(frozen=True)
class Configured:
    agent: Agent
    trial_settings: Mapping[str, Any] = field(default_factory=dict)
    """The fields of `TrialSettings` that its parameters decide."""
    prompt_digest: str | None = None
    secrets: Sequence[str] = ()
    prepare: Callable[[], Awaitable[object]] | None = None
    """Slow work that is done once, before any trial's clock runs."""


@dataclass(frozen=True)
class Harness:
    name: str
    model: Literal["required", "optional", "none"]
    configure: Callable[[Mapping[str, Any], "Model | None"], Configured]
    protocol: "ApiProtocol | None" = None
    """The only one that it speaks."""
