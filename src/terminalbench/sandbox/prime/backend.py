"""The Prime back end runs each sandbox on a hosted virtual machine."""

import asyncio
import hashlib
import logging
import platform
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from terminalbench.core.aio import Once, locked, uninterrupted
from terminalbench.core.errors import Fault, Party, UsageError
from terminalbench.core.paths import cache_dir
from terminalbench.sandbox.image_names import full_name
from terminalbench.sandbox.images import checked_name
from terminalbench.sandbox.launch import without_host_image
from terminalbench.sandbox.prime.machine import FIRST_BUILD_SECONDS, PrimeMachine
from terminalbench.sandbox.prime.registry import Published, find_published, is_private
from terminalbench.sandbox.prime.service import PrimeService
from terminalbench.sandbox.protocol import Backend, BackendContext, Unsupported
from terminalbench.sandbox.registry import image_store
from terminalbench.sandbox.remote.sandbox import RemoteSandbox
from terminalbench.sandbox.requirements import allowlists, environments, with_environments
from terminalbench.tasks.task import Build, Environment, Task

log = logging.getLogger(__name__)

_DIGEST_LENGTH, _LONGEST_ID = 12, 80
_BOOT_SECONDS = 300
_PLATFORMS = (None, "linux/amd64", "linux/x86_64")


@dataclass(frozen=True)
class PrimeSettings:
    """These are the `--env-params` of `prime`."""

    push_to: str | None = field(default=None, metadata={"changes_score": False})
    """Where the images that tasks build are kept: a repository, or a name with `{task}` in it."""


class PrimeBackend(Backend):
    """This can only pull images, so it builds them here and pushes them first."""

    name = "prime"
    Settings = PrimeSettings
    start_allowance = FIRST_BUILD_SECONDS + _BOOT_SECONDS

    def __init__(self, context: BackendContext, service: PrimeService) -> None:
        super().__init__(context)
        self._service = service
        self._sweeping = asyncio.create_task(service.sweep())
        self._images: Once[Published] = Once()
        self._closing: asyncio.Future[None] | None = None

    @classmethod
    async def open(cls, context: BackendContext) -> Self:
        return cls(context, await PrimeService.open())

    @classmethod
    def adapt(cls, task: Task, settings: PrimeSettings) -> Task:
        return _pushed(task, settings.push_to) if settings.push_to else task

    @classmethod
    def may_have_leftovers(cls) -> bool:
        return (cache_dir() / cls.name).exists()

    async def refusals(self, task: Task) -> list[Unsupported]:
        reason = "a sandbox of Prime's is one Linux machine, with a network or none"
        refused = [Unsupported(need.setting, reason) for need in task.requirements]
        refused += allowlists(task, self.name)
        if task.environment.mounts:
            refused.append(Unsupported("--mounts", "a sandbox of Prime's is on another machine"))
        for environment in environments(task):
            if environment.platform not in _PLATFORMS:
                named = f"platform {environment.platform}"
                refused.append(Unsupported(named, "we build for linux/amd64"))
            if isinstance(environment.image, Build) and not environment.image.published_as:
                fix = "name a repository for the image with --push-to"
                refused.append(Unsupported("its Dockerfile", fix))
        return refused

    async def prepare(self, environment: Environment) -> str:
        return (await self._image(without_host_image(environment).image)).identity

    async def architecture(self, environment: Environment) -> str:
        return "x86_64"

    async def start(
        self, environment: Environment, bundle: Path | None = None, seconds: float | None = None
    ) -> RemoteSandbox:
        environment = without_host_image(environment)
        image = await self._image(environment.image)
        sandbox = RemoteSandbox(PrimeMachine(self._service, image, environment, seconds), None)
        await self.track(sandbox, sandbox.start(environment.network, bundle))
        return sandbox

    async def remove_leftovers(self) -> int:
        """Wait for the sweep that began when the back end was opened, and return its count."""
        return await self._sweeping

    async def close(self) -> None:
        self._closing = self._closing or asyncio.ensure_future(self._tear_down())
        await uninterrupted(self._closing)

    async def _tear_down(self) -> None:
        await self._images.cancel()
        await super().close()
        await asyncio.wait([self._sweeping])
        await self._service.close()

    async def _image(self, source: str | Build) -> Published:
        name = source.published_as if isinstance(source, Build) else source
        assert name
        return await self._images.get(name, lambda: _obtain(name, source))


def _pushed(task: Task, target: str) -> Task:
    label = re.sub(r"(?a)[^\w.-]|^[.-]", "_", task.id)[:_LONGEST_ID]

    def named(environment: Environment, template: str) -> Environment:
        if not isinstance(build := environment.image, Build):
            return environment
        digest = full_name(build).rpartition(":")[2][:_DIGEST_LENGTH]
        name = template.replace("{task}", label).replace("{digest}", digest)
        checked_name(name, "--push-to")
        return replace(environment, image=replace(build, published_as=name))

    own = target if "{task}" in target else f"{target}:{{task}}-{{digest}}"
    main, *separate = environments(task)
    return with_environments(
        task, [named(main, own), *(named(each, f"{own}-{{digest}}") for each in separate)]
    )


async def _obtain(name: str, source: str | Build) -> Published:
    try:
        found = await find_published(name)
        if not found and isinstance(source, Build):
            found = await _push(name, source)
    except ValueError as error:
        raise Fault(Party.TASK, str(error)) from None
    except UsageError as error:
        raise Fault(Party.SANDBOX, f"{name} cannot be had: {error}", stops_run=True) from None
    if not found:
        raise Fault(Party.SANDBOX, f"The image {name} is not in its registry, or is private.")
    if await is_private(name):
        message = f"The image {name} is private, and Prime takes only public ones. Make it public."
        # All the images that we build go to one repository.
        raise Fault(Party.SANDBOX, message, stops_run=isinstance(source, Build))
    return found


async def _push(name: str, build: Build) -> Published | None:
    key = hashlib.sha256(name.encode()).hexdigest()[:32]
    async with locked(cache_dir() / "prime" / "images" / f"{key}.lock"):
        if found := await find_published(name):  # Another process pushed it while we waited.
            return found
        # Only Docker builds for another kind of machine.
        async with image_store("auto" if platform.machine() == "x86_64" else "docker") as images:
            await images.push(build, name)
        return await find_published(name)
