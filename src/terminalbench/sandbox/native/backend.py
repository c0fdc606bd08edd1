"""The native back end runs OCI containers with crun, and needs no daemon."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Self

from terminalbench.core import programs
from terminalbench.core.aio import Once, uninterrupted
from terminalbench.core.errors import Fault, UsageError
from terminalbench.sandbox import toolkit
from terminalbench.sandbox.limits import free_memory_here_mb
from terminalbench.sandbox.native import network, workspace
from terminalbench.sandbox.native.cgroups import Cgroups
from terminalbench.sandbox.native.gpus import Gpus
from terminalbench.sandbox.native.identity import ONE_USER_FIX, Identity
from terminalbench.sandbox.native.image import Image, host_image
from terminalbench.sandbox.native.oci import NativeHost
from terminalbench.sandbox.native.sandbox import NativeSandbox, Shared
from terminalbench.sandbox.native.store import NativeImages
from terminalbench.sandbox.native.supervisor import Supervisor
from terminalbench.sandbox.network.uplink import Uplink
from terminalbench.sandbox.protocol import Backend, BackendContext, Diagnosis, Unsupported
from terminalbench.sandbox.requirements import (
    environments,
    foreign_platforms,
    most_gpus,
    other_users,
    uses_network,
)
from terminalbench.sandbox.storage import Disk, StorageGuard
from terminalbench.tasks.network import NO_NETWORK, NetworkPolicy
from terminalbench.tasks.task import HOST_IMAGE, Environment, Feature, Resources, Task

if TYPE_CHECKING:
    from terminalbench.sandbox.native.build.isolation import Isolation

_DISK_INTERVAL = 0.02
_NO_SUCH_THING = "the native sandbox has no such thing"
_NEEDS_COMPOSE = "only Compose itself can apply that, with `--env docker`"
_NOT_HERE = {
    Feature.HOST_ACCESS: "the native sandbox gives no access to the host",
    Feature.HOST_NETWORK: "the native sandbox gives no access to the host",
    Feature.OTHER_OS: "the native sandbox runs Linux only",
}
_LIMITS_FIX = (
    "Tasks run without them, and results record that. To have them, run as root, or with "
    "control groups version 2 under `systemd-run --user --scope tbench ...`."
)
_NAMESPACE_FIX = (
    "An ordinary user needs unprivileged user namespaces: see `sysctl user.max_user_namespaces` "
    "and, on Ubuntu, `kernel.apparmor_restrict_unprivileged_userns`. Inside a container, it needs "
    "to be privileged. Otherwise use `--env docker`."
)


class NativeBackend(Backend):
    """This starts each sandbox through the supervisor, which owns all of them."""

    name = "native"

    def __init__(
        self, context: BackendContext, supervisor: Supervisor, machine: NativeHost
    ) -> None:
        super().__init__(context)
        self.machine = machine
        self.images = NativeImages(self._live_supervisor, machine, self._isolated)
        self._sweeping = supervisor.call(workspace.sweep, str(supervisor.directory.parent))
        self._supervisor = supervisor
        self._reviving = asyncio.Lock()
        self._numbers = itertools.count(1)
        self._probes: Once[str | None] = Once()
        self._uplink = Uplink.here()
        self._host: Image | None = None
        self._guard = StorageGuard(self._disk, _DISK_INTERVAL)
        self._gpus = Gpus.shared()

    @classmethod
    async def open(cls, context: BackendContext) -> Self:
        identity = Identity.discover()
        supervisor = Supervisor(identity)
        try:
            crun, kit = await programs.locate(programs.CRUN), await toolkit.local_toolkit()
            try:
                await supervisor.started()
            except OSError as error:
                cause = f"The native sandbox cannot run here: {error.strerror or error}."
                raise UsageError(f"{cause} {_NAMESPACE_FIX}") from None
        except BaseException:
            await supervisor.close()
            raise
        return cls(context, supervisor, NativeHost(identity, Cgroups.discover(), crun, kit))

    async def refusals(self, task: Task) -> list[Unsupported]:
        refused = [
            Unsupported(need.setting, _NOT_HERE.get(need.feature, _NO_SUCH_THING))
            for need in task.requirements
            if need.feature not in (Feature.COMPOSE, Feature.GPU)
        ]
        projects = [one.compose for one in environments(task) if one.compose]
        refused += (
            Unsupported(name, _NEEDS_COMPOSE) for one in projects for name in one.untranslated
        )
        refused += filter(None, [self._gpus.refusal(environments(task))])
        refused += foreign_platforms(task)
        if self.machine.identity.one_user:
            refused += (Unsupported(f"the user {user}", ONE_USER_FIX) for user in other_users(task))
        if (projects or uses_network(task)) and (obstacle := await self.network_obstacle()):
            refused.append(Unsupported("its network", obstacle))
        return refused

    async def network_obstacle(self) -> str | None:
        """Why no sandbox can have a network here, with the fix."""

        async def probe() -> str | None:
            return await (await self._live_supervisor()).call(network.probe)

        return await self._probes.get("network", probe)

    def free_memory_mb(self) -> int | None:
        return free_memory_here_mb()

    async def prepare(self, environment: Environment) -> str:
        image, _ = await asyncio.gather(self._image(environment), self._other_images(environment))
        return image.identity

    def reserve(self, task: Task) -> AbstractAsyncContextManager[None]:
        return self._gpus.reserve(environments(task)) if most_gpus(task) else nullcontext()

    async def start(
        self, environment: Environment, bundle: Path | None = None, seconds: float | None = None
    ) -> NativeSandbox:
        image, others = await asyncio.gather(
            self._image(environment), self._other_images(environment)
        )
        shared = await self._shared()
        name = workspace.prefix(str(shared.supervisor.directory)) + str(next(self._numbers))
        gpus = self._gpus.edits(environment)
        if environment.compose:
            from terminalbench.sandbox.native.project import NativeProject

            images = {environment.compose.service: image, **others}
            project = NativeProject(shared, name, images, environment, bundle, gpus)
            await self.track(project, project.start())
            return project
        sandbox = NativeSandbox(shared, name, image, environment, bundle, gpus)
        await self.track(sandbox, uninterrupted(sandbox.start()))
        return sandbox

    async def diagnose(self, try_task: Callable[[], Awaitable[str | None]]) -> list[Diagnosis]:
        if problem := await try_task():
            return [Diagnosis(False, self.name, problem)]
        identity = self.machine.identity
        who = "an ordinary user" if identity.rootless else "root"
        users = "sandboxes can have any user"
        if identity.one_user:
            users = f"sandboxes have only root, so apt and other users fail: {ONE_USER_FIX}"
        buildah = programs.installed(programs.BUILDAH) or "fetched when first needed"
        return [
            Diagnosis(True, self.name, f"a demo task passed, with {self.machine.crun}, as {who}"),
            Diagnosis(not identity.one_user, "users", users),
            await self._diagnose_limits(),
            await self._diagnose_network(),
            Diagnosis(True, "images", f"buildah is {buildah}"),
        ]

    async def remove_leftovers(self) -> int:
        """That begins whenever it is opened."""
        return await self._sweeping

    async def close(self) -> None:
        await self._probes.cancel()
        await self.images.close()
        await super().close()
        await asyncio.wait([self._sweeping])
        await self._supervisor.close()

    async def _diagnose_limits(self) -> Diagnosis:
        wanted = Environment(HOST_IMAGE, network=NO_NETWORK, resources=Resources(1, 256))
        try:
            sandbox = await self.start(wanted)
        except Fault as fault:
            return Diagnosis(False, "limits", fault.message)
        await sandbox.close()
        limits = sandbox.facts.limits
        granted = {"CPU": limits.cpus, "memory": limits.memory_mb, "process": limits.processes}
        if lacking := [name for name, value in granted.items() if value is None]:
            return Diagnosis(False, "limits", f"no {', '.join(lacking)} limits. {_LIMITS_FIX}")
        return Diagnosis(True, "limits", "CPU, memory, processes and storage are limited")

    async def _diagnose_network(self) -> Diagnosis:
        try:
            await (await self.start(Environment(HOST_IMAGE))).close()
        except (Fault, UsageError) as error:
            return Diagnosis(False, "network", str(error))
        return Diagnosis(True, "network", "sandboxes can have a private network")

    async def _disk(self) -> Disk:
        return Disk.at(self._supervisor.directory.parent)

    async def _image(self, environment: Environment) -> Image:
        if environment.image != HOST_IMAGE:
            return await self.images.get(environment.image, environment.network)
        self._host = self._host or host_image(self.context.private)
        return self._host

    async def _other_images(self, environment: Environment) -> dict[str, Image]:
        """Those of the services beside the agent's. Their builds may reach what its own may."""
        compose = environment.compose
        others = [one for one in compose.services if one.name != compose.service] if compose else []
        wanted = (replace(one.environment, network=environment.network) for one in others)
        images = await asyncio.gather(*map(self._image, wanted))
        return {one.name: image for one, image in zip(others, images, strict=True)}

    async def _live_supervisor(self) -> Supervisor:
        """A killed supervisor takes its sandboxes with it, but need not end the run."""
        async with self._reviving:
            if not self._supervisor.alive:
                await self._supervisor.close()
                self._supervisor = Supervisor(self.machine.identity)
                await self._supervisor.started()
        return self._supervisor

    async def _shared(self) -> Shared:
        supervisor = await self._live_supervisor()
        return Shared(supervisor, self.machine, self._uplink, self._guard, self.images.damage)

    @asynccontextmanager
    async def _isolated(self, policy: NetworkPolicy) -> AsyncIterator["Isolation"]:
        from terminalbench.sandbox.native.build.isolation import isolated

        obstacle = await self.network_obstacle()
        async with isolated(await self._shared(), policy, obstacle) as isolation:
            yield isolation
