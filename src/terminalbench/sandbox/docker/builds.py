"""The daemon's own builder builds a task's image, or BuildKit does if only that can.

BuildKit runs its steps in no network but the daemon's own, which we cannot hold to a policy.
"""

import asyncio
import re
import shutil
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from terminalbench.core.errors import Fault, Party
from terminalbench.sandbox.commands import BoundedOutput
from terminalbench.sandbox.docker.cli import Cli, CliError
from terminalbench.sandbox.docker.endpoint import proxy_variables
from terminalbench.sandbox.docker.engine import UNREACHABLE, Engine, EngineError
from terminalbench.sandbox.docker.logins import as_header, login_for, logins_for
from terminalbench.sandbox.docker.owner import LABEL, Owner
from terminalbench.sandbox.docker.routing import Routing
from terminalbench.sandbox.image_identity import RECIPE, identity_of, recipe_label
from terminalbench.sandbox.image_names import full_name
from terminalbench.sandbox.network.builds import advice, build_policy, refuse_closed_downloads
from terminalbench.sandbox.remote import archives
from terminalbench.tasks.dockerfile import Dockerfile
from terminalbench.tasks.network import NetworkPolicy
from terminalbench.tasks.task import Build
from terminalbench.tasks.tree import Entry, Tree

BUILD_LABELS = {LABEL: "build"}

ImageInfo = dict[str, Any]
"""An image, as the daemon describes it."""

_DOCKERFILE = ".terminalbench.Dockerfile"
_BUILDKIT_SYNTAX = re.compile(
    r"^\s*(?:#\s*syntax\s*=(?!\s*docker/dockerfile\b)|RUN\s+--|FROM\s+--platform=\$"
    r"|(?:COPY|ADD)\s+(?:--(?:chown|from)=\S+\s+)*--(?!chown=|from=)"
    r"|(?:RUN|COPY|ADD)\b(?:.*\\\n)*.*(?<!<)<<-?[\"']?(\w+)(?s:.*)\n\t*\1$)",
    re.IGNORECASE | re.MULTILINE,
)
# A front end of the task's choosing can run steps that the file does not show.
_RUNS_STEPS = re.compile(r"(?im)^\s*(?:RUN\b|#\s*syntax\s*=(?!\s*docker/dockerfile\b))")
_NEEDS_CONSENT = (
    "Only BuildKit or Podman can build this image here, and their steps can reach this "
    "machine's private network. Use `--env native`, or if you trust the task, build it "
    "with `tbench image pull --env docker --allow-host-access`."
)
_STEERS_DOCKER = re.compile(r"(?:LD|DYLD|DOCKER|BUILDX|BUILDKIT)_")


def identity(name: str, image: ImageInfo) -> str:
    layers = image["RootFS"].get("Layers") or []
    return identity_of(name, image["Architecture"], layers, image.get("Config") or {})


@asynccontextmanager
async def written(files: Tree, owner: Owner) -> AsyncIterator[Path]:
    """A folder that holds `files` under `files`, and has room for more beside it."""
    scratch = Path(tempfile.mkdtemp(dir=owner.folder))
    try:
        await asyncio.to_thread(files.write_to, scratch / "files")
        yield scratch
    finally:
        await asyncio.to_thread(shutil.rmtree, scratch, ignore_errors=True)


class ImageBuilder:
    """This class chooses how to build an image, and gives the build its network."""

    def __init__(self, cli: Cli, routing: Routing, allow_host_access: bool) -> None:
        self._cli, self._routing, self._allow_host_access = cli, routing, allow_host_access

    async def build(
        self, name: str, build: Build, platform: str | None, policy: NetworkPolicy
    ) -> None:
        """Raises CliError with the build's output."""
        engine, cli = self._routing.engine, self._cli

        async def attempt(text: str, network: str | None, labels: Mapping[str, str]) -> None:
            given, owner = replace(build, dockerfile=text), self._routing.owner
            if network or engine.is_podman or not (buildx := await cli.plugin("buildx")):
                await _build_by_daemon(engine, cli.environ, name, given, platform, network, labels)
            else:
                await _build_by_buildkit(cli, owner, buildx[0], name, given, platform, labels)

        await self.carry_out(attempt, name, build, platform, policy)

    async def carry_out(
        self,
        attempt: Callable[[str, str | None, Mapping[str, str]], Awaitable[object]],
        name: str,
        build: Build,
        platform: str | None,
        policy: NetworkPolicy,
        *,
        needs_buildkit: bool = False,
    ) -> None:
        """`attempt` gets the Dockerfile, the classic builder's network or None, and the labels."""
        from terminalbench.sandbox.builders import build_with_repairs, for_classic, needed_stages

        text, args, policy = build.dockerfile, build.args, build_policy(policy)
        await refuse_closed_downloads(text, [*args.values()], policy)
        may_use_another = self._allow_host_access or not _RUNS_STEPS.search(text)
        dockerfile = needed_stages(Dockerfile.parse(text), args, build.target)
        classic = partial(for_classic, dockerfile, args, any_mode=not may_use_another)
        is_podman = self._routing.engine.is_podman
        needs_another = needs_buildkit or is_podman or _BUILDKIT_SYNTAX.search(classic({}))
        if needs_another and not may_use_another:
            raise Fault(Party.TASK, _NEEDS_CONSENT)
        if needs_buildkit:  # Compose gives it inputs that the Dockerfile does not show.
            await attempt(text, None, BUILD_LABELS | {RECIPE: ""})
            return
        users: dict[str, str] = {}
        used: dict[str, str | None] = {}
        for base, image in (await self._used_images(dockerfile, args, platform)).items():
            if image:
                users[base] = (image.get("Config") or {}).get("User") or ""
                used[full_name(base)] = identity(full_name(base), image)
            else:
                used[base] = None
        labels = BUILD_LABELS | recipe_label(name, used)
        if needs_another:
            await attempt(text, None, labels)
            return
        text = classic(users)
        async with self._routing.for_build(policy) as router:
            network = f"container:{router.name}"
            try:
                await build_with_repairs(text, lambda one: attempt(one, network, labels), CliError)
            except CliError as error:
                raise CliError(f"{error}{advice([*router.refusals()])}") from None

    async def _used_images(
        self, dockerfile: Dockerfile, args: Mapping[str, str], platform: str | None
    ) -> dict[str, ImageInfo | None]:
        """By the Dockerfile's names. The build itself reports one that cannot be pulled."""
        from terminalbench.sandbox.builders import used_images

        engine = self._routing.engine
        starts = zip(dockerfile.bases(args), dockerfile.stages, strict=True)
        platforms = {base: stage.start.flag("platform") for base, stage in starts}
        found: dict[str, ImageInfo | None] = dict.fromkeys(used_images(dockerfile, args, None))
        for base in found:
            with suppress(EngineError, ValueError):
                name, wanted = full_name(base), platforms.get(base) or platform
                wanted = {"$BUILDPLATFORM": None, "$TARGETPLATFORM": platform}.get(
                    re.sub("[{}]", "", wanted or ""), wanted
                )
                if not await engine.find(f"images/{name}/json"):
                    login = {"X-Registry-Auth": as_header(await login_for(name, self._cli.environ))}
                    request = ("POST", "images/create", None, login)
                    async for _ in engine.follow(*request, fromImage=name, platform=wanted):
                        pass
                image = await engine.call("GET", f"images/{name}/json")
                # The containerd store gives blanks if it has only another machine's form.
                found[base] = image if image["Architecture"] else None
        return found


async def _build_by_buildkit(
    cli: Cli,
    owner: Owner,
    program: str,
    name: str,
    build: Build,
    platform: str | None,
    labels: Mapping[str, str],
) -> None:
    environ = {**cli.environ, "DOCKER_BUILDKIT": "1"}
    environ.pop("BUILDX_BUILDER", None)  # Another builder would not hand the image to our daemon.
    options = [f"--tag={name}", *(f"--label={key}={value}" for key, value in labels.items())]
    options += [f"--target={build.target}"] if build.target else []
    options += [f"--platform={platform}"] if platform else []
    for key, value in build.args.items():
        # A value from this machine may be a secret, and stays out of the command line.
        from_host = value in cli.environ.values() and not _STEERS_DOCKER.match(key)
        unseen = from_host and environ.setdefault(key, value) == value
        options.append(f"--build-arg={key}" if unseen else f"--build-arg={key}={value}")
    async with written(build.context, owner) as scratch:
        (scratch / "Dockerfile").write_text(build.dockerfile, encoding="utf-8")
        (scratch / "Dockerfile.dockerignore").write_text("# The context is filtered already.\n")
        argv = [program, "build", *options, f"--file={scratch}/Dockerfile", f"{scratch}/files"]
        await cli.run(argv, environ=environ)


async def _build_by_daemon(
    engine: Engine,
    environ: Mapping[str, str],
    name: str,
    build: Build,
    platform: str | None,
    network: str | None,
    labels: Mapping[str, str],
) -> None:
    ours = (
        Entry(_DOCKERFILE, build.dockerfile.encode()),
        Entry(".dockerignore", f"{_DOCKERFILE}\n.dockerignore\n".encode()),
    )
    theirs = (entry for entry in build.context.entries if entry.path != ".dockerignore")
    logins = await logins_for(build, environ)
    said = BoundedOutput(8000)
    with tempfile.TemporaryFile() as context:
        await asyncio.to_thread(archives.pack, (*theirs, *ours), context)
        try:
            async for report in engine.follow(
                *("POST", "build", context, {"X-Registry-Config": as_header(logins)}),
                t=name,
                dockerfile=_DOCKERFILE,
                buildargs={
                    **(
                        platform_args(engine, platform, build.dockerfile)
                        if network
                        else proxy_variables(engine.endpoint, environ)
                    ),
                    **build.args,
                },
                networkmode=network,
                labels=dict(labels),
                target=build.target,
                platform=platform,
                forcerm=True,
            ):
                said(report.get("stream", "").encode())
        except EngineError as error:
            if error.status == UNREACHABLE:
                raise
            hint = (
                "" if engine.is_podman or network else "\nBuildKit's syntax needs `docker buildx`."
            )
            raise CliError(f"{said.text()}{error.said}{hint}") from None


def platform_args(engine: Engine, platform: str | None, dockerfile: str) -> dict[str, str]:
    """The arguments that BuildKit gives a build by itself, if the Dockerfile uses them."""
    own = f"linux/{engine.version['Arch']}"
    found: dict[str, str] = {}
    for prefix, name in (("BUILD", own), ("TARGET", platform or own)):
        parts = zip(("PLATFORM", "OS", "ARCH", "VARIANT"), (name, *name.split("/")), strict=False)
        found |= {
            prefix + suffix: value for suffix, value in parts if prefix + suffix in dockerfile
        }
    return found
