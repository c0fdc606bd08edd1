"""The daemon pulls, builds or imports each image once, however many trials and runs ask.

A pulled or loaded image cannot be given a label. It gets a second name, made from its first, and
only an image that has both is ours to list and to prune.
"""

import asyncio
import hashlib
import logging
import random
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from terminalbench.core.aio import Once, locked
from terminalbench.core.errors import Fault, Party, UsageError
from terminalbench.core.paths import cache_dir
from terminalbench.sandbox.docker.builds import ImageBuilder, ImageInfo, identity
from terminalbench.sandbox.docker.cli import Cli, CliError
from terminalbench.sandbox.docker.engine import Engine, EngineError
from terminalbench.sandbox.docker.logins import as_header, login_for
from terminalbench.sandbox.docker.owner import CACHED, LABEL
from terminalbench.sandbox.docker.platforms import parse_platform
from terminalbench.sandbox.image_identity import Config, bases_of, with_bases
from terminalbench.sandbox.image_names import BUILT, full_name, name_from_task, name_from_user
from terminalbench.sandbox.images import FailedBuilds, Listing, archive_kind, build_failure, runs_on
from terminalbench.sandbox.network.builds import build_policy
from terminalbench.tasks.network import PUBLIC, NetworkPolicy
from terminalbench.tasks.task import Build, Environment

log = logging.getLogger(__name__)

IDENTITY = "terminalbench.identity"
"""This store adds that key to the `ImageInfo` of each image that it gives."""

_FETCHED = "localhost/terminalbench-fetched"
_BACK_OFF = (1, 4, 15, 40)
_RATE_LIMITED = re.compile(r"too ?many ?requests|(?:status|code|HTTP)\D{0,12}429\b", re.IGNORECASE)


class DockerImages:
    """This store manages our images on the daemon."""

    def __init__(self, engine: Engine, cli: Cli, builder: ImageBuilder) -> None:
        self._engine, self._cli, self.builder = engine, cli, builder
        self._ready: Once[ImageInfo] = Once()
        self._failed = FailedBuilds()
        self._used: dict[str, Config] = {}
        self.default_platform = cli.environ.get("DOCKER_DEFAULT_PLATFORM") or None

    async def get(
        self, source: str | Build, platform: str | None = None, policy: NetworkPolicy = PUBLIC
    ) -> ImageInfo:
        name, platform = name_from_task(source), platform or self.default_platform
        if isinstance(source, str):
            return await self._obtain(name, platform, lambda: self._pull(name, platform))
        name += "-" + re.sub(r"\W", "-", platform) if platform else ""
        build = partial(self.builder.build, name, source, platform, policy)
        return await self.built(name, build, policy)

    async def built(
        self, name: str, build: Callable[[], Awaitable[object]], policy: NetworkPolicy
    ) -> ImageInfo:
        """`build` makes the image `name` under `policy`, or raises CliError."""

        async def make() -> None:
            with self._failed.remembered((name, build_policy(policy))):
                log.info("Building %s", name)
                try:
                    await _with_back_off(build)
                except CliError as error:
                    if (failure := EngineError(500, str(error))).stops_run:
                        raise failure from None
                    is_limited = _RATE_LIMITED.search(str(error))
                    raise build_failure(
                        error, Party.SANDBOX if is_limited else Party.TASK
                    ) from None

        return await self._obtain(name, None, make)

    async def import_archive(self, archive: Path, name: str) -> None:
        name = name_from_user(name)
        kind = await asyncio.to_thread(archive_kind, archive)
        replaced = await self._inspect(name)
        try:
            loaded = await self._load(archive, kind == "rootfs")
            await self._tag(loaded, name)
            if not name.startswith(BUILT):
                await self._tag(loaded, _second_name(name))
        except EngineError as error:
            raise UsageError(f"{archive} could not be imported:\n{error.said}") from None
        await self._ready.cancel()
        self._ready, self._failed = Once(), FailedBuilds()
        if (now := await self.identity(name)) and not name.startswith(BUILT):
            is_changed = replaced and identity(name, replaced) != now
            await self._forget_builds_on_another(name, now, replaced if is_changed else None)

    async def identity(self, source: str | Build) -> str | None:
        image = await self._inspect(name := full_name(source))
        return identity(name, image) if image else None

    def used(self) -> list[str]:
        return [*dict.fromkeys(with_bases(self._used))]

    async def export(self, environment: Environment, archive: Path) -> None:
        image = await self.get(environment.image, environment.platform, environment.network)
        with archive.open("wb") as file:
            await self._engine.save(f"images/{image['Id']}/get", file)

    async def push(self, build: Build, name: str) -> None:
        name = full_name(name)
        await self._tag((await self.get(build, "linux/amd64"))["Id"], name)
        log.info("Pushing %s", name)
        repository, _, tag = name.rpartition(":")
        request = ("POST", f"images/{repository}/push", None, await self._login(name))
        try:
            async for _report in self._engine.follow(*request, tag=tag):
                pass
        except EngineError as error:
            message = f"The image {name} could not be pushed:\n{error.said}"
            raise Fault(Party.SANDBOX, message) from None
        finally:
            await self._engine.remove(f"images/{name}")

    async def remove_built(self, build: Build) -> None:
        """Remove the build's image, unless a container uses it."""
        for image in await self.listing():
            if image.name.startswith(full_name(build)):
                with suppress(EngineError):
                    await self._engine.remove(f"images/{image.name}")

    async def listing(self) -> list[Listing]:
        listings = []
        for image in await self._engine.call("GET", "images/json"):
            known = [*(image.get("RepoTags") or ()), *(image.get("RepoDigests") or ())]
            names = set()
            for name in known:
                with suppress(ValueError):  # Such as `<none>:<none>`.
                    names.add(full_name(name))
            created = datetime.fromtimestamp(image["Created"], UTC).strftime("%Y-%m-%d %H:%M:%S")
            facts = (image["Id"].removeprefix("sha256:")[:12], _size(image["Size"]))
            listings += [
                Listing(name, *facts, created)
                for name in names
                if name.startswith(f"{BUILT}:") or _second_name(name) in names
            ]
        return sorted(listings, key=lambda listing: listing.name)

    async def prune(self, *, everything: bool) -> list[Listing]:
        """An image that a container uses stays."""
        containers = await self._engine.call("GET", "containers/json", all=True)
        used = {container["ImageID"].removeprefix("sha256:")[:12] for container in containers}
        removed = []
        # Built images first: they are based on the others.
        for image in sorted(await self.listing(), key=lambda one: not one.name.startswith(BUILT)):
            if image.identity not in used and (everything or image.name.startswith(BUILT)):
                try:
                    await self._engine.remove(f"images/{image.name}")
                    await self._engine.remove(f"images/{_second_name(image.name)}")
                    removed.append(image)
                except EngineError as error:
                    log.warning("%s stays: %s", image.name, error.said)
        if everything and not used:
            volumes = await self._engine.call("GET", "volumes", filters={"label": [LABEL]})
            for volume in volumes["Volumes"] or ():
                if volume["Labels"][LABEL].startswith(CACHED):
                    with suppress(EngineError):
                        await self._engine.remove(f"volumes/{volume['Name']}")
        self._ready = Once()
        return removed

    async def close(self) -> None:
        await self._ready.cancel()

    async def _obtain(
        self, name: str, platform: str | None, make: Callable[[], Awaitable[None]]
    ) -> ImageInfo:
        async def find_or_make() -> ImageInfo:
            if image := await self._inspect(name, platform):
                return image
            key = hashlib.sha256(name.encode()).hexdigest()[:32]
            async with locked(cache_dir() / "docker" / "images" / f"{key}.lock"):
                if not await self._inspect(name, platform):  # Or another process has made it.
                    await make()
                image = await self._inspect(name, platform)
            if not image:
                raise self._lack(name, platform)
            return image

        async def obtain() -> ImageInfo:
            image, machine = await find_or_make(), self._engine.machine
            if not runs_on(theirs := image["Architecture"] or machine, machine):
                # The daemon does not say whether it emulates, and our own shell starts either way.
                message = "%s is for %s. Its programs will fail unless the daemon (%s) emulates it."
                log.warning(message, name, theirs, machine)
            self._used[name] = image.get("Config") or {}
            return image | {IDENTITY: identity(name, image)}

        return await self._ready.get((name, platform), obtain)

    def _lack(self, name: str, platform: str | None) -> Fault:
        message = f"The daemon does not have the image {name}{f' for {platform}' * bool(platform)}."
        if platform and self._engine.has_containerd_store and not self._engine.inspects_platforms:
            message += (
                " Before Docker 28.1, it hides that form of an image if it has the one for its own "
                f"machine too. Upgrade it, or run `docker image rm {name}`."
            )
        return Fault(Party.SANDBOX, message)

    async def _inspect(self, name: str, platform: str | None = None) -> ImageInfo | None:
        """None unless the daemon has the image, for `platform` if that is given."""
        engine, wanted = self._engine, parse_platform(platform)
        image: ImageInfo | None = await engine.find(f"images/{name}/json")
        if not image or not engine.has_containerd_store:
            fits = not wanted or (image and image["Architecture"] == wanted["architecture"])
            return image if fits else None
        # It describes the form for its own machine, and gives blanks if it has not pulled that.
        described = image["Architecture"]
        if described and (not wanted or described == wanted["architecture"]):
            return image
        if not engine.inspects_platforms:
            return None
        for form in [wanted] if wanted else await self._forms_here(name):
            if (found := await engine.inspect_image(name, platform=form)) and found["Architecture"]:
                return dict(found, Id=image["Id"])  # A form's own id starts no container.
        return None

    async def _forms_here(self, name: str) -> list[dict[str, str]]:
        image = await self._engine.inspect_image(name, manifests=True) or {}
        return [
            manifest["ImageData"]["Platform"]
            for manifest in image.get("Manifests") or ()
            if manifest["Kind"] == "image" and manifest["Available"]
        ]

    async def _pull(self, name: str, platform: str | None) -> None:
        log.info("Pulling %s", name)
        headers = await self._login(name)

        async def pull() -> None:
            request = ("POST", "images/create", None, headers)
            async for _ in self._engine.follow(*request, fromImage=name, platform=platform):
                pass

        try:
            await _with_back_off(pull)
        except EngineError as error:
            if error.stops_run:
                raise
            message = f"The image {name} could not be pulled:\n{error.said}"
            raise Fault(Party.SANDBOX, message) from None
        await self._tag(name, _second_name(name))

    async def _login(self, name: str) -> dict[str, str]:
        return {"X-Registry-Auth": as_header(await login_for(name, self._cli.environ))}

    async def _load(self, archive: Path, is_rootfs: bool) -> str:
        path, params = ("images/create", {"fromSrc": "-"}) if is_rootfs else ("images/load", {})
        said = ""
        with archive.open("rb") as file:
            async for report in self._engine.follow("POST", path, file, None, **params):
                said += f"{report.get('status', '')}\n{report.get('stream', '')}\n"
        loaded = re.findall(r"(?m)^(?:Loaded image(?: ID|\(s\))?: ([^\s,]+)|(sha256:\w+))", said)
        if not loaded:
            raise EngineError(500, f"it holds no image. {said.strip()}")
        return "".join(loaded[-1])

    async def _tag(self, image: str, name: str) -> None:
        repository, _, tag = name.rpartition(":")
        await self._engine.call("POST", f"images/{image}/tag", repo=repository, tag=tag)

    async def _forget_builds_on_another(
        self, name: str, now: str, replaced: ImageInfo | None
    ) -> None:
        """A build without a recipe is known by starting with the layers of `replaced`."""
        layers = (replaced or {}).get("RootFS", {}).get("Layers")
        for listed in await self._engine.call("GET", "images/json", filters={"reference": [BUILT]}):
            for tag in (tag for tag in listed.get("RepoTags") or () if tag.startswith(BUILT)):
                if (bases := bases_of(tag, listed)) is not None:
                    is_stale = bases.get(name, now) != now
                else:
                    image = await self._inspect(tag) if layers else None
                    own = (image or {}).get("RootFS", {}).get("Layers") or []
                    is_stale = bool(layers) and own[: len(layers)] == layers
                if is_stale:
                    with suppress(EngineError):
                        await self._engine.remove(f"images/{tag}", force=True)


def _size(size: int) -> str:
    return f"{size / 1e6:.3g} MB" if size < 999_500_000 else f"{size / 1e9:.3g} GB"


def _second_name(name: str) -> str:
    return f"{_FETCHED}:{hashlib.sha256(name.encode()).hexdigest()[:32]}"


async def _with_back_off(work: Callable[[], Awaitable[object]]) -> None:
    """Try again while a registry says that there were too many requests."""
    for seconds in (*_BACK_OFF, None):
        try:
            await work()
            return
        except (EngineError, CliError) as error:
            if seconds is None or not _RATE_LIMITED.search(str(error)[-1000:]):
                raise
            log.warning("The registry limits requests; trying again in about %d s", seconds)
            await asyncio.sleep(seconds * random.uniform(0.75, 1.25))
