"""Most sandboxes are one container, which ends and is removed when this process ends."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from terminalbench.core.errors import Fault, Party
from terminalbench.sandbox.docker.connection import DaemonStream
from terminalbench.sandbox.docker.container import DockerContainer, run_attached, volume_mounts
from terminalbench.sandbox.docker.daemon import Daemon
from terminalbench.sandbox.docker.engine import EngineError
from terminalbench.sandbox.docker.mounts import user_mounts
from terminalbench.sandbox.docker.owner import remove_container
from terminalbench.sandbox.docker.shared_sidecar import SharedSidecars, SidecarShare
from terminalbench.sandbox.docker.sidecars import Sidecars
from terminalbench.sandbox.docker.store import IDENTITY
from terminalbench.sandbox.launch import PINNED_FOLDERS, Launch, placed_files
from terminalbench.sandbox.network import netlink
from terminalbench.sandbox.protocol import Limits, RefusedConnection
from terminalbench.sandbox.remote.provider import OpenedContainer
from terminalbench.sandbox.remote.tunnel import RouterTunnel
from terminalbench.sandbox.system_files import network_files
from terminalbench.sandbox.toolkit import TOOLS
from terminalbench.tasks.network import NetworkPolicy
from terminalbench.tasks.task import Environment


class SingleContainer:
    """This `ContainerProvider` runs one container through the Engine API."""

    def __init__(self, daemon: Daemon, environment: Environment, shared: SharedSidecars) -> None:
        self._shared = shared
        self._daemon, self._engine, self._environment = daemon, daemon.engine, environment
        self._name = daemon.owner.new_name()
        self._labels = daemon.owner.labels("sandbox")
        self._router: RouterTunnel | None = None
        self._init: DaemonStream | None = None
        self._sidecars: Sidecars | SidecarShare | None = None

    async def open(self, bundle: Path | None) -> OpenedContainer:
        engine, environment = self._engine, self._environment
        image = await self._daemon.images.get(
            environment.image, environment.platform, environment.network
        )
        cached = await self._daemon.volume_cache.volumes(image["Id"], bundle)
        launch = self._daemon.launch(environment, image)
        limits = self._daemon.limits(environment.resources)
        mounts = await user_mounts(self._daemon, environment.mounts, image["Id"])
        container = DockerContainer(engine, self._name, launch.env, launch.workdir, launch.user)
        texts = network_files(launch.hostname, self._hosts(launch), self._nameservers)
        # Only the daemon can give the tests GPUs, or put those files over another mount.
        is_covered = {"/etc", *texts} & {*environment.mounts, *environment.tmpfs}
        share = None if environment.gpus or is_covered else await self._shared.join(image)
        self._sidecars = share or Sidecars(self._daemon, container, image["Id"])
        config = self._config(image["Id"], cached, launch, limits)
        # Setting up even the network `none` can take the daemon longer than all the rest.
        config["NetworkDisabled"] = bool(share)
        config["HostConfig"]["Mounts"] += (mount.for_engine() for mount in mounts)
        try:
            self._init = await run_attached(engine, self._name, config, environment.platform)
        except EngineError as error:
            if "unable to find user" in error.said or "unable to find group" in error.said:
                raise Fault(Party.TASK, f"The sandbox cannot start: {error.said}.") from None
            raise
        if share:
            await share.prepare(self._name, launch.env, limits, texts)
        files = placed_files(environment, launch)
        # A tmpfs has a mode of its own, and may be read-only.
        mounted = (
            *environment.mounts,
            *(path for path in environment.tmpfs if path not in PINNED_FOLDERS),
        )
        folders = tuple(
            path for path in (*PINNED_FOLDERS, *environment.scratch) if path not in mounted
        )
        digests = {folder: tree.digest for folder, tree in files.items()}
        layout = (
            image["Id"],
            engine.version,
            folders,
            mounted,
            digests,
            environment.gpus,
            bool(bundle),
        )
        facts = (image[IDENTITY], launch, limits, folders, files, tuple(environment.mounts))
        known = None if launch.service else repr(layout)
        return OpenedContainer(
            container, self._sidecars, self._init, *facts, layout=known, cores=engine.info["NCPU"]
        )

    async def ready(self) -> Mapping[str, DockerContainer]:
        return {}

    async def set_network(self, policy: NetworkPolicy) -> None:
        if self._router:
            self._router.router.set_policy(policy)
            self._router.switch_device(up=not policy.is_off)
        elif not policy.is_off:
            assert self._sidecars
            stream = await self._sidecars.start_router(netlink.own_namespace())
            self._router = RouterTunnel(stream, self._daemon.routing.uplink, policy)
            await self._router.open()

    def refusals(self) -> Mapping[RefusedConnection, int]:
        return self._router.router.refusals() if self._router else {}

    def has_lost_network(self) -> bool:
        return bool(self._router and self._router.has_ended)

    async def remove(self) -> None:
        try:
            if self._sidecars:
                async with self._sidecars.removing():
                    await remove_container(self._engine, self._name)
        finally:
            for stream in (self._router, self._init):
                if stream:
                    stream.close()

    @property
    def _nameservers(self) -> list[str]:
        return list(self._environment.dns or [netlink.NAMESERVER])

    def _hosts(self, launch: Launch) -> list[tuple[str, str]]:
        hosts = dict(self._environment.extra_hosts)
        own = "127.0.1.1" if self._environment.network.is_off else netlink.ADDRESS
        hosts.setdefault(launch.hostname, own)
        return [*hosts.items()]

    def _config(
        self, image: str, cached: Mapping[str, str], launch: Launch, limits: Limits
    ) -> dict[str, Any]:
        environment = self._environment
        pinned = [
            {"Type": "volume", "Target": path, "VolumeOptions": {"Labels": self._labels}}
            for path in PINNED_FOLDERS
            if path not in (*environment.tmpfs, *environment.mounts)
        ]
        memory = (limits.memory_mb or 0) * 2**20
        host = {
            "Mounts": [*volume_mounts(cached), *pinned],
            "Tmpfs": {path: ",".join(options) for path, options in environment.tmpfs.items()},
            "NetworkMode": "none",
            "ExtraHosts": [f"{name}:{address}" for name, address in self._hosts(launch)],
            "Dns": self._nameservers,
            "SecurityOpt": self._daemon.security_options(),
            "NanoCpus": int((limits.cpus or 0) * 1e9),
            "Memory": memory,
            "MemorySwap": memory if self._engine.info.get("SwapLimit") else 0,
            "PidsLimit": limits.processes,
        }
        if environment.gpus:
            host["DeviceRequests"] = [{"Count": environment.gpus, "Capabilities": [["gpu"]]}]
        # Docker would make a missing working directory root's, so the entrypoint enters it later.
        service = launch.service and TOOLS.program("env", "-C", launch.workdir, *launch.service)
        return {
            "Image": image,
            "Entrypoint": TOOLS.script("init", *service),
            "User": launch.user,
            "Env": [f"{name}={value}" for name, value in launch.env.items()],
            "Hostname": launch.hostname,
            "Labels": self._labels,
            "HostConfig": host,
        }
