"""The native back end."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

from terminalbench.core import programs
from terminalbench.core.aio import Once, uninterrupted
from terminalbench.core.errors import Fault, UsageError
from terminalbench.sandbox import toolkit
from terminalbench.sandbox.limits import free_memory_here_mb, grant_limits
from terminalbench.sandbox.native import network, workspace
from terminalbench.sandbox.native.cgroups import Cgroups
from terminalbench.sandbox.native.host_image import host_image
from terminalbench.sandbox.native.identity import ONE_USER_FIX, Identity
from terminalbench.sandbox.native.image import Image
from terminalbench.sandbox.native.oci import NativeHost
from terminalbench.sandbox.native.sandbox import NativeSandbox
from terminalbench.sandbox.native.store import NativeImages
from terminalbench.sandbox.native.supervisor import Supervisor
from terminalbench.sandbox.network.builds import advice
from terminalbench.sandbox.network.uplink import Uplink
from terminalbench.sandbox.requirements import foreign_platforms, other_users, uses_network
from terminalbench.sandbox.sandboxes import OpenSandboxes
from terminalbench.sandbox.storage import Disk, StorageGuard
from terminalbench.tasks.network import NO_NETWORK, NetworkPolicy
from terminalbench.tasks.task import HOST_IMAGE, Environment, Feature, Task

_DISK_INTERVAL = 0.02
_NOT_HERE = {
    Feature.COMPOSE: "it needs Compose, which only `--env docker` runs",
    Feature.HOST_ACCESS: "the native sandbox gives no access to the host",
    Feature.HOST_NETWORK: "the native sandbox gives no access to the host",
    Feature.OTHER_OS: "the native sandbox runs Linux only",
}
_NAMESPACE_FIX = (
    "An ordinary user needs unprivileged user namespaces: see `sysctl user.max_user_namespaces` "
    "and, on Ubuntu, `kernel.apparmor_restrict_unprivileged_userns`. Inside a container, it needs "
    "to be privileged. Otherwise use `--env docker`."
)


class NativeBackend:
    name = "native"

    def __init__(
        self, supervisor: Supervisor, machine: NativeHost, private: Sequence[Path]
    ) -> None:
        self.machine, self._private = machine, private
        who = "an ordinary user" if machine.identity.rootless else "root"
        self.description = f"{machine.crun}, as {who}"
        self.images = NativeImages(self._live_supervisor, machine, self._build_network)
        self.swept = supervisor.call(workspace.sweep, str(supervisor.directory.parent))
        """How many killed runs' leftovers were removed."""
        self._supervisor = supervisor
        self._reviving = asyncio.Lock()
        self._numbers = itertools.count(1)
        self._probes: Once[str | None] = Once()
        self._uplink = Uplink.here()
        self._host: Image | None = None
        self._sandboxes = OpenSandboxes()
        self._guard = StorageGuard(self._disk, _DISK_INTERVAL)

    @classmethod
    async def open(cls, private: Sequence[Path] = ()) -> "NativeBackend":
        """Raises UsageError, naming what is missing, if this machine cannot have one."""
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
        return cls(supervisor, NativeHost(identity, Cgroups.discover(), crun, kit), private)

    async def refusals(self, task: Task) -> list[str]:
        refused = [
            f"{need.setting}: {_NOT_HERE.get(need.feature, 'the native sandbox has no such thing')}"
            for need in task.needs
        ]
        refused += foreign_platforms(task)
        if self.machine.identity.one_user:
            refused += (f"the user {user}: {ONE_USER_FIX}" for user in other_users(task))
        if uses_network(task) and (obstacle := await self.network_obstacle()):
            refused.append(f"the task needs a network, and {obstacle}")
        return refused

    async def network_obstacle(self) -> str | None:
        """Why no sandbox can have a network here, with the fix."""

        async def probe() -> str | None:
            return await (await self._live_supervisor()).call(network.probe)

        return await self._probes.get("network", probe)

    def free_memory_mb(self) -> int | None:
        return free_memory_here_mb()

    async def prepare(self, environment: Environment) -> str:
        return (await self._image(environment)).identity

    async def start(
        self, environment: Environment, bundle: Path | None = None, seconds: float | None = None
    ) -> NativeSandbox:
        image = await self._image(environment)
        supervisor = await self._live_supervisor()
        name = workspace.prefix(str(supervisor.directory)) + str(next(self._numbers))
        limits = grant_limits(environment.resources, controllers=self.machine.cgroups.parents)
        parts = (supervisor, self.machine, self._uplink, name, image, environment, limits, bundle)
        sandbox = NativeSandbox(*parts, self._guard, self.images.damage)
        await self._sandboxes.admit(sandbox, uninterrupted(sandbox.start()))
        return sandbox

    async def close(self) -> None:
        await self._probes.cancel()
        await self.images.close()
        await self._sandboxes.close()
        await asyncio.wait([self.swept])
        await self._supervisor.close()

    async def _disk(self) -> Disk:
        return Disk.at(self._supervisor.directory.parent)

    async def _image(self, environment: Environment) -> Image:
        if environment.image != HOST_IMAGE:
            return await self.images.get(environment.image, environment.network)
        self._host = self._host or host_image(self._private)
        return self._host

    async def _live_supervisor(self) -> Supervisor:
        """A killed supervisor takes its sandboxes with it, but need not end the run."""
        async with self._reviving:
            if not self._supervisor.alive:
                await self._supervisor.close()
                self._supervisor = Supervisor(self.machine.identity)
                await self._supervisor.started()
        return self._supervisor

    @asynccontextmanager
    async def _build_network(self, policy: NetworkPolicy) -> AsyncIterator[str]:
        """A private network for a build's commands: that of an otherwise idle sandbox."""
        obstacle = await self.network_obstacle()
        sandbox = await self.start(
            Environment(HOST_IMAGE, network=NO_NETWORK if obstacle else policy)
        )
        try:
            yield sandbox.network_namespace
        except Fault as fault:
            why = f"\nIt had no network, because {obstacle}." if obstacle else ""
            why += advice([*await sandbox.refusals()])
            raise Fault(fault.party, fault.message + why, stops_run=fault.stops_run) from None
        finally:
            await sandbox.close()
