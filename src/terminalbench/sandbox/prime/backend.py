"""The Prime back end."""

import asyncio
import hashlib
import logging
import platform
from pathlib import Path

from terminalbench.core.aio import Once, locked, uninterrupted
from terminalbench.core.errors import Fault, Party, UsageError
from terminalbench.core.paths import cache_dir
from terminalbench.sandbox.launch import without_host_image
from terminalbench.sandbox.prime.machine import PrimeMachine
from terminalbench.sandbox.prime.registry import Published, find_published
from terminalbench.sandbox.prime.service import Service
from terminalbench.sandbox.registry import image_store
from terminalbench.sandbox.remote.sandbox import RemoteSandbox
from terminalbench.sandbox.requirements import allowlists, environments
from terminalbench.sandbox.sandboxes import OpenSandboxes
from terminalbench.tasks.task import Build, Environment, Task

log = logging.getLogger(__name__)

_PLATFORMS = (None, "linux/amd64", "linux/x86_64")


class PrimeBackend:
    name = "prime"

    def __init__(self, service: Service) -> None:
        self._service = service
        self.swept = asyncio.create_task(service.sweep())
        """How many sandboxes of dead runs were deleted."""
        self._images: Once[Published] = Once()
        self._sandboxes = OpenSandboxes()
        self._closing: asyncio.Future[None] | None = None

    @classmethod
    async def open(cls) -> "PrimeBackend":
        return cls(await Service.open())

    async def refusals(self, task: Task) -> list[str]:
        reason = "a sandbox of Prime's is one Linux machine, with a network or none"
        refused = [f"{need.setting}: {reason}" for need in task.needs]
        refused += allowlists(task, self.name)
        for environment in environments(task):
            if environment.platform not in _PLATFORMS:
                refused.append(f"platform {environment.platform}: we build for linux/amd64")
            if isinstance(environment.image, Build) and not environment.image.published_as:
                refused.append("its Dockerfile: name a repository for the image with --push-to")
        return refused

    def free_memory_mb(self) -> int | None:
        return None

    async def prepare(self, environment: Environment) -> str:
        return (await self._image(without_host_image(environment).image)).identity

    async def start(
        self, environment: Environment, bundle: Path | None = None, seconds: float | None = None
    ) -> RemoteSandbox:
        environment = without_host_image(environment)
        image = await self._image(environment.image)
        sandbox = RemoteSandbox(PrimeMachine(self._service, image, environment, seconds), None)
        await self._sandboxes.admit(sandbox, sandbox.start(environment.network, bundle))
        return sandbox

    async def close(self) -> None:
        self._closing = self._closing or asyncio.ensure_future(self._tear_down())
        await uninterrupted(self._closing)

    async def _tear_down(self) -> None:
        await self._images.cancel()
        await self._sandboxes.close()
        await asyncio.wait([self.swept])
        await self._service.close()

    async def _image(self, source: str | Build) -> Published:
        name = source.published_as if isinstance(source, Build) else source
        assert name
        return await self._images.get(name, lambda: _obtain(name, source))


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
        raise Fault(
            Party.SANDBOX,
            f"The image {name} is not in its registry. If it is private, run `docker login`.",
        )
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
