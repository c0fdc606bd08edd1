"""A run may set these for all of its tasks, in place of what their files say."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from terminalbench.tasks.task import Environment, Resources


@dataclass(frozen=True)
class Overrides:
    """A loader applies these while it reads, since a Compose file can refer to them."""

    resources: Resources = field(default_factory=Resources)
    gpus: int | None = None
    force_build: bool = False
    """A Dockerfile wins over a prebuilt image."""
    env: Mapping[str, str] = field(default_factory=dict)
    verifier_env: Mapping[str, str] = field(default_factory=dict)
    mounts: Mapping[str, Path] = field(default_factory=dict)

    def apply(self, environment: Environment, *, for_agent: bool = True) -> Environment:
        """Apply the overrides. As in Harbor, a separate verifier gets all but the mounts."""
        limits = {name: value for name, value in vars(self.resources).items() if value}
        return replace(
            environment,
            resources=replace(environment.resources, **limits),
            gpus=environment.gpus if self.gpus is None else self.gpus,
            gpu_types=environment.gpu_types if self.gpus is None else (),
            env={**environment.env, **self.env},
            mounts=self.mounts if for_agent else {},
        )


NO_OVERRIDES = Overrides()
