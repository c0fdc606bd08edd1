"""This module has Compose read a task's project, and prepares its images, once for all trials."""

import asyncio
import hashlib
import json
import os
import re
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from terminalbench.core.errors import Fault, Party
from terminalbench.sandbox.docker.builds import BUILD_LABELS, ImageInfo, platform_args, written
from terminalbench.sandbox.docker.cli import CliError
from terminalbench.sandbox.docker.daemon import Daemon
from terminalbench.sandbox.docker.endpoint import config_folder
from terminalbench.sandbox.docker.store import IDENTITY
from terminalbench.sandbox.image_names import BUILD_RULES, BUILT
from terminalbench.tasks.network import NetworkPolicy
from terminalbench.tasks.task import Build, Compose, Environment
from terminalbench.tasks.tree import Tree

ComposeModel = dict[str, Any]
"""What `docker compose config` prints: every file merged and every short form written out."""

PROJECT = "tbench-project"
"""Stands for a trial's project in the names that Compose makes up."""

# A `network` of its own is for the task to choose, and needs --allow-host-access unless it is none.
_BUILDKIT_KEYS = {
    "additional_contexts",
    "entitlements",
    "network",
    "platforms",
    "privileged",
    "secrets",
    "ssh",
}


@dataclass(frozen=True)
class ComposePlan:
    """A plan holds a project as Compose has read it, and the image of each service."""

    environment: Environment
    compose: Compose
    origin: Path
    model: ComposeModel
    images: Mapping[str, ImageInfo]
    """By service."""

    @property
    def image_id(self) -> str:
        """The daemon's name for the image of the agent's service."""
        return str(self.images[self.compose.service]["Id"])

    @property
    def identity(self) -> str:
        return str(self.images[self.compose.service][IDENTITY])


async def make_plan(daemon: Daemon, environment: Environment) -> ComposePlan:
    compose = environment.compose
    assert compose and compose.origin
    origin = compose.origin
    if not os.path.isfile(origin / compose.file):  # The task was sent from another machine.
        origin = Path(tempfile.mkdtemp(dir=daemon.owner.folder)).resolve()
        await asyncio.to_thread(compose.files.write_to, origin)
        compose = replace(compose, origin=origin)
    model = await _read(daemon, compose, origin)
    services = model["services"]
    if compose.service not in services:
        raise Fault(Party.TASK, f"{compose.file}: the service {compose.service} is never started.")
    builders = {
        service.get("image"): name for name, service in services.items() if "build" in service
    }

    async def image_of(name: str) -> ImageInfo:
        service = services[name]
        if "build" in service:
            return await _build(daemon, compose, model, name, environment.network)
        if name == compose.service and environment.image:
            return await daemon.images.get(
                environment.image, environment.platform, environment.network
            )
        if service["image"] in builders:
            return await image_of(builders[service["image"]])
        return await daemon.images.get(service["image"], service.get("platform"))

    images = dict(zip(services, await asyncio.gather(*map(image_of, services)), strict=True))
    return ComposePlan(environment, compose, origin, model, images)


async def run_compose(
    daemon: Daemon, project: str, model: ComposeModel, *words: str, buildkit: bool = True
) -> bytes:
    """The model goes in through a pipe, since it may hold secrets. Raises CliError."""
    argv = [*await _program(daemon), f"--project-name={project}", "--file=-", *words]
    resources = (one for kind in ("secrets", "configs") for one in model.get(kind, {}).values())
    environ = {one["environment"]: one["x-value"] for one in resources if "x-value" in one}
    environ |= daemon.cli.environ | (
        {} if buildkit else {"DOCKER_BUILDKIT": "0", "COMPOSE_BAKE": "false"}
    )
    return await daemon.cli.run(argv, json.dumps(model).replace("$", "$$").encode(), environ)


async def _program(daemon: Daemon) -> tuple[str, ...]:
    if found := await daemon.cli.plugin("compose"):
        return found
    raise Fault(Party.SANDBOX, "The task needs Docker Compose 2, which is not installed.")


async def _read(daemon: Daemon, compose: Compose, origin: Path) -> ComposeModel:
    file = origin / compose.file
    variables = {**compose.variables, **dict.fromkeys(compose.folder_variables, str(file.parent))}
    # The task's variables go in a file: in Compose's own environment they could steer it. That
    # holds none of this machine's, which the file could name.
    environ = {"DOCKER_CONFIG": str(config_folder(daemon.cli.environ))}
    if daemon.allow_host_access:  # For paths that start with `~`.
        environ["HOME"] = str(Path.home())
    below = {compose.service: {"image": compose.default_image}} if compose.default_image else {}
    with tempfile.TemporaryDirectory(dir=daemon.owner.folder) as scratch:
        Path(scratch, "below.json").write_text(json.dumps({"services": below}))
        lines = (f'{name}="{_escaped(value)}"\n' for name, value in variables.items())
        Path(scratch, "variables").write_text("".join(lines), encoding="utf-8")
        defaults = [path for path in [file.with_name(".env")] if path.is_file()]
        argv = [
            *await _program(daemon),
            *(f"--project-name={PROJECT}", f"--project-directory={file.parent}"),
            *(f"--env-file={path}" for path in (*defaults, f"{scratch}/variables")),
            *(f"--file={scratch}/below.json", f"--file={file}", "config", "--format=json"),
        ]
        try:
            printed = await daemon.cli.run(argv, environ=environ)
        except CliError as error:
            raise Fault(Party.TASK, f"Compose cannot read {file}:\n{error}") from None
    model: ComposeModel = json.loads(printed.replace(b"$$", b"$"))
    _bind_variables(model, variables)
    return model


def _bind_variables(model: ComposeModel, variables: Mapping[str, str]) -> None:
    """Leave nothing in the model that Compose would later fill from its own environment."""
    for service in model["services"].values():
        for table, key in ((service, "environment"), (service.get("build", {}), "args")):
            if key in table:
                table[key] = {
                    name: value for name, value in table[key].items() if value is not None
                }
    resources = [one for kind in ("secrets", "configs") for one in model.get(kind, {}).values()]
    for number, resource in enumerate(resources):
        if name := resource.get("environment"):
            resource.pop("content", None)
            resource |= {
                "environment": f"TBENCH_VALUE_{number}",
                "x-value": variables.get(name, ""),
            }


def _escaped(value: str) -> str:
    return re.sub(r'([\\"$])', r"\\\1", value).replace("\n", "\\n")


async def _build(
    daemon: Daemon, compose: Compose, model: ComposeModel, name: str, policy: NetworkPolicy
) -> ImageInfo:
    service = model["services"][name]
    build = {key: value for key, value in service["build"].items() if key != "tags"}
    build["labels"] = {**build.get("labels", {}), **BUILD_LABELS}
    secrets = model.get("secrets", {}) if "secrets" in build else {}
    recipe = {"build": build} | ({"platform": service["platform"]} if "platform" in service else {})

    def moved(value: Any, folder: object) -> Any:
        """With each path into the task leading to `folder` instead."""
        if isinstance(value, dict):
            return {key: moved(inner, folder) for key, inner in value.items()}
        inside = isinstance(value, str) and f"{value}/".startswith(f"{compose.origin}/")
        return f"{folder}{value.removeprefix(str(compose.origin))}" if inside else value

    digest = await asyncio.to_thread(lambda: compose.files.digest)
    inputs = [BUILD_RULES, digest, moved(recipe, "")]
    if not f"{build['context']}/".startswith(f"{compose.origin}/"):
        inputs.append(daemon.owner.folder.name)  # We know nothing of its content: once a run.
    tag = hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:32]

    async def make() -> None:
        text, args = await asyncio.to_thread(_dockerfile, build), build.get("args", {})
        needs = bool(_BUILDKIT_KEYS & build.keys())
        platform = service.get("platform")

        async def attempt(text: str, network: str | None, labels: Mapping[str, str]) -> None:
            held = {**build, "labels": {**build["labels"], **labels}}
            if network:
                given = platform_args(daemon.engine, platform, text)
                (scratch / "Dockerfile").write_text(text, "utf-8")
                held.pop("dockerfile_inline", None)
                held |= {
                    "dockerfile": str(scratch / "Dockerfile"),
                    "network": network,
                    "args": dict.fromkeys(daemon.proxy_names, "") | given | args,
                }
            service_alone = {**recipe, "build": held, "image": f"{BUILT}:{tag}"}
            alone = moved(
                {"services": {name: service_alone}, "secrets": secrets}, scratch / "files"
            )
            await run_compose(daemon, PROJECT, alone, "build", buildkit=not network)

        async with written(compose.files, daemon.owner) as scratch:
            await daemon.images.builder.carry_out(
                attempt,
                f"{BUILT}:{tag}",
                Build(Tree(), text, args, build.get("target")),
                platform,
                policy,
                needs_buildkit=needs,
            )

    return await daemon.images.built(f"{BUILT}:{tag}", make, policy)


def _dockerfile(build: Mapping[str, Any]) -> str:
    """For one in a remote context, a text that needs BuildKit, since it cannot be checked."""
    if "dockerfile_inline" in build:
        return str(build["dockerfile_inline"])
    try:
        return Path(build["context"], build.get("dockerfile", "Dockerfile")).read_text(
            "utf-8", "replace"
        )
    except OSError:
        return "RUN --unknown"
