"""The daemon's own builder builds a task's image, or BuildKit does if only that can.

BuildKit runs its steps in no network but the daemon's own, which we cannot hold to a policy.
"""

import asyncio
import os
import re
import shutil
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from terminalbench.core.aio import uninterrupted
from terminalbench.core.errors import Fault, Party
from terminalbench.sandbox.build_limits import build_limits
from terminalbench.sandbox.commands import BoundedOutput
from terminalbench.sandbox.docker.cli import Cli, CliError
from terminalbench.sandbox.docker.endpoint import proxy_variables
from terminalbench.sandbox.docker.engine import UNREACHABLE, Engine, EngineError
from terminalbench.sandbox.docker.logins import as_header, login_for, logins_for
from terminalbench.sandbox.docker.owner import LABEL, Owner
from terminalbench.sandbox.docker.platforms import parse_platform
from terminalbench.sandbox.docker.routing import Routing
from terminalbench.sandbox.image_identity import RECIPE, Config, identity_of, recipe_label
from terminalbench.sandbox.image_names import BUILT, full_name
from terminalbench.sandbox.network.admission import Admission
from terminalbench.sandbox.network.builds import advice, build_policy
from terminalbench.sandbox.protocol import Limits
from terminalbench.sandbox.remote import archives
from terminalbench.sandbox.storage import StorageGuard
from terminalbench.tasks.dockerfile import Dockerfile, platform_arguments
from terminalbench.tasks.dockerfile_words import expand_if_readable
from terminalbench.tasks.network import NetworkPolicy
from terminalbench.tasks.task import Build
from terminalbench.tasks.tree import Entry, Tree

if TYPE_CHECKING:
    from terminalbench.sandbox.docker.add_lines import Download

BUILD_LABELS = {LABEL: "build"}

ImageInfo = dict[str, Any]
"""An image, as the daemon describes it."""

_DOCKERFILE = ".terminalbench.Dockerfile"
_BUILDKIT_SYNTAX = re.compile(
    r"^\s*(?:#\s*syntax\s*=(?!\s*docker/dockerfile\b)|RUN\s+--|FROM\s+--platform=\$"
    r"|(?:COPY|ADD)\s+(?:--(?:chown|from)=\S+\s+)*--(?!chown=|from=))",
    re.IGNORECASE | re.MULTILINE,
)
_NEEDS_CONSENT = (
    "Only BuildKit or Podman can build this image here{}, and they can reach this "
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

    def __init__(
        self, cli: Cli, routing: Routing, guard: StorageGuard, allow_host_access: bool
    ) -> None:
        self._cli, self._routing, self._guard = cli, routing, guard
        self._allow_host_access = allow_host_access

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
        from terminalbench.sandbox.docker.add_lines import DaemonFetches, without_downloads
        from terminalbench.sandbox.docker.build_steps import limited_steps

        engine, text, policy = self._routing.engine, build.dockerfile, build_policy(policy)
        if needs_buildkit:  # Compose gives it inputs that the Dockerfile does not show.
            self._require_consent()
            await attempt(text, None, BUILD_LABELS | {RECIPE: ""})
            return
        args = {**platform_args(engine, platform, text), **build.args}
        dockerfile = needed_stages(Dockerfile.parse(text), args, build.target)
        images = await self._used_images(dockerfile, args, platform)
        used = {
            full_name(base) if image else base: identity(full_name(base), image) if image else None
            for base, image in images.items()
        }
        labels = BUILD_LABELS | recipe_label(name, used)
        holder = f"{BUILT}:downloads-{os.urandom(12).hex()}"
        try:
            configs = _base_configs(dockerfile, args, images)
            held, downloads = without_downloads(dockerfile, args, configs, holder)
        except DaemonFetches as line:
            self._require_consent(f", because of `{str(line)[:200]}`")
            await attempt(text, None, labels)
            return
        users = {base: config.get("User") or "" for base, config in configs.items()}
        classic = for_classic(held, args, users, any_mode=not self._allow_host_access)
        if engine.is_podman or _BUILDKIT_SYNTAX.search(classic):
            self._require_consent()
            await attempt(text, None, labels)
            return
        limits = build_limits(engine.controllers, engine.info["MemTotal"] >> 20)
        async with AsyncExitStack() as stack:
            if downloads:
                stack.push_async_callback(lambda: uninterrupted(engine.remove(f"images/{holder}")))
                await self._import_downloads(downloads, holder, platform, policy, limits)
            router = await stack.enter_async_context(self._routing.for_build(policy))
            await stack.enter_async_context(limited_steps(engine, router.name, limits, self._guard))
            network = f"container:{router.name}"
            try:
                await build_with_repairs(
                    classic, lambda one: attempt(one, network, labels), CliError
                )
            except CliError as error:
                raise CliError(f"{error}{advice([*router.refusals()])}") from None

    def _require_consent(self, cause: str = "") -> None:
        if not self._allow_host_access:
            raise Fault(Party.TASK, _NEEDS_CONSENT.format(cause))

    async def _import_downloads(
        self,
        downloads: Sequence["Download"],
        name: str,
        platform: str | None,
        policy: NetworkPolicy,
        limits: Limits,
    ) -> None:
        from terminalbench.sandbox.docker.downloads import fetch_all

        routing, label = self._routing, f"LABEL {LABEL}={BUILD_LABELS[LABEL]}"
        with tempfile.NamedTemporaryFile(dir=routing.owner.folder) as archive:
            await fetch_all(downloads, Admission(routing.uplink, policy), limits, archive)
            archive.seek(0)
            given = {"fromSrc": "-", "repo": name, "changes": label, "platform": platform}
            async for _ in routing.engine.follow("POST", "images/create", archive, None, **given):
                pass

    async def _used_images(
        self, dockerfile: Dockerfile, args: Mapping[str, str], platform: str | None
    ) -> dict[str, ImageInfo | None]:
        """By the Dockerfile's names. None for one that we cannot see, or not in each form."""
        from terminalbench.sandbox.builders import used_images

        known, bases = dockerfile.global_arguments(args), dockerfile.bases(args)
        found: dict[str, ImageInfo | None] = dict.fromkeys(used_images(dockerfile, args, None))
        for base in found:
            starts = (
                s.start for s, its in zip(dockerfile.stages, bases, strict=True) if its == base
            )
            forms = {expand_if_readable(one.flag("platform") or "", known) for one in starts}
            try:
                if len(forms) < 2:
                    found[base] = await self._image(full_name(base), "".join(forms) or platform)
            except ValueError:
                continue
            except EngineError as error:
                if not self._allow_host_access and base in bases:  # We must see its ONBUILD lines.
                    raise error if error.status == UNREACHABLE else CliError(error.said) from None
        return found

    async def _image(self, name: str, platform: str | None) -> ImageInfo | None:
        engine, wanted = self._routing.engine, parse_platform(platform)

        async def here() -> ImageInfo | None:
            if wanted and engine.inspects_platforms:
                image = await engine.inspect_image(name, platform=wanted)
            else:
                image = await engine.find(f"images/{name}/json")
            # The containerd store gives blanks if it has only another machine's form.
            described = image["Architecture"] if image else None
            fits = described and (not wanted or described == wanted["architecture"])
            return dict(image) if fits else None

        if image := await here():
            return image
        login = {"X-Registry-Auth": as_header(await login_for(name, self._cli.environ))}
        request = ("POST", "images/create", None, login)
        async for _ in engine.follow(*request, fromImage=name, platform=platform):
            pass
        return await here()


def _base_configs(
    dockerfile: Dockerfile, args: Mapping[str, str], images: Mapping[str, ImageInfo | None]
) -> dict[str, Config]:
    """Raises DaemonFetches for a base that we have not seen, which may have ONBUILD lines."""
    from terminalbench.sandbox.docker.add_lines import DaemonFetches

    configs = {}
    for stage, base in zip(dockerfile.stages, dockerfile.bases(args), strict=True):
        if isinstance(base, str) and base != "scratch":
            if not (image := images.get(base)):
                raise DaemonFetches(stage.start.line)
            configs[base] = image.get("Config") or {}
    return configs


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
    given = platform_arguments(own, platform or own)
    return {name: value for name, value in given.items() if name in dockerfile}
