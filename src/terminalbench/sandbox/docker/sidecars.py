"""Sidecars are our own containers beside the agent's, where it cannot have a shared sidecar.

The file server and the tests enter the sandbox from the privileged sidecar, which alone has the
capabilities to do so. The agent's container keeps Docker's defaults, and so does whatever anyone
starts in it.
"""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from datetime import datetime
from typing import Any

from terminalbench.core.errors import Fault, Party
from terminalbench.sandbox.confinement import SEAL
from terminalbench.sandbox.docker.connection import DaemonStream
from terminalbench.sandbox.docker.container import DockerContainer, run_attached, volume_mounts
from terminalbench.sandbox.docker.daemon import Daemon
from terminalbench.sandbox.docker.engine import EngineError
from terminalbench.sandbox.docker.owner import remove_container
from terminalbench.sandbox.network.netlink import NetlinkStep
from terminalbench.sandbox.remote import tunnel
from terminalbench.sandbox.remote.provider import Exec
from terminalbench.sandbox.toolkit import TOOLS

_MARGIN = 60  # Podman takes that time after it has made the container's layer.
CAPABILITIES = ("CAP_SYS_ADMIN", "CAP_SYS_PTRACE", "CAP_SYS_CHROOT", SEAL)
# What the tests must have as the agent has it.
_SHARED = """DeviceCgroupRules DeviceRequests Devices GroupAdd Memory MemorySwap NanoCpus PidsLimit
    Privileged Ulimits UsernsMode CpusetCpus""".split()  # noqa: SIM905


def before_creation(container: Mapping[str, Any]) -> float:
    """A time before a container, as the daemon describes it, had any files of its own."""
    return datetime.fromisoformat(container["Created"]).timestamp() - _MARGIN


class Sidecars:
    """This `PrivilegedSidecar` starts and removes the sidecars of one sandbox."""

    def __init__(self, daemon: Daemon, agent: DockerContainer, image: str) -> None:
        self._daemon, self._engine, self._agent, self._image = daemon, daemon.engine, agent, image
        self._names: list[str] = []
        self._sidecar = ""
        self.agent_created = 0.0
        """A time before the agent's container had any files of its own."""

    async def start_file_server(self, variables: Mapping[str, str]) -> DaemonStream:
        """Start the privileged sidecar. It runs the file server, and ends if that is killed."""
        described = await self._engine.call("GET", f"containers/{self._agent.id}/json")
        theirs = described["HostConfig"]
        self.agent_created = before_creation(described)
        if theirs["PidMode"] not in ("", "private"):  # Its first process would be another's.
            raise Fault(Party.TASK, "The agent's service cannot share another's processes (`pid`).")
        host: dict[str, Any] = {key: theirs[key] for key in _SHARED if theirs.get(key)} | {
            "PidMode": f"container:{self._agent.id}",
            "CapAdd": [*CAPABILITIES, *(theirs["CapAdd"] or ())],
            "SecurityOpt": self._daemon.security_options(sidecar=True),
        }
        for limit in host.get("Ulimits", ()):  # Podman gives a name that it will not take.
            limit["Name"] = limit["Name"].removeprefix("RLIMIT_").lower()
        self._sidecar = name = self._daemon.owner.new_name()
        return await self._start(
            name, "sidecar", TOOLS.script("enter", "file_server"), variables, host
        )

    async def is_file_server_stopped(self) -> bool:
        with suppress(EngineError, LookupError, TypeError, ValueError):
            # Docker runs ps with these options. Podman takes the names of columns.
            columns = "pid,state" if self._engine.is_podman else "-e -o pid,state"
            found = await self._engine.call(
                "GET", f"containers/{self._sidecar}/top", ps_args=columns
            )
            return bool(found["Processes"][0][1] == "T")
        return False

    async def execute_sealed(self, variables: Mapping[str, str], *user: str) -> Exec:
        sidecar = replace(self._agent, id=self._sidecar)
        return await sidecar.execute("enter", "0", variables, ("relay", *user))

    async def ending(self) -> None:
        with suppress(EngineError):
            await self._engine.call("POST", f"containers/{self._sidecar}/wait")

    async def start_tunnel(self) -> DaemonStream:
        """Its container shares only the network, so the agent can neither see nor kill it."""
        name, host = self._daemon.owner.new_name(), {"CapDrop": ["ALL"]}
        return await self._start(name, "tunnel", tunnel.PROGRAM, {}, host)

    async def start_router(self, steps: Sequence[NetlinkStep]) -> DaemonStream:
        self._names.append(name := self._daemon.owner.new_name())
        host = {"NetworkMode": f"container:{self._agent.id}"}
        return await self._daemon.routing.start_container(name, steps, host)

    @asynccontextmanager
    async def removing(self) -> AsyncIterator[None]:
        """Remove the sidecars while this block removes the agent's container."""
        removals = asyncio.gather(*(remove_container(self._engine, name) for name in self._names))
        try:
            if self._engine.is_podman:  # It keeps a container that another depends on.
                await asyncio.wait([removals])
            yield
        finally:
            await removals

    async def _start(
        self,
        name: str,
        purpose: str,
        argv: Sequence[str],
        variables: Mapping[str, str],
        host: Mapping[str, Any],
    ) -> DaemonStream:
        mounts = volume_mounts(await self._daemon.volume_cache.volumes(self._image))
        config = {
            "Image": self._image,
            "Entrypoint": argv,
            "User": "0:0",
            "Env": self._agent.blanked(variables),
            "Labels": self._daemon.owner.labels(purpose),
            "HostConfig": {"Mounts": mounts, "NetworkMode": f"container:{self._agent.id}", **host},
        }
        self._names.append(name)
        return await run_attached(self._engine, name, config)
