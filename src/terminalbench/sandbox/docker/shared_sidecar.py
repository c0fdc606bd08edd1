"""Sandboxes of one image share a privileged sidecar, so each costs the daemon only one container.

The sidecar sees the processes of the daemon's machine, and starts each sandbox's file server,
router and tests in that sandbox's namespaces. The agent's container stays the daemon's own work.
Where this cannot be done, each sandbox has the containers of sidecars.py.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from itertools import chain
from typing import Any

from terminalbench.core.aio import uninterrupted
from terminalbench.core.errors import Fault, Party
from terminalbench.sandbox.confinement import CAPABILITY_MASK
from terminalbench.sandbox.docker import launcher
from terminalbench.sandbox.docker.container import run_attached, volume_mounts
from terminalbench.sandbox.docker.daemon import Daemon
from terminalbench.sandbox.docker.launcher import Job, Launcher
from terminalbench.sandbox.docker.owner import remove_container
from terminalbench.sandbox.docker.sidecars import CAPABILITIES, before_creation
from terminalbench.sandbox.limit_files import limit_files
from terminalbench.sandbox.network.netlink import NetlinkStep
from terminalbench.sandbox.protocol import Limits
from terminalbench.sandbox.remote import tunnel
from terminalbench.sandbox.remote.provider import Exec, blanked
from terminalbench.sandbox.toolkit import TOOLS

log = logging.getLogger(__name__)

MAX_SANDBOXES = 16
"""A sidecar serves this many in its life, which bounds its descriptors and control groups."""

_CPU_SHARES = 1024 * MAX_SANDBOXES  # So that each one's tests weigh no less than a container.
_NET_ADMIN, _NET_RAW = 1 << 12, 1 << 13


class SharedSidecar:
    """This container starts with its first sandbox, and is removed with its last."""

    def __init__(self, daemon: Daemon, image: Mapping[str, Any]) -> None:
        self.daemon, self._name = daemon, daemon.owner.new_name()
        self._served = self._serving = 0
        self._launcher: Launcher | None = None
        self._starting = asyncio.create_task(self._start(image))

    @property
    def has_room(self) -> bool:
        has_ended = self._launcher and self._launcher.ended.is_set()
        return not has_ended and self._serving > 0 and self._served < MAX_SANDBOXES

    async def join(self) -> Launcher:
        """Unless it raises, `leave` must follow."""
        self._served, self._serving = self._served + 1, self._serving + 1
        try:
            return await asyncio.shield(self._starting)
        except BaseException:
            await uninterrupted(self.leave())
            raise

    async def leave(self) -> None:
        self._serving -= 1
        if self._serving:
            return
        self._starting.cancel()
        await asyncio.gather(self._starting, return_exceptions=True)
        try:
            await remove_container(self.daemon.engine, self._name)
        finally:
            if self._launcher:
                self._launcher.close()

    async def _start(self, image: Mapping[str, Any]) -> Launcher:
        daemon, engine = self.daemon, self.daemon.engine
        names = (pair.partition("=")[0] for pair in (image.get("Config") or {}).get("Env") or ())
        config = {
            "Image": image["Id"],
            "Entrypoint": [*launcher.PROGRAM, engine.machine],
            "User": "0",
            "Env": [f"{name}={value}" for name, value in blanked(names, {}).items()],
            "Labels": daemon.owner.labels("sidecar"),
            "NetworkDisabled": True,
            "HostConfig": {
                "Mounts": volume_mounts(await daemon.volume_cache.volumes(image["Id"])),
                "NetworkMode": "none",
                "PidMode": "host",
                "CgroupnsMode": "private",
                "ReadonlyRootfs": True,
                "CpuShares": _CPU_SHARES,
                "CapAdd": [*CAPABILITIES, "CAP_NET_ADMIN"],
                "SecurityOpt": daemon.security_options(sidecar=True),
            },
        }
        self._launcher = Launcher(await run_attached(engine, self._name, config))
        pid = await self._launcher.open()
        if pid != (await engine.call("GET", f"containers/{self._name}/json"))["State"]["Pid"]:
            raise Fault(Party.SANDBOX, "It does not know processes by the daemon's ids.")
        return self._launcher


class SharedSidecars:
    """This pool knows the sidecar that takes each image's next sandbox."""

    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon
        self._latest: dict[str, SharedSidecar] = {}
        self.is_possible = _may_share(daemon)

    async def join(self, image: Mapping[str, Any]) -> "SidecarShare | None":
        """None if this daemon cannot have a shared sidecar."""
        if not self.is_possible:
            return None
        self._latest = {key: one for key, one in self._latest.items() if one.has_room}
        if image["Id"] not in self._latest:
            self._latest[image["Id"]] = SharedSidecar(self._daemon, image)
        sidecar = self._latest[image["Id"]]
        try:
            return SidecarShare(sidecar, await sidecar.join())
        except Fault as fault:  # A policy of the daemon's may forbid it, for one.
            log.debug("Each sandbox gets sidecars of its own. A shared one failed: %s", fault)
            self.is_possible = False
            return None


class SidecarShare:
    """This `PrivilegedSidecar` is one sandbox's use of a shared sidecar."""

    def __init__(self, sidecar: SharedSidecar, launcher: Launcher) -> None:
        self._sidecar, self._launcher, self._engine = sidecar, launcher, sidecar.daemon.engine
        self._agent: tuple[object, ...] = ()
        self._home: dict[str, str] = {}
        self.agent_created = 0.0

    async def prepare(
        self, container: str, env: Mapping[str, str], limits: Limits, mounted: Mapping[str, str]
    ) -> None:
        """Give our processes the limits of the agent's container, and mount these texts in it."""
        described = await self._engine.call("GET", f"containers/{container}/json")
        self._agent = (described["State"]["Pid"], described["Id"])
        self._home = {"HOME": env["HOME"]} if "HOME" in env else {}
        self.agent_created = before_creation(described)
        settings = limit_files(limits, unified=self._engine.info.get("CgroupVersion") == "2")
        job = self._start("prepare", [*chain(*chain(*settings.values(), mounted.items()))])
        said = b""
        while piece := await job.read():
            said += piece[1]
        if await job.exit_code() != 0:
            why = said.decode(errors="replace").strip()
            raise Fault(Party.SANDBOX, f"The sandbox did not start. {why}")

    async def start_file_server(self, variables: Mapping[str, str]) -> Job:
        return self._sealed("file_server", (), "file_server", variables)

    async def is_file_server_stopped(self) -> bool:
        """The launcher kills one that is stopped."""
        return False

    async def execute_sealed(self, variables: Mapping[str, str], *user: str) -> Exec:
        job = self._sealed("tests", user, "relay", variables)
        return Exec(job, job.exit_code)

    async def ending(self) -> None:
        await self._launcher.ended.wait()

    async def start_tunnel(self) -> Job:
        return self._start("network", (0, *tunnel.PROGRAM))

    async def start_router(self, steps: Sequence[NetlinkStep]) -> Job:
        arguments = tunnel.RouterTunnel.arguments(steps)
        return self._start("network", (_NET_ADMIN | _NET_RAW, *tunnel.PROGRAM, *arguments))

    @asynccontextmanager
    async def removing(self) -> AsyncIterator[None]:
        """Leave the sidecar while this block removes the agent's container."""
        leaving = asyncio.create_task(self._sidecar.leave())
        try:
            yield
        finally:
            await leaving

    def _sealed(
        self, role: str, user: Sequence[str], script: str, variables: Mapping[str, str]
    ) -> Job:
        uid, gid, groups = (*user, "", "", "")[:3]
        argv = TOOLS.script("seal", role, str(CAPABILITY_MASK), uid, gid, groups, script)
        return self._start(role, argv, {**self._home, **variables})

    def _start(
        self, role: str, words: Sequence[object], variables: Mapping[str, str] | None = None
    ) -> Job:
        return self._launcher.start(role, (*self._agent, *words), variables or {})


def _may_share(daemon: Daemon) -> bool:
    """It takes real root, every limit, and containers that are plain processes of one kernel."""
    engine = daemon.engine
    options = " ".join(engine.info.get("SecurityOptions") or ())
    return (
        not engine.is_podman
        and "name=rootless" not in options
        and "name=userns" not in options
        and engine.info.get("DefaultRuntime") in ("runc", "crun")
        and "CgroupVersion" in engine.info  # Since Docker 20.10, as is `CgroupnsMode`.
        and engine.machine in ("x86_64", "aarch64")  # The launcher knows their system calls.
        and daemon.has_every_limit
    )
