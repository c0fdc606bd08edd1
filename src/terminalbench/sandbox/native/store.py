"""This store keeps the native images. Buildah pulls and imports them, and builds the unusual ones.

An overlay mounts buildah's layers in place, below any that `build` made.
"""

import asyncio
import json
import logging
import math
import os
import platform
import shutil
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from terminalbench.core.aio import Once, locked, try_lock
from terminalbench.core.errors import Fault, Party, UsageError
from terminalbench.core.paths import cache_dir
from terminalbench.sandbox.image_identity import (
    Config,
    identity_of,
    recipe_label,
    with_bases,
)
from terminalbench.sandbox.image_names import (
    BUILT,
    OURS,
    full_name,
    name_from_task,
    name_from_user,
    named_bases,
)
from terminalbench.sandbox.images import FailedBuilds, Listing, archive_kind, build_failure, runs_on
from terminalbench.sandbox.launch import HOSTNAME
from terminalbench.sandbox.native import rootfs
from terminalbench.sandbox.native.buildah import Buildah, BuildahError
from terminalbench.sandbox.native.image import Image
from terminalbench.sandbox.native.index import Entry, Index
from terminalbench.sandbox.native.oci import NativeHost
from terminalbench.sandbox.native.supervisor import Supervisor
from terminalbench.sandbox.network import netlink
from terminalbench.sandbox.network.builds import build_policy
from terminalbench.tasks.dockerfile import Dockerfile
from terminalbench.tasks.edits import refuse_edits
from terminalbench.tasks.network import PUBLIC, NetworkPolicy
from terminalbench.tasks.task import Build, Environment

if TYPE_CHECKING:
    from terminalbench.sandbox.native.build.builder import Builder
    from terminalbench.sandbox.native.build.isolation import Isolation
    from terminalbench.sandbox.native.build.plan import Plan

log = logging.getLogger(__name__)

_INSPECTION_GAP = 20
_OWN_LAYERS = "layers"
_NOT_IN_OCI = ("Healthcheck", "OnBuild", "Shell")


class NativeImages:
    """This store gets each image once, however many trials and runs ask for it."""

    def __init__(
        self,
        supervisor: Callable[[], Awaitable[Supervisor]],
        machine: NativeHost,
        isolated: Callable[[NetworkPolicy], AbstractAsyncContextManager["Isolation"]],
    ) -> None:
        self._directory = cache_dir() / "images"
        self._supervisor, self._machine, self._isolated = supervisor, machine, isolated
        self._buildah = Buildah(supervisor, machine, self._directory)
        self._index = Index(self._directory)
        self._ready: Once[Image] = Once()
        self._failed = FailedBuilds()
        self._using: Once[None] = Once()
        self._listings: Once[str] = Once()
        self._used: dict[str, Config] = {}
        self._inspected: dict[tuple[str, ...], tuple[float, float]] = {}
        """By an image's layers: when its files were last listed, and how long that took."""
        self._held = AsyncExitStack()

    async def get(self, source: str | Build, policy: NetworkPolicy = PUBLIC) -> Image:
        name = name_from_task(source)
        image = await self._ready.get(name, lambda: self._obtain(name, source, policy))
        self._used[name] = image.config
        return image

    def used(self) -> list[str]:
        return [*dict.fromkeys(with_bases(self._used))]

    async def import_archive(self, archive: Path, name: str) -> None:
        name = name_from_user(name)
        kind = await asyncio.to_thread(archive_kind, archive)
        await self._use()
        async with self._scratch() as scratch:
            source = scratch / "archive"  # Buildah would split the real name at a colon.
            source.symlink_to(archive.resolve())
            try:
                # The archive itself becomes the layer, as on Docker, and so gives the identity.
                transport = "tarball" if kind == "rootfs" else kind
                loaded = await self._copy("pull", f"{transport}:{source}")
                await self._buildah("tag", loaded.split()[-1], name)
            except BuildahError as error:
                raise UsageError(f"{archive} could not be imported:\n{error}") from None
        self._ready.forget(name)
        self._failed = FailedBuilds()
        try:
            image = await self._add_from_buildah(name)
        except Fault as fault:
            raise UsageError(f"{archive}: {fault.message}") from None
        if not name.startswith(OURS):
            for build in self._index.forget_builds_on_another(name, image.identity):
                self._ready.forget(build)

    async def damage(self, image: Image, since: float) -> Fault | None:
        """The fault to raise if the image's files are no longer as they were stored."""
        if not image.listing:
            return None
        began, took = self._inspected.get(image.layers, (-math.inf, 0))
        # Most failures are the agent's, and they must not each pay for reading the whole image.
        if began < since and time.monotonic() - began > _INSPECTION_GAP * took:
            self._inspected[image.layers] = (time.monotonic(), math.inf)
            self._listings.forget(image.layers)
        if await self._listings.get(image.layers, lambda: self._inspect(image)) == image.listing:
            return None
        return Fault(
            Party.SANDBOX,
            f"The files of the image {image.identity[:19]} in {self._directory} have been changed "
            "or damaged. Remove the images with `tbench image prune --all`, and get them again.",
            stops_run=True,
        )

    async def identity(self, source: str | Build) -> str | None:
        image = self._index.find(full_name(source))
        return image.identity if image else None

    async def export(self, environment: Environment, archive: Path) -> None:
        await self.get(environment.image)
        name = full_name(environment.image)
        try:
            if "built" in (entry := self._index.entry(name)):
                await self._save(entry, archive)
            else:
                await self._copy("push", name, f"docker-archive:{archive}")
        except (BuildahError, OSError) as error:
            raise _fault(f"The image {name} could not be saved", error) from None

    async def push(self, build: Build, name: str) -> None:
        await self.get(build)
        log.info("Pushing %s", name)
        try:
            if "built" in self._index.entry(known := full_name(build)):
                async with self._scratch() as scratch:  # Buildah pushes only from its own store.
                    await self.export(Environment(build), archive := scratch / "image.tar")
                    known = (await self._copy("pull", f"docker-archive:{archive}")).split()[-1]
            async with self._logins(full_name(name)) as logins:
                await self._copy("push", *logins, known, f"docker://{full_name(name)}")
        except BuildahError as error:
            raise _fault(f"The image {name} could not be pushed", error) from None

    async def listing(self) -> list[Listing]:
        listed = (*await self._listed_by_buildah(), *self._index.own_listings())
        listings = {listing.name: listing for listing in listed}
        return sorted(listings.values(), key=lambda listing: listing.name)

    async def prune(self, *, everything: bool) -> list[Listing]:
        lock = try_lock(self._directory / "in-use.lock")
        if lock is None:
            raise UsageError("A run is using the images. Prune them when it has ended.")
        try:
            unwanted, buildahs = (
                [image for image in listed if everything or image.name.startswith(BUILT)]
                for listed in (await self.listing(), await self._listed_by_buildah())
            )
            self._index.forget(built_only=not everything)
            await self._builder.remove_layers()
            if (self._directory / "storage").exists():
                await self._buildah("rm", "--all")
                if buildahs:
                    await self._buildah("rmi", *(image.name for image in buildahs))
                await self._buildah("rmi", "--prune")
        except (BuildahError, OSError) as error:
            raise UsageError(f"The images could not be removed:\n{error}") from None
        finally:
            os.close(lock)
        return unwanted

    async def close(self) -> None:
        await self._ready.cancel()
        await self._using.cancel()
        await self._listings.cancel()
        await self._buildah.close()
        await self._held.aclose()

    @cached_property
    def _builder(self) -> "Builder":
        from terminalbench.sandbox.native.build.builder import Builder

        return Builder(self._supervisor, self._machine, self._directory / _OWN_LAYERS)

    async def _listed_by_buildah(self) -> list[Listing]:
        if not (self._directory / "storage").exists():
            return []
        return [
            Listing(name, image["id"][:12], image["size"], image["createdat"])
            for image in json.loads(await self._buildah("images", "--json")) or []
            for name in image["names"] or ()
        ]

    async def _use(self) -> None:
        """Keep `prune` away until we close."""

        async def hold() -> None:
            self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            await self._held.enter_async_context(
                locked(self._directory / "in-use.lock", shared=True)
            )

        await self._using.get("lock", hold)

    async def _obtain(self, name: str, source: str | Build, policy: NetworkPolicy) -> Image:
        await self._use()
        if image := self._index.find(name):
            return image
        async with locked(self._index.path(name).with_suffix(".lock")):
            if image := self._index.find(name):  # Another process made it while we waited.
                return image
            if isinstance(source, Build):
                return await self._build(name, source, build_policy(policy))
            await self._pull(name)
            return await self._add_from_buildah(name)

    async def _inspect(self, image: Image) -> str:
        began = time.monotonic()
        find = self._machine.find
        supervisor, apart = await self._supervisor(), (image.listing or "").count(" ")
        groups = (*zip(image.layers[:apart]), image.layers[apart:])
        listing = " ".join([await supervisor.call(rootfs.listing_digest, g, find) for g in groups])
        self._inspected[image.layers] = (began, time.monotonic() - began)
        return listing

    async def _pull(self, name: str) -> None:
        log.info("Pulling %s", name)
        try:
            async with self._logins(name) as logins:
                await self._copy("pull", *logins, "--policy=missing", f"docker://{name}")
        except BuildahError as error:
            raise _fault(f"The image {name} could not be pulled", error) from None

    async def _build(self, name: str, build: Build, policy: NetworkPolicy) -> Image:
        from terminalbench.sandbox.builders import used_images
        from terminalbench.sandbox.native.build.plan import PREDEFINED, NeedsBuildah, plan_build

        # First, so that a registry's failure is retried and is not taken for the task's.
        dockerfile, args = Dockerfile.parse(build.dockerfile), {**PREDEFINED, **build.args}
        images, unpulled = {}, None
        used: dict[str, str | None] = {}
        for base in used_images(dockerfile, args, build.target):
            try:
                images[base] = await self.get(base)
                used[full_name(base)] = images[base].identity
            except Fault as fault:  # Buildah may get further, as with a pattern in a variable.
                used[base] = None
                unpulled = fault if base in named_bases(dockerfile, args) else unpulled
        refuse_edits([build.context])  # Its name is the digest of the files as they were read.
        with self._failed.remembered((name, policy)):
            log.info("Building %s", build.label)
            label = recipe_label(name, used)
            try:
                if not all(used.values()):
                    raise NeedsBuildah("an image that could not be pulled")
                plan = await asyncio.to_thread(plan_build, build, images)
            except NeedsBuildah as reason:
                log.debug("Buildah builds %s, because of: %s", build.label, reason)
            else:
                start = images.get(plan.base or "")
                return await self._build_planned(name, plan, start, label, policy)
            try:
                await self._build_with_buildah(name, build, images, label, policy)
            except Fault as fault:
                raise unpulled if unpulled and fault.party is Party.TASK else fault from None
        return await self._add_from_buildah(name)

    async def _build_planned(
        self,
        name: str,
        plan: "Plan",
        base: Image | None,
        label: dict[str, str],
        policy: NetworkPolicy,
    ) -> Image:
        from terminalbench.sandbox.native.build.plan import ARCHITECTURE

        layers = await self._builder.build(plan.files, self._isolated(policy))
        if not (layers or base):
            raise build_failure("It has no files.")
        config = plan.config | {"Labels": plan.config.get("Labels", {}) | label}
        config = {key: value for key, value in config.items() if value}
        folders = [f"{_OWN_LAYERS}/{layer.name}" for layer in layers]
        listings = [*(layer.listing for layer in layers), *([base.listing] if base else [])]
        entry = {
            "name": name,
            "identity": identity_of(name, ARCHITECTURE, folders, config),
            "layers": folders + self._index.relative(plan.files.base),
            "config": config,
            "listing": " ".join(map(str, listings)),
            "built": {
                "architecture": ARCHITECTURE,
                "base": plan.base,
                "layers": len(layers),
                "size": sum(layer.size for layer in layers),
                "time": time.time(),
            },
        }
        return self._index.add(entry)

    async def _save(self, entry: Entry, archive: Path) -> None:
        """Write an image that `build` made as an archive of Docker's."""
        from terminalbench.sandbox.native.build import saving

        built, layers, base = entry["built"], self._index.image(entry).layers, None
        own, below = layers[: built["layers"]], layers[built["layers"] :]
        described = {
            "architecture": built["architecture"],
            "os": "linux",
            "created": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(built["time"])),
            "config": entry["config"],
        }
        async with self._scratch() as scratch:
            if built["base"]:
                if (await self.get(built["base"])).layers != below:
                    raise BuildahError(f"{built['base']} has been replaced since it was built.")
                await self.export(Environment(built["base"]), scratch / "base.tar")
                base = str(scratch / "base.tar")
            supervisor, args = await self._supervisor(), (base, own, described, str(scratch))
            with archive.open("wb") as sink:
                await supervisor.call(saving.save, *args, descriptors=[sink.fileno()])

    async def _build_with_buildah(
        self,
        name: str,
        build: Build,
        images: dict[str, Image],
        label: dict[str, str],
        policy: NetworkPolicy,
    ) -> None:
        from terminalbench.sandbox.builders import EMPTY, build_with_repairs, for_buildah

        users = {base: image.config.get("User") or "" for base, image in images.items()}
        async with self._scratch() as scratch, self._isolated(policy) as isolation:
            await asyncio.to_thread(build.context.write_to, scratch / "context")
            (scratch / "nothing").touch()
            (scratch / "empty").mkdir()
            options = [
                *("--layers", "--force-rm", "--format=docker", f"--tag={name}"),
                *(f"--file={scratch}/Dockerfile", f"--ignorefile={scratch}/nothing"),
                *(f"--network={isolation.network}", f"--dns={netlink.NAMESERVER}"),
                # Buildah would make up a host name, and leave it out of /etc/hosts.
                *("--uts=host", f"--add-host={HOSTNAME}:127.0.1.1"),
                *("--no-hostname", f"--build-context={EMPTY}={scratch}/empty"),
                *(f"--cap-add={capability}" for capability in self._machine.capabilities),
                *(f"--build-arg={key}={value}" for key, value in build.args.items()),
                *(f"--label={key}={value}" for key, value in label.items()),
                *([f"--target={build.target.lower()}"] if build.target else []),
            ]

            async def attempt(text: str) -> None:
                (scratch / "Dockerfile").write_text(text, encoding="utf-8")
                async with self._logins(build) as logins:
                    given = (*options, *logins, f"{scratch}/context")
                    await self._buildah.build(given, isolation, scratch)

            try:
                text = for_buildah(Dockerfile.parse(build.dockerfile), build.args, users)
                await build_with_repairs(text, attempt, BuildahError)
                if isolation.group.oom_kills():  # Or the next build would take its layers.
                    await self._buildah("rmi", name)
            except BuildahError as error:
                isolation.refuse_kills()
                raise build_failure(error) from None
            isolation.refuse_kills()

    async def _add_from_buildah(self, name: str) -> Image:
        self._index.path(name).unlink(missing_ok=True)
        try:
            # Not through a container: `buildah from` would carry out the image's ONBUILD lines.
            described = json.loads(await self._buildah("inspect", "--type=image", name))
            links = _layer_links(self._directory / "storage", described["FromImageID"])
        except (BuildahError, OSError, LookupError) as error:
            raise _fault(f"The image {name} could not be opened", error) from None
        _require_runnable(name, described["OCIv1"])
        oci, docker = described["OCIv1"], described["Docker"].get("config") or {}
        config = oci["config"] | {key: docker.get(key) for key in _NOT_IN_OCI}
        entry = {
            "name": name,
            "identity": identity_of(name, oci["architecture"], oci["rootfs"]["diff_ids"], config),
            "layers": [f"storage/overlay/{link}" for link in links],
            "config": config,
        }
        entry["listing"] = await self._inspect(self._index.image(entry))
        self._listings.forget(self._index.image(entry).layers)
        return self._index.add(entry)

    async def _copy(self, command: str, *args: str) -> str:
        return await self._buildah(command, self._buildah.policy, "--quiet", *args)

    @asynccontextmanager
    async def _logins(self, source: str | Build) -> AsyncIterator[list[str]]:
        from terminalbench.sandbox.docker.logins import buildah_options

        async with self._scratch() as scratch:
            try:
                options = await buildah_options(source, os.environ, scratch)
            except UsageError as error:
                raise Fault(Party.SANDBOX, str(error), stops_run=True) from None
            yield options

    @asynccontextmanager
    async def _scratch(self) -> AsyncIterator[Path]:
        """A temporary folder within the supervisor's, which is removed however we end."""
        scratch = Path(tempfile.mkdtemp(dir=(await self._supervisor()).directory))
        try:
            yield scratch
        finally:
            await asyncio.to_thread(shutil.rmtree, scratch, ignore_errors=True)


def _layer_links(storage: Path, identity: str) -> list[str]:
    """Topmost first, relative to the overlay driver's folder."""
    images = json.loads((storage / "overlay-images/images.json").read_text())
    if not (layer := {image["id"]: image.get("layer") for image in images}[identity]):
        raise LookupError("it has no files")
    top = storage / "overlay" / layer
    below = (top / "lower").read_text().split(":") if (top / "lower").exists() else []
    return [f"l/{(top / 'link').read_text()}", *below]


def _require_runnable(name: str, described: dict[str, Any]) -> None:
    """Our own shell would start in it, and the agent be blamed for all that then failed."""
    system, architecture, machine = described["os"], described["architecture"], platform.machine()
    if system != "linux" or not runs_on(architecture, machine):
        raise Fault(
            Party.TASK,
            f"The image {name} is for {system}/{architecture}, and this machine is {machine}. "
            "Emulation needs `--env docker`.",
        )


def _fault(what: str, error: Exception) -> Fault:
    return Fault(Party.SANDBOX, f"{what}:\n{error}")
