"""This runs a task's Compose project with no daemon: a native sandbox for each service."""

import asyncio
import posixpath
from collections.abc import Awaitable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from terminalbench.core.aio import uninterrupted
from terminalbench.core.errors import Fault, Party
from terminalbench.sandbox.launch import PINNED_FOLDERS
from terminalbench.sandbox.native import network, project_network
from terminalbench.sandbox.native.cdi import Edits
from terminalbench.sandbox.native.image import Image
from terminalbench.sandbox.native.network_handle import NetworkHandle
from terminalbench.sandbox.native.process import NativeProcess
from terminalbench.sandbox.native.project_network import Member
from terminalbench.sandbox.native.sandbox import Shared
from terminalbench.sandbox.native.service import OtherService, ServiceSandbox
from terminalbench.sandbox.network import netlink
from terminalbench.sandbox.protocol import Command, Download, Load, Sink
from terminalbench.tasks.compose.file import TRIAL_LOGS
from terminalbench.tasks.network import NetworkPolicy
from terminalbench.tasks.task import REWARD_DIR, Environment, Service, Volume
from terminalbench.tasks.tree import Tree

_HEAD_START = 1
"""Seconds for which a service waits for one that it depends on to go idle. Docker is that slow."""


class NativeProject(ServiceSandbox):
    """This is the agent's service, which starts and ends the others with itself."""

    _network: "ProjectNetworkHandle"

    def __init__(
        self,
        shared: Shared,
        name: str,
        images: Mapping[str, Image],
        environment: Environment,
        bundle: Path | None,
        gpus: Edits,
    ) -> None:
        """`images` has each service's."""
        assert environment.compose
        agent = _agents_service(environment)
        super().__init__(shared, name, images[agent.name], agent, bundle, gpus)
        self._network = ProjectNetworkHandle(shared.supervisor, shared.uplink, name)
        self._others = {
            one.name: OtherService(shared, f"{name}-service{number}", images[one.name], one)
            for number, one in enumerate(environment.compose.services)
            if one.name != agent.name
        }
        self._members: dict[str, ServiceSandbox] = {
            one.name: self._others.get(one.name, self) for one in environment.compose.services
        }
        self._starting: dict[str, asyncio.Task[None]] = {}
        self._readying: dict[str, asyncio.Task[str | None]] = {}
        """Each gives the reason why its service is not healthy, if it is not."""

    async def start(self) -> None:
        await uninterrupted(self._prepare())
        for name, member in self._members.items():
            self._starting[name] = asyncio.create_task(self._start_in_turn(member))
            self._readying[name] = asyncio.create_task(self._until_ready(member))
        await asyncio.gather(*self._readying.values())

    async def spawn(
        self, command: Command, stdout: Sink, stderr: Sink | None = None
    ) -> NativeProcess:
        if command.service in (None, self.service.name):
            return await super().spawn(command, stdout, stderr)
        other = self._others.get(command.service or "")
        if other is None or other.has_exited:
            problem = LookupError(f"no service {command.service!r} is running")
            return self._unstarted(problem, stderr or stdout)
        return await other.spawn(command, stdout, stderr)

    async def download(self, path: str, limit: int, service: str | None = None) -> Download | None:
        if service in (None, self.service.name):
            return await super().download(path, limit)
        other = self._others.get(service or "")
        return await other.download(path, limit) if other else None

    async def set_network(self, policy: NetworkPolicy) -> None:
        """The services reach each other under any policy."""
        await super().set_network(policy.for_services())

    async def oom_kills(self) -> int:
        others = [await other.oom_kills() for other in self._others.values()]
        return await super().oom_kills() + sum(others)

    async def load(self) -> Load:
        """Work that waits for another service is waiting for that one's CPU."""
        total = await super().load()
        for other in self._others.values():
            with suppress(Fault):  # It has ended.
                its = await other.load()
                cpu, runnable = total.cpu_seconds + its.cpu_seconds, total.runnable + its.runnable
                total = replace(total, cpu_seconds=cpu, runnable=runnable)
        return total

    async def cause_of_failure(self) -> Fault | None:
        causes = [await super().cause_of_failure()]
        causes += [await other.cause_of_failure() for other in self._others.values()]
        return next(filter(None, causes), None)

    async def _prepare(self) -> None:
        """Make the networks, and each service's files."""
        members = self._members
        with_network = {
            name: Member(
                one.service.attachments, (*one.service.environment.dns, netlink.NAMESERVER)[0]
            )
            for name, one in members.items()
            if not one.service.network_of
        }
        making = asyncio.ensure_future(self._network.make(with_network))
        await _all([making, *(member.make_root() for member in members.values())])
        await self._network.set_policy("", self._environment.network.for_services())
        volumes: dict[str, str] = {}
        for name, member in members.items():
            await member.join(making.result()[member.service.network_of or name], volumes)

    async def _tear_down(self) -> None:
        pending = [*self._starting.values(), *self._readying.values()]
        for task in pending:
            task.cancel()
        await asyncio.gather(*pending, return_exceptions=True)
        # No volume is removed while a service could still write to it.
        await asyncio.gather(
            *(one.stop() for one in self._members.values()), return_exceptions=True
        )
        await asyncio.gather(super()._tear_down(), *(one.close() for one in self._others.values()))

    async def _start_in_turn(self, member: ServiceSandbox) -> None:
        for name, condition in member.service.waits_for.items():
            await self._starting[name]
            other, problem = self._others.get(name), None
            if condition == "service_healthy":
                problem = await self._readying[name]
            elif condition == "service_started":
                await asyncio.wait([self._readying[name]], timeout=_HEAD_START)
            elif other and (code := await other.exit_code()):
                problem = f"exited with code {code}"
            if problem:
                said = f"{name} {problem}\n{other.last_output if other else ''}".strip()
                raise Fault(Party.TASK, f"The task's services did not start:\n{said}")
        await uninterrupted(member.run_entrypoint())

    async def _until_ready(self, member: ServiceSandbox) -> str | None:
        await self._starting[member.service.name]
        problem = await member.health_problem()
        if isinstance(member, OtherService):
            # Also when it is healthy: a database may answer once before its real start.
            await member.settle()
        return problem


class ProjectNetworkHandle(NetworkHandle):
    """This handle does the same for all of a trial's services, which have one policy."""

    async def make(self, members: Mapping[str, Member]) -> dict[str, str]:
        """Gives the path of each member's namespace."""
        try:
            return await self._supervisor.call(project_network.make, self._name, members)
        except OSError as error:
            needs = f"It needs the bridge module, and {network.NEEDS}."
            message = f"The services' network cannot be set up ({error}). {needs}"
            raise Fault(Party.SANDBOX, message) from None

    async def set_policy(self, namespace: str, policy: NetworkPolicy) -> None:
        """It needs no `namespace`, since one router serves them all."""
        if earlier := self._routing:
            await earlier
        args = (self._name, self._uplink, policy)
        self._routing = self._supervisor.call(project_network.set_policy, *args)
        if earlier:
            await asyncio.shield(self._routing)

    async def close(self) -> None:
        if self._routing:
            await asyncio.gather(self._routing, return_exceptions=True)
        await self._supervisor.call(project_network.close, self._name)


def _agents_service(environment: Environment) -> Service:
    """The run's settings are in `environment`, which has copies where a project has volumes."""
    compose = environment.compose
    assert compose
    [service] = (one for one in compose.services if one.name == compose.service)
    own = service.environment
    environment = replace(
        environment,
        files=own.files,
        scratch=own.scratch,
        tmpfs=own.tmpfs,
        healthcheck=own.healthcheck,
    )
    mounted = {volume.name: volume for one in compose.services for volume in one.volumes.values()}
    logs = {
        path: replace(mounted[source], read_only=False)
        for path, source in compose.log_mounts.items()
        if source in mounted and path not in PINNED_FOLDERS
    }
    if posixpath.dirname(REWARD_DIR) in service.volumes:  # Which hides the folder that we pin.
        logs[REWARD_DIR] = Volume(f"{TRIAL_LOGS}/unshared", Tree())
    return replace(service, environment=environment, volumes={**logs, **service.volumes})


async def _all(works: Iterable[Awaitable[object]]) -> None:
    """Unlike `gather`, it leaves none still running when one fails."""
    for outcome in await asyncio.gather(*works, return_exceptions=True):
        if isinstance(outcome, BaseException):
            raise outcome
