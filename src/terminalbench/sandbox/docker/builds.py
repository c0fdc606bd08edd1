"""The daemon's own builder builds a task's image, or BuildKit does if only that can.

BuildKit runs its steps in no network but the daemon's own, which we cannot hold to a policy.
"""

import asyncio
import re
import shutil
import tempfile
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from pathlib import Path

from terminalbench.core.errors import Fault, Party
from terminalbench.sandbox.commands import BoundedOutput
from terminalbench.sandbox.docker.cli import Cli, CliError
from terminalbench.sandbox.docker.endpoint import proxy_variables
from terminalbench.sandbox.docker.engine import UNREACHABLE, Engine, EngineError
from terminalbench.sandbox.docker.logins import as_header, logins_for
from terminalbench.sandbox.docker.owner import LABEL, Owner
from terminalbench.sandbox.docker.routing import Routing
from terminalbench.sandbox.network.builds import advice, build_policy, refuse_closed_downloads
from terminalbench.sandbox.remote import archives
from terminalbench.tasks.network import NetworkPolicy
from terminalbench.tasks.task import Build
from terminalbench.tasks.tree import Entry, Tree

BUILD_LABELS = {LABEL: "build"}

_DOCKERFILE = ".terminalbench.Dockerfile"
_BUILDKIT_SYNTAX = re.compile(
    r"^\s*(?:#\s*syntax\s*=(?!\s*docker/dockerfile\b)|RUN\s+--|FROM\s+--platform=\$"
    r"|(?:COPY|ADD)\s+(?:--(?:chown|from)=\S+\s+)*--(?!chown=|from=)"
    r"|(?:RUN|COPY|ADD)\b(?:.*\\\n)*.*(?<!<)<<-?[\"']?(\w+)(?s:.*)\n\t*\1$)",
    re.IGNORECASE | re.MULTILINE,
)
_STEERS_DOCKER = re.compile(r"(?:LD|DYLD|DOCKER|BUILDX|BUILDKIT)_")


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
        async with self.network(build.dockerfile, [*build.args.values()], policy) as network:
            if network or engine.is_podman or not (buildx := await cli.plugin("buildx")):
                await _build_by_daemon(engine, cli.environ, name, build, platform, network)
            else:
                await _build_by_buildkit(cli, self._routing.owner, buildx[0], name, build, platform)

    @asynccontextmanager
    async def network(
        self,
        dockerfile: str,
        args: list[str],
        policy: NetworkPolicy,
        *,
        needs_buildkit: bool = False,
    ) -> AsyncIterator[str | None]:
        """The network mode for the daemon's own builder. None if it need not or cannot be used."""
        policy = build_policy(policy)
        await refuse_closed_downloads(dockerfile, args, policy)
        cannot = (
            needs_buildkit or _BUILDKIT_SYNTAX.search(dockerfile) or self._routing.engine.is_podman
        )
        # A front end of the task's choosing can run steps that the file does not show.
        runs_steps = re.search(
            r"(?im)^\s*(?:RUN\b|#\s*syntax\s*=(?!\s*docker/dockerfile\b))", dockerfile
        )
        if cannot and runs_steps and not self._allow_host_access:
            raise Fault(
                Party.TASK,
                "Only BuildKit or Podman can build this image here, and their steps can reach this "
                "machine's private network. Use `--env native`, or if you trust the task, build it "
                "with `tbench image pull --env docker --allow-host-access`.",
            )
        if cannot:
            yield None
            return
        async with self._routing.for_build(policy) as router:
            try:
                yield f"container:{router.name}"
            except CliError as error:
                raise CliError(f"{error}{advice([*router.refusals()])}") from None


async def _build_by_buildkit(
    cli: Cli, owner: Owner, program: str, name: str, build: Build, platform: str | None
) -> None:
    environ = {**cli.environ, "DOCKER_BUILDKIT": "1"}
    environ.pop("BUILDX_BUILDER", None)  # Another builder would not hand the image to our daemon.
    options = [f"--tag={name}", *(f"--label={key}={value}" for key, value in BUILD_LABELS.items())]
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
                labels=BUILD_LABELS,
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
