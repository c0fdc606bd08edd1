"""All of one Docker back end's sandboxes share a daemon and its resources."""

import json
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from terminalbench.sandbox import confinement
from terminalbench.sandbox.docker.cli import Cli
from terminalbench.sandbox.docker.endpoint import proxy_variables
from terminalbench.sandbox.docker.engine import CONTROLLERS, Engine
from terminalbench.sandbox.docker.networks import Networks
from terminalbench.sandbox.docker.owner import Owner
from terminalbench.sandbox.docker.routing import Routing
from terminalbench.sandbox.docker.store import DockerImages
from terminalbench.sandbox.docker.volume_cache import VolumeCache
from terminalbench.sandbox.launch import Launch, plan_launch
from terminalbench.sandbox.limits import grant_limits
from terminalbench.sandbox.protocol import Limits
from terminalbench.tasks.task import Environment, Resources


@dataclass(frozen=True)
class Daemon:
    """This holds the shared clients and caches, and gives containers their settings."""

    engine: Engine
    owner: Owner
    cli: Cli
    images: DockerImages
    networks: Networks
    volume_cache: VolumeCache
    routing: Routing
    allow_host_access: bool

    def launch(self, environment: Environment, image: Mapping[str, Any]) -> Launch:
        return plan_launch(environment, image.get("Config") or {})

    @property
    def proxy_names(self) -> list[str]:
        """The variables that Compose would give containers and builds, from the user's settings."""
        return list(proxy_variables(self.engine.endpoint, self.cli.environ))

    @property
    def has_every_limit(self) -> bool:
        return self.engine.controllers == [*CONTROLLERS]

    def limits(self, declared: Resources) -> Limits:
        engine = self.engine
        return grant_limits(declared, controllers=engine.controllers, cores=engine.info["NCPU"])

    def security_options(self, *, sidecar: bool = False, for_compose: bool = False) -> list[str]:
        """The agent keeps Docker's security profiles. The sidecar needs looser ones."""
        engine = self.engine
        available = " ".join(engine.info.get("SecurityOptions") or ())
        lifted = {"apparmor": "apparmor=unconfined", "selinux": "label=disable"}
        options = [option for name, option in lifted.items() if sidecar and name in available]
        if "seccomp" not in available or not (sidecar or engine.is_podman):
            return options
        profile = confinement.seccomp_profile(engine.machine)
        for rule in profile["syscalls"] if sidecar else ():
            rule["names"] = [name for name in rule["names"] if name != "setns"]
        if not engine.is_podman:
            return [*options, f"seccomp={json.dumps(profile)}"]
        # Podman's own profile allows user namespaces. It reads another only from a path on its
        # own machine, and Compose would send it the file's content.
        if for_compose or sys.platform != "linux" or not engine.endpoint.url.startswith("unix:"):
            return options
        file = self.owner.folder / f"seccomp-{'sidecar' if sidecar else 'agent'}.json"
        if not file.exists():
            file.write_text(json.dumps(profile))
        return [*options, f"seccomp={file}"]
