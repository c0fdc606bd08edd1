"""Compose starts a sandbox that has several services."""

import asyncio
import re
from collections.abc import Mapping
from contextlib import AsyncExitStack, nullcontext, suppress
from dataclasses import replace
from ipaddress import ip_network
from pathlib import Path
from typing import Any

from terminalbench.core.errors import Fault, Party
from terminalbench.sandbox.docker.cli import CliError
from terminalbench.sandbox.docker.compose_model import TRIAL, TrialProject
from terminalbench.sandbox.docker.compose_plan import ComposePlan, run_compose
from terminalbench.sandbox.docker.connection import DaemonStream
from terminalbench.sandbox.docker.container import DockerContainer, attach
from terminalbench.sandbox.docker.daemon import Daemon
from terminalbench.sandbox.docker.engine import EngineError
from terminalbench.sandbox.docker.mounts import user_mounts
from terminalbench.sandbox.docker.owner import remove_labelled
from terminalbench.sandbox.docker.routing import RouterContainer
from terminalbench.sandbox.docker.sidecars import Sidecars
from terminalbench.sandbox.docker.volume_cache import fill
from terminalbench.sandbox.launch import PINNED_FOLDERS
from terminalbench.sandbox.network import netlink
from terminalbench.sandbox.protocol import RefusedConnection
from terminalbench.sandbox.remote import archives
from terminalbench.sandbox.remote.provider import OpenedContainer
from terminalbench.tasks.network import NetworkPolicy
from terminalbench.tasks.task import Environment
from terminalbench.tasks.tree import Entry

_POLL = 0.05
_SERVICE = "com.docker.compose.service"
_PROGRESS = re.compile(r"^ *(?:Container|Volume|Network) .*\n?", re.MULTILINE)
# Compose has one exit code for every failure, and these would come again on another try.
_TASKS_OWN = re.compile(
    r"dependency failed|didn't complete successfully|unable to find (?:user|group)|exec: \""
)


class ComposeProject:
    """This `ContainerProvider` runs one trial's services as a Compose project."""

    def __init__(self, daemon: Daemon, environment: Environment, plan: ComposePlan) -> None:
        self._daemon, self._engine = daemon, daemon.engine
        self._environment, self._plan = environment, plan
        self._name = daemon.owner.new_name()
        self._router = RouterContainer(daemon.routing)
        self._members: dict[str, list[str]] = {}
        """The containers of each service."""
        self._up: asyncio.Task[None] | None = None
        self._init: DaemonStream | None = None
        self._sidecars: Sidecars | None = None

    async def open(self, bundle: Path | None) -> OpenedContainer:
        daemon, plan, environment = self._daemon, self._plan, self._environment
        cached = await daemon.volume_cache.volumes(plan.image_id, bundle)
        users = await user_mounts(daemon, environment.mounts, plan.image_id)
        rewrite = TrialProject(daemon, plan, self._name, cached, users)
        # Fixed subnets are taken in one order, so that two trials cannot each hold half.
        wanted_networks = sorted(rewrite.networks, key=lambda network: str(network["IPAM"]))
        made_networks = [await daemon.networks.create(network) for network in wanted_networks]
        await self._start_router([n for n in made_networks if not n["Internal"]], rewrite)
        await self._compose(rewrite, "create", "--no-build")
        filters = {"label": [f"{TRIAL}={self._name}"]}
        for made in await self._engine.call("GET", "containers/json", all=True, filters=filters):
            self._members.setdefault(made["Labels"][_SERVICE], []).append(made["Id"])
        await self._populate(rewrite)

        agent = self._members[plan.compose.service][0]
        self._init = await attach(self._engine, agent)
        # In the background: a service may wait for the agent's, whose entrypoint waits for us.
        starting = self._compose(rewrite, "up", "--detach", "--no-build", "--no-recreate")
        self._up = asyncio.create_task(starting)
        while (await self._inspect(agent))["State"]["Status"] not in ("running", "exited"):
            if self._up.done():
                await self._up
            await asyncio.wait([self._up], timeout=_POLL)

        launch, mounts = rewrite.launch, rewrite.agent["volumes"]
        theirs = {
            m["target"] for m in mounts if not m.get("source", "").startswith("tbench-pinned")
        }
        theirs |= {entry.partition(":")[0] for entry in rewrite.agent.get("tmpfs", ())}
        binds = (mount["target"] for mount in mounts if mount["type"] == "bind")
        wanted = () if rewrite.agent.get("read_only") else environment.scratch
        container = DockerContainer(self._engine, agent, launch.env, launch.workdir, launch.user)
        self._sidecars = Sidecars(daemon, container, plan.image_id)
        return OpenedContainer(
            container,
            self._sidecars,
            self._init,
            plan.identity,
            launch,
            rewrite.limits,
            open_folders=tuple(path for path in (*PINNED_FOLDERS, *wanted) if path not in theirs),
            files={},
            foreign=(*binds, *environment.mounts),
            cores=self._engine.info["NCPU"],
        )

    async def ready(self) -> Mapping[str, DockerContainer]:
        assert self._up
        await self._up
        others = {}
        for service, (member, *_) in self._members.items():
            if service == self._plan.compose.service:
                continue
            while _is_starting(found := await self._inspect(member)):
                await asyncio.sleep(4 * _POLL)
            config = found["Config"]
            env = dict(pair.partition("=")[::2] for pair in config["Env"] or ())
            place = (config["WorkingDir"] or "/", config["User"] or "0")
            others[service] = DockerContainer(self._engine, member, env, *place)
        return others

    async def set_network(self, policy: NetworkPolicy) -> None:
        """The services reach each other under any policy."""
        self._router.set_policy(policy.for_services())

    def refusals(self) -> Mapping[RefusedConnection, int]:
        return self._router.refusals()

    def has_lost_network(self) -> bool:
        return self._router.has_ended

    async def remove(self) -> None:
        try:
            if self._up:
                self._up.cancel()
                await asyncio.gather(self._up, return_exceptions=True)
            await self._router.remove()  # A network cannot go while it has a member.
            async with self._sidecars.removing() if self._sidecars else nullcontext():
                await remove_labelled(self._engine, f"{TRIAL}={self._name}")
        finally:
            if self._init:
                self._init.close()

    async def _start_router(self, networks: list[dict[str, Any]], rewrite: TrialProject) -> None:
        """The router answers at each network's gateway address. Its own is the last free one."""
        places = (
            p for s in rewrite.model["services"].values() for p in s.get("networks", {}).values()
        )
        fixed = {place.get("ipv4_address") for place in places if place}
        gateways, endpoints = [], {}
        for network in networks:
            for pool in network["IPAM"]["Config"]:
                if (subnet := ip_network(pool["Subnet"], strict=False)).version == 4:
                    gateways.append(pool["Gateway"])
                    last = (str(subnet[-n]) for n in range(2, subnet.num_addresses))
                    own = next(a for a in last if a not in fixed and a != pool["Gateway"])
                    endpoints[network["Name"]] = {"IPAMConfig": {"IPv4Address": own}}
        if endpoints:
            policy = self._environment.network.for_services()
            host = {"NetworkMode": next(iter(endpoints))}
            await self._router.start(policy, netlink.gateway_of_others(gateways), host, endpoints)

    async def _compose(self, rewrite: TrialProject, *words: str) -> None:
        try:
            await run_compose(self._daemon, self._name, rewrite.model, *words)
        except CliError as error:
            if (failure := EngineError(500, str(error))).stops_run:
                raise failure from None
            party = Party.TASK if _TASKS_OWN.search(str(error)) else Party.SANDBOX
            said = _PROGRESS.sub("", str(error)).strip() or str(error)
            with suppress(CliError):
                others = [name for name in self._members if name != self._plan.compose.service]
                project = (self._daemon, self._name, rewrite.model)
                logs = await run_compose(*project, "logs", "--tail=10", *others) if others else b""
                said += "\n" + logs[-2000:].decode(errors="replace")
            said = re.sub(rf"{self._name}-(\S+)-1\b", r"\1", said).strip()
            raise Fault(party, f"The task's services did not start:\n{said}") from None

    async def _populate(self, rewrite: TrialProject) -> None:
        if rewrite.volume_contents:
            async with AsyncExitStack() as stack:
                packed = {}
                for volume, (files, mode) in rewrite.volume_contents.items():
                    inside = (*archives.folders_of(files), *archives.leaves_of(files))
                    entries = [Entry(volume, None, mode)]
                    entries += (replace(entry, path=f"{volume}/{entry.path}") for entry in inside)
                    packed[volume] = await stack.enter_async_context(archives.packed(entries))
                await fill(self._engine, self._daemon.owner, self._plan.image_id, packed)
        for service, copies in rewrite.copies.items():
            async with archives.packed(copies) as archive:
                for member in self._members.get(service, ()):
                    await self._engine.call(
                        "PUT", f"containers/{member}/archive", archive, path="/"
                    )

    async def _inspect(self, container: str) -> Any:
        return await self._engine.call("GET", f"containers/{container}/json")


def _is_starting(container: dict[str, Any]) -> bool:
    state = container["State"]
    return bool(state["Running"]) and (state.get("Health") or {}).get("Status") == "starting"
