"""An image's settings and a task's combine here into what a container starts with."""

import posixpath
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from terminalbench.tasks.task import HOST_IMAGE, REWARD_DIR, TESTS_DIR, Environment
from terminalbench.tasks.tree import Tree

DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
HOSTNAME = "sandbox"
HOST_STAND_IN = "debian:12-slim"
"""This replaces the image `host` where the sandbox is on another machine."""
PINNED_FOLDERS = (TESTS_DIR, posixpath.dirname(REWARD_DIR), REWARD_DIR)
"""Mount points in the agent's view, so that it cannot move or replace the verifier's paths."""

KEEP_ALIVE = {("sh", "-c", "sleep infinity"), ("sleep", "infinity"), ("tail", "-f", "/dev/null")}
"""These commands do nothing but keep a container running."""


@dataclass(frozen=True)
class Launch:
    """A container starts with these settings."""

    env: Mapping[str, str]
    workdir: str
    user: str
    hostname: str
    service: tuple[str, ...]
    """The entrypoint with its command. Empty if all it would do is keep the container alive."""
    volumes: tuple[str, ...]
    """The image declares these folders, and need not have them."""


def plan_launch(environment: Environment, image: Mapping[str, Any]) -> Launch:
    """`image` is the `config` object of an OCI image."""
    hostname = environment.hostname or HOSTNAME
    env = {"PATH": DEFAULT_PATH, "HOSTNAME": hostname}
    env.update(pair.partition("=")[::2] for pair in image.get("Env") or ())
    env.update(environment.env)

    entrypoint, command = environment.entrypoint, environment.command
    if entrypoint is None:  # As in Docker, a new entrypoint also discards the image's command.
        entrypoint = tuple(image.get("Entrypoint") or ())
        if command is None:
            command = tuple(image.get("Cmd") or ())
    if entrypoint == ("",):  # Docker's way to say that there is none.
        entrypoint = ()
    service = (*entrypoint, *(command or ()))
    return Launch(
        env=env,
        workdir=_absolute(environment.workdir or image.get("WorkingDir") or ""),
        user=environment.user or image.get("User") or "0",
        hostname=hostname,
        service=() if service in KEEP_ALIVE else service,
        volumes=tuple(map(_absolute, image.get("Volumes") or ())),
    )


def _absolute(path: str) -> str:
    return posixpath.normpath("/" + path.lstrip("/"))


def placed_files(environment: Environment, launch: Launch) -> dict[str, Tree]:
    """The files to put in place, by absolute folder. The workdir and volumes are always listed."""
    return dict.fromkeys((launch.workdir, *launch.volumes), Tree()) | {
        posixpath.normpath(posixpath.join(launch.workdir, path)): tree
        for path, tree in environment.files.items()
    }


def without_host_image(environment: Environment) -> Environment:
    if environment.image != HOST_IMAGE:
        return environment
    return replace(
        environment,
        image=HOST_STAND_IN,
        workdir=environment.workdir or "/app",
        command=environment.command or (),
        env={"LANG": "C.UTF-8", **environment.env},
    )
