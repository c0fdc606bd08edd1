"""This reads the environment that Harbor asks for as one of our tasks, with no steps."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from terminalbench.core.errors import UsageError
from terminalbench.tasks.fields import Field
from terminalbench.tasks.folder import TaskFolder
from terminalbench.tasks.formats.harbor_environment import DOCKERFILE, read_environment
from terminalbench.tasks.network import NO_NETWORK, PUBLIC, NetworkPolicy, normalise_host
from terminalbench.tasks.overrides import Overrides
from terminalbench.tasks.reading import Reading
from terminalbench.tasks.task import Step, Task, Verifier


def read_task(
    name: str,
    directory: Path,
    table: Mapping[str, Any],
    overrides: Overrides,
    policies: Sequence[NetworkPolicy],
    pass_env: Sequence[str],
) -> Task:
    """`table` is its `[environment]`. The first of `policies` holds at the start."""
    directory = directory.absolute()
    passed = {variable: os.environ[variable] for variable in pass_env if variable in os.environ}
    reading = Reading(directory.parent, passed, overrides)
    folder, image = TaskFolder(reading), table.get("docker_image")
    if overrides.force_build and (directory / DOCKERFILE).exists():
        image = None
    field = Field(reading, directory.parent / "task.toml", dict(table), "environment")
    found = read_environment(folder, field, directory.name, image, for_agent=True)
    # Harbor would have given the Compose file these, so going on could change the verdict.
    if withheld := [variable for variable in reading.unpassed if variable in os.environ]:
        listed = ",".join(withheld)
        raise UsageError(
            f"{directory}: reads your variables. Allow that with --ek pass_env={listed}."
        )
    network = found.network if found.network.is_off else policies[0]
    if network.of_other_services:
        network = replace(network, of_other_services=policies[0])
    environment = replace(
        found,
        network=network,
        # Harbor itself uploads the folder, and keeps the time.
        files={path: tree for path, tree in found.files.items() if path != "."},
        start_timeout=None,
    )
    # A step for each policy, so that a back end can refuse one that it cannot hold.
    phases = (Step("", Verifier((), "reward-file", network=policy)) for policy in policies)
    return reading.task(name, environment, phases)


def network_policy(theirs: Any, opened: Sequence[str]) -> NetworkPolicy:
    mode = theirs.network_mode.value
    if mode == "allowlist":
        ours = NetworkPolicy("allowlist", tuple(map(normalise_host, theirs.allowed_hosts)))
    else:
        ours = PUBLIC if mode == "public" else NO_NETWORK
    return ours.opening(map(normalise_host, opened))


def read_only_mounts(mounts: Sequence[Mapping[str, Any]]) -> dict[str, Path]:
    for mount in mounts:
        if mount["type"] != "bind" or not mount.get("read_only"):
            raise UsageError(
                f"--mounts: {mount['target']} must be a bind mount with read_only: true."
            )
    return {mount["target"]: Path(mount["source"]).expanduser().resolve() for mount in mounts}
