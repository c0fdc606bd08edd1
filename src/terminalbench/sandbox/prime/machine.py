"""Each trial gets a virtual machine, in which scripts/nest.sh makes the agent's container."""

import asyncio
import logging
import math
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import prime_sandboxes as prime

from terminalbench.core.aio import uninterrupted
from terminalbench.core.errors import Fault, Party
from terminalbench.sandbox.commands import BoundedOutput
from terminalbench.sandbox.launch import PINNED_FOLDERS, placed_files, plan_launch
from terminalbench.sandbox.prime.registry import Published
from terminalbench.sandbox.prime.service import PrimeService, PrimeStream, translated
from terminalbench.sandbox.protocol import BUNDLE_MOUNT, Limits, RefusedConnection
from terminalbench.sandbox.remote import tunnel
from terminalbench.sandbox.remote.archives import cached_archive
from terminalbench.sandbox.remote.entering import Users, seal_arguments
from terminalbench.sandbox.remote.process import KILLED
from terminalbench.sandbox.remote.provider import (
    Container,
    Exec,
    OpenedContainer,
    RequestRefused,
    Stream,
    blanked,
)
from terminalbench.sandbox.remote.toolkit import toolkit_folder
from terminalbench.sandbox.toolkit import MOUNT, TOOLS
from terminalbench.sandbox.users import User
from terminalbench.tasks.network import NetworkPolicy
from terminalbench.tasks.task import Environment

log = logging.getLogger(__name__)

FIRST_BUILD_SECONDS = 3000
"""Prime turns an image into a machine's at its first use. Its SDK waits this long for that."""

_UNDECLARED = Limits(cpus=1, memory_mb=2048, storage_mb=10240)
_SPARE_MINUTES = 30 + FIRST_BUILD_SECONDS // 60
_LONGEST_MINUTES = 24 * 60
_COMMAND_TIMEOUT = 300
_POLICY_TIMEOUT = 60


class PrimeMachine:
    """A machine is both the `ContainerProvider` and the agent's `Container`."""

    def __init__(
        self,
        service: PrimeService,
        image: Published,
        environment: Environment,
        seconds: float | None,
    ) -> None:
        self._service, self._client = service, service.client
        self._image, self._environment, self._seconds = image, environment, seconds
        self._launch = launch = plan_launch(environment, image.config)
        self.env, self.workdir, self.user = launch.env, launch.workdir, launch.user
        self.agent_created = 0.0
        self._id = ""
        self._is_online = environment.network.is_public
        self._users: Users
        self._streams: set[asyncio.Task[None]] = set()
        self._init: PrimeStream | None = None

    async def open(self, bundle: Path | None) -> OpenedContainer:
        environment, launch, declared = self._environment, self._launch, self._environment.resources
        limits = Limits(
            declared.cpus or _UNDECLARED.cpus,
            declared.memory_mb or _UNDECLARED.memory_mb,
            declared.storage_mb or _UNDECLARED.storage_mb,
        )
        folders = {MOUNT: await toolkit_folder("x86_64")} | (
            {BUNDLE_MOUNT: bundle} if bundle else {}
        )
        await uninterrupted(self._create(limits))
        with translated():
            await self._client.wait_for_creation(
                self._id, image_build_timeout_seconds=FIRST_BUILD_SECONDS
            )
        await asyncio.gather(
            *(self._upload_folder(folder, path) for path, folder in folders.items())
        )

        now, *accounts = await self._accounts(TOOLS.script("accounts"))
        self.agent_created = float(now) - 1
        self._users = Users(self.user, *accounts)
        self._init = await self._start(self._nesting(self._users.own), {})
        said = BoundedOutput(2000)
        while (piece := await self._init.read()) != (1, b"\n"):
            if piece is None:
                raise Fault(Party.SANDBOX, f"The agent's container did not start: {said.text()}")
            said(piece[1])
        facts = (self._image.identity, launch, limits, (*PINNED_FOLDERS, *environment.scratch))
        return OpenedContainer(
            self, _MachineSidecar(self), self._init, *facts, placed_files(environment, launch)
        )

    async def ready(self) -> Mapping[str, Container]:
        return {}

    async def set_network(self, policy: NetworkPolicy) -> None:
        if policy.is_public == self._is_online:
            return
        self._is_online = policy.is_public
        allow, deny = (["*"], None) if policy.is_public else (None, ["*"])
        with translated():
            status = await self._client.set_network(self._id, allow=allow, deny=deny)
            for _ in range(_POLICY_TIMEOUT * 4):
                if status.applied:
                    return
                await asyncio.sleep(0.25)
                status = await self._client.get_network(self._id)
        raise Fault(Party.SANDBOX, "Prime did not apply the change of network.")

    def refusals(self) -> Mapping[RefusedConnection, int]:
        return {}

    def has_lost_network(self) -> bool:
        return False

    async def remove(self) -> None:
        for running in self._streams:
            running.cancel()
        await asyncio.gather(*self._streams, return_exceptions=True)
        if self._id:
            with translated():
                await self._client.delete(self._id)

    async def execute(self, script: str, user: str, variables: Mapping[str, str]) -> Exec:
        async def read_accounts() -> list[str]:
            return (await self._accounts(_entering("agent", (), "accounts")))[1:]

        found = await self._users.find(user, read_accounts)
        return await self.enter(
            "agent", found.as_arguments(), script, {"HOME": found.home, **variables}
        )

    async def ending(self) -> tuple[int | None, bool]:
        assert self._init
        with suppress(RequestRefused), translated():
            if (state := await self._client.get(self._id)).status != "RUNNING":
                return (KILLED, True) if state.error_type == "OOM_KILLED" else (None, False)
        with suppress(RequestRefused):
            if (code := await self._init.exit_code()) is not None and code >= 0:
                return code, False
        return None, False

    async def enter(
        self, role: str, ids: Sequence[str], script: str, variables: Mapping[str, str]
    ) -> Exec:
        home = {"HOME": self._users.root.home}
        stream = await self._start(_entering(role, ids, script), home | dict(variables))
        return Exec(stream, stream.exit_code)

    async def start_tunnel(self) -> Stream:
        return await self._start(tunnel.PROGRAM, {})

    async def _create(self, limits: Limits) -> None:
        assert limits.cpus and limits.memory_mb and limits.storage_mb
        needed = math.ceil(self._seconds / 60) + _SPARE_MINUTES if self._seconds else math.inf
        request = prime.CreateSandboxRequest(
            name=self._service.labels[-1],
            docker_image=self._image.name,
            # The image's own entrypoint is started in the agent's container.
            start_command=prime.StartCommand(executable="tail", args=["-f", "/dev/null"]),
            cpu_cores=limits.cpus,
            memory_gb=limits.memory_mb / 1024,
            disk_size_gb=limits.storage_mb / 1024,
            timeout_minutes=int(min(needed, _LONGEST_MINUTES)),
            network_allowlist=None if self._is_online else [],
            labels=self._service.labels,
        )
        with translated():
            made = await self._client.create(request)
        self._id = made.id
        if made.pending_image_build_id:
            log.info("Prime is converting %s, which happens once and is slow", self._image.name)

    async def _upload_folder(self, folder: Path, path: str) -> None:
        archive = f"{path}.tar.gz"
        with translated():
            await self._client.upload_file(
                self._id, archive, str(await cached_archive(folder, path))
            )
        remove = shlex.join(TOOLS.program("rm", archive)) if path == MOUNT else f"rm {archive}"
        await self._run(f"tar -xzf {archive} -C / && {remove}", "The image needs tar and gzip")

    async def _accounts(self, argv: Sequence[str]) -> list[str]:
        said = await self._run(shlex.join(argv), "The sandbox's users cannot be read")
        return [*said.split("\0"), "", ""][:3]

    async def _run(self, line: str, otherwise: str) -> str:
        with translated():
            done = await self._client.execute_command(
                self._id, line, "/", timeout=_COMMAND_TIMEOUT, user="root"
            )
        if done.exit_code:
            said = f"{otherwise}: {done.stderr[-500:].strip()}"
            raise RequestRefused(Party.SANDBOX, said, said)
        return str(done.stdout)

    async def _start(self, argv: Sequence[str], variables: Mapping[str, str]) -> PrimeStream:
        unframed = TOOLS.program("perl", "-f", f"{MOUNT}/scripts/unframe.pl", *argv)
        line, env = f"exec {shlex.join(unframed)}", blanked(self.env, variables)
        with translated():
            stream = PrimeStream(await self._client.open_process(self._id, line, "/", env, "root"))
        self._streams.add(stream.running)
        stream.running.add_done_callback(self._streams.discard)
        return stream

    def _nesting(self, user: User) -> tuple[str, ...]:
        environment, launch = self._environment, self._launch
        names = {"localhost": "127.0.0.1", launch.hostname: "127.0.1.1", **environment.extra_hosts}
        hosts = "".join(f"{address}\t{name}\n" for name, address in names.items())
        resolvers = "\n".join(f"nameserver {server}" for server in environment.dns)
        tmpfs = [
            word
            for path, options in sorted(environment.tmpfs.items())  # Or a folder hides one in it.
            for word in (path, ",".join(["nosuid", "nodev", *options]))
        ]
        env = [f"{name}={value}" for name, value in {"HOME": user.home, **launch.env}.items()]
        entering = TOOLS.program("env", "-i", "-C", launch.workdir, *env, *launch.service)
        first = seal_arguments("agent", user.as_arguments(), "init")
        if launch.service:
            first += entering
        count = str(len(environment.tmpfs))
        return TOOLS.script("nest", launch.hostname, hosts, resolvers, count, *tmpfs, *first)


class _MachineSidecar:
    """The machine itself serves as the `PrivilegedSidecar`."""

    def __init__(self, machine: PrimeMachine) -> None:
        self._machine, self.agent_created = machine, machine.agent_created
        self.start_tunnel = machine.start_tunnel

    async def start_file_server(self, variables: Mapping[str, str]) -> Stream:
        return (await self._machine.enter("file_server", (), "file_server", variables)).stream

    async def is_file_server_stopped(self) -> bool:
        return False  # The service shows no process's state.

    async def execute_sealed(self, variables: Mapping[str, str], *user: str) -> Exec:
        return await self._machine.enter("tests", user, "relay", variables)

    async def ending(self) -> None:
        await asyncio.Event().wait()  # It is the machine itself.


def _entering(role: str, ids: Sequence[str], script: str) -> tuple[str, ...]:
    return TOOLS.script("enter_nested", *seal_arguments(role, ids, script))
