"""A container of ours leads other containers' traffic to a `Router` in this process."""

import io
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any

from terminalbench.core.aio import Once
from terminalbench.sandbox.docker.connection import DaemonStream
from terminalbench.sandbox.docker.container import run_attached, volume_mounts
from terminalbench.sandbox.docker.engine import Engine
from terminalbench.sandbox.docker.owner import LABEL, Owner, remove_container
from terminalbench.sandbox.docker.volume_cache import VolumeCache
from terminalbench.sandbox.launch import HOSTNAME
from terminalbench.sandbox.network import netlink
from terminalbench.sandbox.network.uplink import Uplink
from terminalbench.sandbox.protocol import RefusedConnection
from terminalbench.sandbox.remote.tunnel import PROGRAM, RouterTunnel
from terminalbench.tasks.network import NetworkPolicy

_EMPTY_IMAGE = "localhost/terminalbench-empty"


class Routing:
    """All of one back end's router containers share this image and these settings."""

    def __init__(
        self, engine: Engine, owner: Owner, volume_cache: VolumeCache, uplink: Uplink
    ) -> None:
        self.engine, self.owner = engine, owner
        self.volume_cache, self.uplink = volume_cache, uplink
        self._images: Once[str] = Once()

    async def image(self) -> str:
        """An image with no files, since the router's programs are all in the toolkit."""

        async def obtain() -> str:
            if not await self.engine.find(f"images/{_EMPTY_IMAGE}/json"):
                request = ("POST", "images/create", io.BytesIO(bytes(1024)))
                label = f"LABEL {LABEL}=router"
                async for _ in self.engine.follow(
                    *request, fromSrc="-", repo=_EMPTY_IMAGE, changes=label
                ):
                    pass
            return _EMPTY_IMAGE

        return await self._images.get("empty", obtain)

    async def start_container(
        self,
        name: str,
        steps: Sequence[netlink.NetlinkStep],
        host: Mapping[str, Any],
        endpoints: Mapping[str, Any] | None = None,
        hostname: str = "",
    ) -> DaemonStream:
        """`host` has its network's settings, as in Docker's `HostConfig`."""
        image = await self.image()
        mounts = volume_mounts(await self.volume_cache.volumes(image))
        rights = {"CapDrop": ["ALL"], "CapAdd": ["NET_ADMIN", "NET_RAW"]}
        config = {
            "Image": image,
            "Hostname": hostname,
            "Entrypoint": [*PROGRAM, *RouterTunnel.arguments(steps)],
            "Labels": self.owner.labels("router"),
            "HostConfig": {"Mounts": mounts, **rights, **host},
        }
        return await run_attached(self.engine, name, config, endpoints=endpoints)

    @asynccontextmanager
    async def for_build(self, policy: NetworkPolicy) -> AsyncIterator["RouterContainer"]:
        """A container whose network a build's steps can join."""
        router = RouterContainer(self)
        try:
            # The steps get its name and its /etc/hosts, where Docker lists only its own addresses.
            names = {"Dns": [netlink.NAMESERVER], "ExtraHosts": [f"{HOSTNAME}:127.0.1.1"]}
            host = {"NetworkMode": "none", **names}
            await router.start(policy, netlink.own_namespace(), host, hostname=HOSTNAME)
            yield router
        finally:
            await router.remove()


class RouterContainer:
    """This container shares no processes with the sandbox: the agent cannot see or kill it."""

    def __init__(self, routing: Routing) -> None:
        self._routing, self.name = routing, routing.owner.new_name()
        self._is_made = False
        self._tunnel: RouterTunnel | None = None

    async def start(
        self,
        policy: NetworkPolicy,
        steps: Sequence[netlink.NetlinkStep],
        host: Mapping[str, Any],
        endpoints: Mapping[str, Any] | None = None,
        hostname: str = "",
    ) -> None:
        routing, self._is_made = self._routing, True
        stream = await routing.start_container(self.name, steps, host, endpoints, hostname)
        self._tunnel = RouterTunnel(stream, routing.uplink, policy)
        await self._tunnel.open()

    def set_policy(self, policy: NetworkPolicy) -> None:
        if self._tunnel:
            self._tunnel.router.set_policy(policy)

    @property
    def has_ended(self) -> bool:
        return bool(self._tunnel and self._tunnel.has_ended)

    def refusals(self) -> dict[RefusedConnection, int]:
        return self._tunnel.router.refusals() if self._tunnel else {}

    async def remove(self) -> None:
        try:
            if self._is_made:
                await remove_container(self._routing.engine, self.name)
        finally:
            if self._tunnel:
                self._tunnel.close()
