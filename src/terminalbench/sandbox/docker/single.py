"""Most sandboxes are one container, which ends and is removed when this process ends."""

from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from terminalbench.core.errors import Fault, Party
from terminalbench.sandbox.docker.connection import DaemonStream
from terminalbench.sandbox.docker.container import DockerContainer, run_attached, volume_mounts
from terminalbench.sandbox.docker.daemon import Daemon
from terminalbench.sandbox.docker.engine import EngineError
from terminalbench.sandbox.docker.mounts import user_mounts
from terminalbench.sandbox.docker.owner import remove_container
from terminalbench.sandbox.docker.routing import RouterContainer
from terminalbench.sandbox.docker.sidecars import Sidecars
from terminalbench.sandbox.docker.store import IDENTITY
from terminalbench.sandbox.launch import PINNED_FOLDERS, Launch, placed_files
from terminalbench.sandbox.network import netlink
from terminalbench.sandbox.protocol import Limits, RefusedConnection
from terminalbench.sandbox.remote.provider import OpenedContainer
from terminalbench.sandbox.toolkit import TOOLS
from terminalbench.tasks.network import NetworkPolicy
from terminalbench.tasks.task import Environment


class SingleContainer:
    """This `ContainerProvider` runs one container through the Engine API."""

    def __init__(self, daemon: Daemon, environment: Environment) -> None:
        self._daemon, self._engine, self._environment = daemon, daemon.engine, environment
        self._name = daemon.owner.new_name()
        self._labels = daemon.owner.labels("sandbox")
        self._is_made = False
        self._router: RouterContainer | None = None
        self._init: DaemonStream | None = None
        self._sidecars: Sidecars | None = None

    async def open(self, bundle: Path | None) -> OpenedContainer:
        engine, environment = self._engine, self._environment
        image = await self._daemon.images.get(
            environment.image, environment.platform, environment.network
        )
        cached = await self._daemon.volume_cache.volumes(image["Id"], bundle)
        launch = self._daemon.launch(environment, image)
        limits = self._daemon.limits(environment.resources)
        mounts = await user_mounts(self._daemon, environment.mounts, image["Id"])
        self._is_made = True
        config = self._config(image["Id"], cached, launch, limits)
        config["HostConfig"]["Mounts"] += (mount.for_engine() for mount in mounts)
        try:
            self._init = await run_attached(engine, self._name, config, environment.platform)
        except EngineError as error:
            if "unable to find user" in error.said or "unable to find group" in error.said:
                raise Fault(Party.TASK, f"The sandbox cannot start: {error.said}.") from None
            raise
        files = placed_files(environment, launch)
        container = DockerContainer(engine, self._name, launch.env, launch.workdir, launch.user)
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
        self._sidecars = Sidecars(self._daemon, container, image["Id"])
        facts = (image[IDENTITY], launch, limits, folders, files, tuple(environment.mounts))
        known = None if launch.service else repr(layout)
        return OpenedContainer(
            container, self._sidecars, self._init, *facts, layout=known, cores=engine.info["NCPU"]
        )

    async def ready(self) -> Mapping[str, DockerContainer]:
        return {}

    async def set_network(self, policy: NetworkPolicy) -> None:
        if self._router:
            self._router.set_policy(policy)
            self._router.switch_device(up=not policy.is_off)
        elif not policy.is_off:
            self._router = RouterContainer(self._daemon.routing)
            host = {"NetworkMode": f"container:{self._name}"}
            await self._router.start(policy, netlink.own_namespace(), host)

    def refusals(self) -> Mapping[RefusedConnection, int]:
        return self._router.refusals() if self._router else {}

    def has_lost_network(self) -> bool:
        return bool(self._router and self._router.has_ended)

    async def remove(self) -> None:
        try:
            if self._is_made:
                async with (
                    self._sidecars.removing(self._router) if self._sidecars else nullcontext()
                ):
                    await remove_container(self._engine, self._name)
        finally:
            if self._init:
                self._init.close()

    def _config(
        self, image: str, cached: Mapping[str, str], launch: Launch, limits: Limits
    ) -> dict[str, Any]:
        environment = self._environment
        hosts = dict(environment.extra_hosts)
        hosts.setdefault(
            launch.hostname, "127.0.1.1" if environment.network.is_off else netlink.ADDRESS
        )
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
            "ExtraHosts": [f"{name}:{address}" for name, address in hosts.items()],
            "Dns": list(environment.dns or [netlink.NAMESERVER]),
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
