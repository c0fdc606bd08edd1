"""This describes one of our environments in Harbor's terms, and says what cannot be described."""

import json
import logging
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from terminalbench.sandbox.image_names import name_from_task
from terminalbench.sandbox.launch import plan_launch
from terminalbench.sandbox.limits import DEFAULT_MEMORY_MB
from terminalbench.sandbox.protocol import Unsupported
from terminalbench.tasks.network import NetworkPolicy
from terminalbench.tasks.task import Build, Environment, Resources
from terminalbench.tasks.tree import Entry, Tree

log = logging.getLogger(__name__)

_MODES = {"public": "public", "allowlist": "allowlist", "none": "no-network"}
_LEFT_OUT = ("Dockerfile", "docker-compose.yaml", ".dockerignore")
"""We have applied these already, and Harbor must not do so again."""
_LOCAL_MAIN = {
    "command": ["sh", "-c", "while :; do sleep infinity; done"],
    "stop_grace_period": "0s",
}
"""Harbor's own container ends when the agent kills `sleep`, and ignores SIGTERM for 10 s."""
_STEERING = re.compile(
    r"(?i)(?:LD_|DYLD_|DOCKER|COMPOSE|BUILD[XK]|CONTAINER|PODMAN|PYTHON|SSL|SSH|GIT|GCONV|BASH|XDG)"
    r".*|.*_PROXY|PATH|HOME|ENV|TMPDIR"
)


def refusals(environment: Environment) -> list[Unsupported]:
    build = environment.image if isinstance(environment.image, Build) else None
    starts_own = environment.command is None or plan_launch(environment, {}).service
    settings = {
        "its own entrypoint or command": starts_own or environment.entrypoint is not None,
        "build arguments": build and build.args,
        "a build target": build and build.target,
        f"platform {environment.platform}": environment.platform,
        "hostname": environment.hostname,
        "extra_hosts": environment.extra_hosts,
        "dns": environment.dns,
        "tmpfs": environment.tmpfs,
        "--mounts": environment.mounts,
    }
    reason = "Harbor's environments have no such setting in common"
    return [Unsupported(setting, reason) for setting, is_set in settings.items() if is_set]


def harbor_policy(policy: NetworkPolicy) -> Any:
    from harbor.models.task import config

    hosts = [*policy.listed, *policy.opened] if policy.mode == "allowlist" else []
    return config.NetworkPolicy(network_mode=_MODES[policy.mode], allowed_hosts=hosts)


def asked_resources(kind: Any, declared: Resources) -> Resources:
    """Where the task sets no limit on memory, our default holds if the service can limit it."""
    able = kind.resource_capabilities()
    if declared.memory_mb or not (able and able.memory_limit):
        return declared
    return replace(declared, memory_mb=DEFAULT_MEMORY_MB)


def is_docker(kind: type) -> bool:
    from harbor.environments.docker.docker import DockerEnvironment

    return issubclass(kind, DockerEnvironment)


def construct(
    kind: Any,
    kwargs: Mapping[str, Any],
    environment: Environment,
    phases: Sequence[NetworkPolicy],
    folder: Path,
) -> Any:
    """An instance of Harbor's class `kind`, which has started nothing. It may raise anything.

    `phases` are the policies that it will be given later. `folder` is its own, and empty.
    """
    from harbor.models.task.config import EnvironmentConfig
    from harbor.models.trial.paths import TrialPaths

    image, resources = environment.image, asked_resources(kind, environment.resources)
    _context(image).write_to(folder / "environment")
    (paths := TrialPaths(trial_dir=folder / "trial")).mkdir()
    cpus = resources.cpus
    config = EnvironmentConfig(
        docker_image=image if isinstance(image, str) else None,
        cpus=int(cpus) if cpus and cpus == int(cpus) else cpus,
        memory_mb=resources.memory_mb,
        storage_mb=resources.storage_mb,
        gpus=environment.gpus or None,
        gpu_types=[*environment.gpu_types] or None,
        build_timeout_sec=environment.start_timeout or 600,
    )
    extra = {}
    if is_docker(kind):
        overlay = folder / "main.json"
        overlay.write_text(json.dumps({"services": {"main": _LOCAL_MAIN}}))
        extra["extra_docker_compose"] = [overlay]
    label = re.sub(r"[^a-z0-9]+", "-", name_from_task(image).rpartition("/")[2].lower())
    return kind(
        environment_dir=folder / "environment",
        environment_name=label[:52].strip("-"),
        session_id=f"tbench-{os.urandom(6).hex()}",
        trial_paths=paths,
        task_env_config=config,
        logger=log,
        persistent_env=_for_entrypoint(environment.env),
        network_policy=harbor_policy(environment.network),
        phase_network_policies=list(map(harbor_policy, phases)),
        **{**extra, **kwargs},
    )


def _context(image: str | Build) -> Tree:
    if isinstance(image, str):
        return Tree()
    kept = (entry for entry in image.context.entries if entry.path not in _LEFT_OUT)
    return Tree((*kept, Entry("Dockerfile", image.dockerfile.encode())))


def _for_entrypoint(env: Mapping[str, str]) -> dict[str, str]:
    """Harbor also gives these to programs on this machine, and Compose expands them from ours."""
    return {
        name: value
        for name, value in env.items()
        if not _STEERING.fullmatch(name) and "$" not in value
    }
