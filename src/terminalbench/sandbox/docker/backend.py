"""The Docker back end runs sandboxes as containers of a Docker or Podman daemon."""

import asyncio
import hashlib
import logging
import os
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Self

from terminalbench.core.aio import Once, locked, uninterrupted
from terminalbench.core.errors import UsageError
from terminalbench.core.paths import cache_dir
from terminalbench.sandbox.docker.builds import ImageBuilder, ImageInfo
from terminalbench.sandbox.docker.cli import Cli
from terminalbench.sandbox.docker.daemon import Daemon
from terminalbench.sandbox.docker.endpoint import find_endpoint, proxy_variables
from terminalbench.sandbox.docker.engine import Engine
from terminalbench.sandbox.docker.networks import Networks
from terminalbench.sandbox.docker.owner import Owner
from terminalbench.sandbox.docker.platforms import machine_for
from terminalbench.sandbox.docker.routing import Routing
from terminalbench.sandbox.docker.shared_sidecar import SharedSidecars
from terminalbench.sandbox.docker.single import SingleContainer
from terminalbench.sandbox.docker.store import IDENTITY, DockerImages
from terminalbench.sandbox.docker.volume_cache import VolumeCache
from terminalbench.sandbox.images import runs_on
from terminalbench.sandbox.launch import HOST_STAND_IN, without_host_image
from terminalbench.sandbox.limits import free_memory_here_mb
from terminalbench.sandbox.network.uplink import Uplink
from terminalbench.sandbox.protocol import Backend, BackendContext, Diagnosis, Unsupported
from terminalbench.sandbox.remote.provider import ContainerProvider
from terminalbench.sandbox.remote.sandbox import RemoteSandbox
from terminalbench.sandbox.requirements import gpu_types, needs_gpus
from terminalbench.sandbox.storage import Disk, StorageGuard
from terminalbench.tasks.task import HOST_IMAGE, Environment, Feature, Requirement, Task

if TYPE_CHECKING:
    from terminalbench.sandbox.docker.compose_plan import ComposePlan

log = logging.getLogger(__name__)

_DISK_INTERVAL_HERE, _DISK_INTERVAL_REMOTE = 0.02, 0.25
_NOT_HERE = {
    Feature.OTHER_OS: "we run Linux containers only",
    Feature.SHARED_PROCESSES: "the agent's service must have processes of its own",
    Feature.TPU: "Docker has no TPUs",
}


class DockerBackend(Backend):
    """This talks to one daemon, which may be on another machine."""

    name = "docker"

    def __init__(
        self,
        context: BackendContext,
        engine: Engine,
        networks: Networks,
        owner: Owner,
        environ: Mapping[str, str],
    ) -> None:
        super().__init__(context)
        allow_host_access = context.allow_host_access
        cli = Cli(engine.endpoint, environ, owner)
        uplink = Uplink.here({**proxy_variables(engine.endpoint, environ), **environ})
        routing = Routing(engine, owner, volume_cache := VolumeCache(engine, owner), uplink)
        root = engine.info.get("DockerRootDir", "")
        self._data_root = root if engine.is_here and os.path.isdir(root) else None
        interval = _DISK_INTERVAL_HERE if self._data_root else _DISK_INTERVAL_REMOTE
        self._guard = StorageGuard(self._disk, interval)
        builder = ImageBuilder(cli, routing, self._guard, allow_host_access)
        self.images = DockerImages(engine, cli, builder)
        self.daemon = Daemon(
            engine, owner, cli, self.images, networks, volume_cache, routing, allow_host_access
        )
        self.shared_sidecars = SharedSidecars(self.daemon)
        self._sweeping = asyncio.create_task(owner.sweep())
        self._plans: Once[ComposePlan] = Once()
        self._told_of_stand_in = False
        self._closing: asyncio.Future[None] | None = None

    @classmethod
    async def open(cls, context: BackendContext, environ: Mapping[str, str] = os.environ) -> Self:
        """Raises UsageError, with the fix, if `environ` leads to no daemon that we can use."""
        engine = await Engine.open(find_endpoint(environ))
        if engine.info["OSType"] != "linux":
            raise UsageError(
                f"The Docker daemon at {engine.endpoint} runs {engine.info['OSType']} "
                "containers. Switch it to Linux containers."
            )
        networks, owner = Networks(engine, environ), await Owner.open(engine)
        return cls(context, engine, networks, owner, environ)

    async def refusals(self, task: Task) -> list[Unsupported]:
        reasons = [(need.setting, await self._obstacle(need, task)) for need in task.requirements]
        refused = [Unsupported(setting, reason) for setting, reason in reasons if reason]
        return refused + gpu_types(task, "Docker cannot choose a GPU by its type")

    def reserve(self, task: Task) -> AbstractAsyncContextManager[None]:
        """The daemon gives every container its first GPUs, so their trials take turns."""
        if not needs_gpus(task):
            return nullcontext()
        name = hashlib.sha256(str(self.daemon.engine.endpoint).encode()).hexdigest()
        return locked(cache_dir() / "gpus" / name[:16])

    def free_memory_mb(self) -> int | None:
        """A daemon tells only its total, and may be on another machine."""
        engine = self.daemon.engine
        total = int(engine.info["MemTotal"]) >> 20
        return min(total, free_memory_here_mb()) if engine.is_here else total

    async def prepare(self, environment: Environment) -> str:
        return str((await self._main_image(self._runnable(environment)))[IDENTITY])

    async def architecture(self, environment: Environment) -> str:
        """The image's, which the daemon may be emulating."""
        environment, own = self._runnable(environment), self.daemon.engine.machine
        named = (await self._main_image(environment))["Architecture"]
        return own if not named or runs_on(named, own) else machine_for(named)

    async def start(
        self, environment: Environment, bundle: Path | None = None, seconds: float | None = None
    ) -> RemoteSandbox:
        environment = self._runnable(environment)
        compose = environment.compose
        provider: ContainerProvider
        if compose:
            from terminalbench.sandbox.docker.compose import ComposeProject

            provider = ComposeProject(self.daemon, environment, await self._plan(environment))
        else:
            provider = SingleContainer(self.daemon, environment, self.shared_sidecars)
        sandbox = RemoteSandbox(provider, compose.service if compose else None, self._guard)
        await self.track(sandbox, sandbox.start(environment.network, bundle))
        return sandbox

    async def diagnose(self, try_task: Callable[[], Awaitable[str | None]]) -> list[Diagnosis]:
        """No task is tried, since that could pull an image."""
        engine = self.daemon.engine
        product = f"{'Podman' if engine.is_podman else 'Docker'} {engine.version['Version']}"
        return [Diagnosis(True, self.name, f"{product} on {engine.machine}, at {engine.endpoint}")]

    async def remove_leftovers(self) -> int:
        """That begins whenever it is opened."""
        return await self._sweeping

    async def close(self) -> None:
        self._closing = self._closing or asyncio.ensure_future(self._tear_down())
        await uninterrupted(self._closing)

    async def _tear_down(self) -> None:
        await asyncio.gather(
            self._plans.cancel(), self.daemon.volume_cache.close(), self.images.close()
        )
        await super().close()
        await asyncio.wait([self._sweeping])
        await self.daemon.owner.release()

    async def _disk(self) -> Disk:
        if self._data_root:
            return Disk.at(self._data_root)
        for sandbox in self._guard.watched:
            if isinstance(sandbox, RemoteSandbox):
                return await sandbox.disk()
        raise OSError("only a sandbox can read a remote daemon's disk")

    async def _obstacle(self, need: Requirement, task: Task) -> str | None:
        daemon = self.daemon
        match need.feature:
            case Feature.COMPOSE:
                if daemon.engine.is_podman:
                    return "Podman cannot hold several services to a network policy"
                found = await daemon.cli.plugin("compose")
                return None if found else "it needs Docker Compose 2, which is not installed"
            case Feature.GPU:
                runtimes = daemon.engine.info.get("Runtimes") or ()
                return None if "nvidia" in runtimes else "the daemon has no nvidia runtime"
            case Feature.HOST_ACCESS | Feature.HOST_NETWORK if not daemon.allow_host_access:
                return "it reaches outside its containers; --allow-host-access allows that"
            case Feature.HOST_ACCESS:
                return None
            case Feature.HOST_NETWORK:
                is_open = all(policy.is_public for policy in task.networks)
                return None if is_open else "that network cannot be turned off or filtered"
        return _NOT_HERE.get(need.feature, "the Docker back end has no such thing")

    def _runnable(self, environment: Environment) -> Environment:
        if environment.image == HOST_IMAGE and not self._told_of_stand_in:
            self._told_of_stand_in = True
            log.info("On Docker, %s stands in for the image %s", HOST_STAND_IN, HOST_IMAGE)
        environment = without_host_image(environment)
        if environment.compose or environment.platform or not self.images.default_platform:
            return environment  # Compose reads that variable itself.
        return replace(environment, platform=self.images.default_platform)

    async def _main_image(self, environment: Environment) -> ImageInfo:
        if environment.compose:
            return (await self._plan(environment)).images[environment.compose.service]
        return await self.images.get(environment.image, environment.platform, environment.network)

    async def _plan(self, environment: Environment) -> "ComposePlan":
        from terminalbench.sandbox.docker.compose_plan import make_plan

        # The plan holds on to `environment`, so its id cannot come to mean another.
        return await self._plans.get(id(environment), lambda: make_plan(self.daemon, environment))
