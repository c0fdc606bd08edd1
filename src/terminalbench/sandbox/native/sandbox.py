"""A native sandbox is a container for the agent, and one beside it for each verifier."""

import asyncio
import posixpath
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import IO, Any, TypeVar

from terminalbench.core.aio import uninterrupted
from terminalbench.core.errors import Fault, LimitExceeded, Party
from terminalbench.sandbox.commands import BoundedOutput
from terminalbench.sandbox.launch import PINNED_FOLDERS, placed_files, plan_launch
from terminalbench.sandbox.limits import cores_here, grant_limits
from terminalbench.sandbox.native import children, crun, oci, process_list, rootfs
from terminalbench.sandbox.native.cdi import NO_EDITS, Edits
from terminalbench.sandbox.native.cgroups import Group
from terminalbench.sandbox.native.children import KILLED, Child
from terminalbench.sandbox.native.identity import ONE_USER_FIX
from terminalbench.sandbox.native.image import Image
from terminalbench.sandbox.native.network_handle import NetworkHandle, listening_socket
from terminalbench.sandbox.native.process import NativeProcess
from terminalbench.sandbox.native.supervisor import Supervisor
from terminalbench.sandbox.network import netlink
from terminalbench.sandbox.network.uplink import Uplink
from terminalbench.sandbox.pipes import Pipes
from terminalbench.sandbox.protocol import (
    BUNDLE_MOUNT,
    SHARED_MEMORY,
    Changes,
    Command,
    Download,
    Facts,
    Load,
    RefusedConnection,
    Sandbox,
    Sink,
    Stamp,
)
from terminalbench.sandbox.storage import StorageGuard
from terminalbench.sandbox.system_files import system_files
from terminalbench.sandbox.toolkit import MOUNT, TOOLS
from terminalbench.sandbox.users import User, resolve_user
from terminalbench.tasks.network import NetworkPolicy
from terminalbench.tasks.task import REWARD_DIR, TESTS_DIR, Environment
from terminalbench.tasks.tree import Tree

T = TypeVar("T")


@dataclass(frozen=True)
class Shared:
    """These serve all of one back end's sandboxes."""

    supervisor: Supervisor
    machine: oci.NativeHost
    uplink: Uplink
    guard: StorageGuard
    image_damage: Callable[[Image, float], Awaitable[Fault | None]]


class NativeSandbox:
    """This class implements the sandbox protocol by calls to the supervisor."""

    _pinned: Sequence[str] = PINNED_FOLDERS
    _ended: asyncio.Future[int]
    """The exit code of its first process."""
    _group: Group
    """That of its first process."""

    def __init__(
        self,
        shared: Shared,
        name: str,
        image: Image,
        environment: Environment,
        bundle: Path | None = None,
        gpus: Edits = NO_EDITS,
    ) -> None:
        supervisor, machine = shared.supervisor, shared.machine
        limits = grant_limits(environment.resources, controllers=machine.cgroups.parents)
        self._guard, self._image_damage = shared.guard, shared.image_damage
        self._created = time.monotonic()
        self._fatal: Fault | None = None
        self._supervisor, self._machine = supervisor, machine
        self._network = NetworkHandle(supervisor, shared.uplink, name)
        self._image, self._environment, self._gpus = image, environment, gpus
        shown = {MOUNT: machine.toolkit, BUNDLE_MOUNT: bundle} | {p: p for p in image.borrowed}
        shown |= environment.mounts
        self._read_only = {path: str(source) for path, source in shown.items() if source}
        launch = plan_launch(environment, image.config)
        self._launch = launch = replace(launch, env={**launch.env, **gpus.env})
        self.facts = Facts(
            image.identity,
            launch.workdir,
            launch.env,
            TOOLS,
            limits,
            bool(launch.service),
            BUNDLE_MOUNT if bundle else None,
            cores_here(),
        )
        self._directory = supervisor.directory / name
        self._root = str(self._directory / "root")
        self._groups: list[Group] = []
        """One for each container."""
        self._users: dict[str, User] = {}
        self._folders: dict[str, str] = {}
        """Its tmpfs and volumes, by the path at which it sees them."""
        self._joins: str | None = None
        """A network namespace that was made for it."""
        self._said = BoundedOutput(4096)
        self._pipes: list[Pipes] = []
        self._servers: list[asyncio.Server] = []
        self._init: Child | None = None
        self._closing: asyncio.Future[None] | None = None

    @property
    def network_namespace(self) -> str:
        """The namespace's path, as the supervisor sees it."""
        return f"/proc/{self._running().pid}/ns/net"

    async def start(self) -> None:
        await self.make_root()
        pipes = await self._run(TOOLS.script("init", *self._launch.service))
        await self.set_network(self._environment.network)
        await self._begin_entrypoint(pipes)

    async def spawn(
        self, command: Command, stdout: Sink, stderr: Sink | None = None
    ) -> NativeProcess:
        try:
            process = await self._process(command)
        except LookupError as error:
            return self._unstarted(error, stderr or stdout)
        child, pipes = await self._start(crun.execute, self._group, process, stdout, stderr)
        return NativeProcess(self, self._supervisor, child, pipes, self._check)

    async def spawn_sealed(self, command: Command, tests: Tree, output: Sink) -> NativeProcess:
        try:
            process = await self._process(command, sealed=True)
        except LookupError as error:
            return self._unstarted(error, output)
        group = self._new_group()
        bundle = str(self._directory / group.container)
        owner = (process["user"]["uid"], process["user"]["gid"])
        private = partial(rootfs.make_private_folders, str(self._directory), bundle, tests, owner)
        folders = {TESTS_DIR: f"{bundle}/tests", REWARD_DIR: f"{bundle}/rewards"}
        config = self._config(process, group, folders, beside=self._running().pid)
        child, pipes = await self._start(
            crun.start, group, config, output, None, group.make, private
        )
        return NativeProcess(self, self._supervisor, child, pipes, self._check, folders[REWARD_DIR])

    async def upload(self, files: Tree, directory: str) -> None:
        user = await self._user(None)
        path = posixpath.join(self.facts.workdir, directory)
        await self._in_root(rootfs.upload, files, path, (user.uid, user.gid))

    async def download(self, path: str, limit: int, service: str | None = None) -> Download | None:
        path = posixpath.join(self.facts.workdir, path)
        return await self._in_root(rootfs.download, path, limit)

    async def set_network(self, policy: NetworkPolicy) -> None:
        await uninterrupted(self._network.set_policy(self.network_namespace, policy))

    async def refusals(self) -> dict[RefusedConnection, int]:
        return await self._network.refusals()

    async def listen(self, accept: Callable[[], asyncio.Protocol]) -> int:
        listener = await listening_socket(self._supervisor, self.network_namespace)
        self._servers.append(await asyncio.get_running_loop().create_server(accept, sock=listener))
        return int(listener.getsockname()[1])

    async def mark(self) -> None:
        await self._take_baseline("mark")

    async def changes(self, archive: IO[bytes], limit: int) -> Changes:
        return await self._changes("mark", archive, limit)

    async def changes_since_start(self, archive: IO[bytes], limit: int) -> Changes:
        return await self._changes("start", archive, limit)

    async def share_files(self, copy: Sandbox) -> bool:
        # An ordinary user's overlay cannot rename the folders of a lower layer.
        if self._machine.identity.rootless or self._environment.compose:
            return False
        if not isinstance(copy, NativeSandbox) or copy._supervisor is not self._supervisor:
            return False
        from terminalbench.sandbox.native import sharing

        both = [sharing.Running(str(one._directory), one._running().pid) for one in (self, copy)]
        sharing_them = self._supervisor.call(sharing.share, *both, self._image.layers, self._mounts)
        try:
            return await uninterrupted(sharing_them)
        except OSError as error:
            fault = Fault.from_os_error(Party.SANDBOX, "The files could not be shared", error)
            await self.end(fault)
            raise fault from None

    async def stamps(self, paths: Sequence[str], *, read: bool = False) -> dict[str, Stamp]:
        self._running()
        return await self._supervisor.call(rootfs.stamps, str(self._directory), paths, read)

    async def original(self, path: str, limit: int) -> bytes | None:
        return await self._supervisor.call(rootfs.original, self._image.layers, path, limit)

    async def processes(self) -> list[str]:
        return await self._in_root(process_list.command_lines)

    async def oom_kills(self) -> int:
        return sum(group.oom_kills() for group in self._groups)

    async def load(self) -> Load:
        files = [group.usage_file for group in self._groups if group.usage_file]
        return await self._in_root(rootfs.load, files)

    async def stored_bytes(self) -> int:
        given = (str(self._directory), self._root, self._machine.find)
        return await self._supervisor.call(rootfs.stored_bytes, *given)

    async def end(self, fault: Fault) -> None:
        self._fatal = fault
        await self.close()

    async def cause_of_failure(self) -> Fault | None:
        if self._fatal:
            return self._fatal
        killed = [group for group in self._groups if group.oom_kills()]
        if killed and not any(group.reached_memory_limit() for group in killed):
            message = "The machine ran out of memory, and killed a process that was within limits."
            return Fault(Party.SANDBOX, message)
        full = self._guard.full_since(self._created)
        return full or await self._image_damage(self._image, self._created)

    async def close(self) -> None:
        self._closing = self._closing or asyncio.ensure_future(self._tear_down())
        await uninterrupted(self._closing)

    @property
    def _mounts(self) -> dict[str, str]:
        return {SHARED_MEMORY: str(self._directory / "shm"), **self._folders}

    async def make_root(self) -> None:
        launch, directory = self._launch, str(self._directory)
        rootless = self._machine.identity.rootless
        sources = (self._image.layers, self._read_only, self._image.borrowed)
        protect = partial(crun.make_read_only, str(self._machine.crun))
        self._read_only = await self._supervisor.call(
            rootfs.mount, directory, *sources, rootless, after=[protect]
        )
        try:
            user = await self._user(None)
        except LookupError as error:
            raise Fault(Party.TASK, f"The sandbox cannot start: {error}.") from None
        for number, (path, options) in enumerate(self._environment.tmpfs.items()):
            self._folders[path] = folder = f"{directory}/tmpfs{number}"
            if path in self._pinned:
                options = ("mode=1777", *options)
            await self._supervisor.call(rootfs.mount_tmpfs_for, self._root, path, folder, options)
        task_files = placed_files(self._environment, launch)
        folders = (self._pinned, self._environment.scratch, launch.volumes)
        contents = (*folders, self._system_files(), task_files)
        await self._supervisor.call(rootfs.populate, directory, *contents, (user.uid, user.gid))

    async def _run(self, argv: Sequence[str]) -> Pipes:
        """Start its first process."""
        launch, user = self._launch, await self._user(None)
        self._group = group = self._new_group()
        process = oci.process(self._machine, argv, launch.workdir, user, launch.env)
        wanted = (path for path in self._pinned if path not in self._folders | self._read_only)
        config = self._config(process, group, {p: f"{self._directory}/root{p}" for p in wanted})
        self._init, pipes = await self._start(
            crun.start, group, config, self._said, None, group.make
        )
        if self._init is None:
            pipes.drain()
            if group.oom_kills():
                size = f"{self.facts.limits.memory_mb} MB of memory"
                raise Fault(Party.TASK, f"The sandbox cannot start in {size}. Give the task more.")
            raise Fault(Party.SANDBOX, f"The sandbox did not start: {self._said.text().strip()}")
        self._ended = self._supervisor.call(children.wait, self._init)
        self._root = f"/proc/{self._init.pid}/root"
        self._guard.add(self, self.facts.limits.storage_mb)
        return pipes

    async def _begin_entrypoint(self, first_process: Pipes) -> None:
        if self._launch.service:
            await self._take_baseline("start")
        first_process.write(b"\n")

    async def _take_baseline(self, moment: rootfs.Moment) -> None:
        directory = str(self._directory)
        await self._supervisor.call(rootfs.take_baseline, directory, self._mounts, moment)

    async def _changes(self, since: rootfs.Moment, archive: IO[bytes], limit: int) -> Changes:
        self._running()
        args = (str(self._directory), self._mounts, self._image.layers, since, limit)
        found = await self._supervisor.call(
            rootfs.find_changes, *args, descriptors=[archive.fileno()]
        )
        await self._guard.confirm(self, found, archive)
        self._running()
        return found

    async def _tear_down(self) -> None:
        self._guard.remove(self)
        for server in self._servers:
            server.close()
        for pipes in self._pipes:
            pipes.close()
        with suppress(Fault):  # A supervisor that has ended took the sandbox with it.
            # The kernel kills the rest of a PID namespace with its first process.
            await asyncio.gather(
                self._network.close(), *([self._end(self._init)] if self._init else [])
            )
            folders = self._machine.cgroups.folders()
            names = [group.container for group in self._groups]
            await self._supervisor.call(rootfs.remove, str(self._directory), folders, names)

    def _new_group(self) -> Group:
        container = f"{self._directory.name}-{len(self._groups)}"
        group = Group(self._machine.cgroups, container, self.facts.limits, self._gpus.numbers)
        self._groups.append(group)
        return group

    async def _in_root(self, function: Callable[..., T], *args: object) -> T:
        try:
            return await self._supervisor.call(function, self._root, *args)
        except OSError:
            await self._check()
            raise

    async def _end(self, child: Child) -> None:
        await self._supervisor.call(children.end, child)

    async def _start(
        self,
        how: Callable[..., Child | None],
        group: Group,
        config: dict[str, Any],
        stdout: Sink,
        stderr: Sink | None,
        *after: Callable[[], object],
    ) -> tuple[Child | None, Pipes]:
        pipes = Pipes(stdout, stderr)
        self._pipes = [*(older for older in self._pipes if older.open), pipes]
        options = crun.options(str(self._supervisor.directory))
        runtime = group.joined([str(self._machine.crun), *options])
        args = (runtime, str(self._directory / group.container), config)
        started = self._supervisor.call(how, *args, descriptors=pipes.child_ends, after=after)
        pipes.handed_over()
        try:
            return await uninterrupted(started), pipes
        except asyncio.CancelledError:  # Nobody else will ever learn of this process.
            if not started.exception() and (child := started.result()):
                await uninterrupted(self._end(child))
            raise

    def _unstarted(self, error: LookupError, sink: Sink) -> NativeProcess:
        sink(f"The command cannot start: {error}.\n".encode())
        pipes = Pipes(sink, None)
        pipes.handed_over()
        return NativeProcess(self, self._supervisor, None, pipes, self._check)

    async def _check(self) -> None:
        """Raise if the sandbox has ended."""
        init = self._running()
        if await self._supervisor.call(children.is_running, init):
            return
        code = await asyncio.shield(self._ended)
        self._running()
        if await self.oom_kills():
            raise LimitExceeded("memory", "The sandbox ran out of memory and ended.")
        # No process can send SIGKILL to the first one of its own namespace, and our seccomp
        # filter closes the ways to have the kernel do that.
        if code == KILLED:
            raise Fault(Party.SANDBOX, "The sandbox was killed from outside.")
        raise Fault(Party.AGENT, f"The sandbox's first process was made to exit (code {code}).")

    def _running(self) -> Child:
        if self._fatal:
            raise self._fatal
        if self._init is None or self._closing:
            raise Fault(Party.SANDBOX, "The sandbox is not running.")
        return self._init

    async def _process(self, command: Command, *, sealed: bool = False) -> dict[str, Any]:
        self._running()
        cwd = posixpath.join(self.facts.workdir, command.cwd or "")
        env = {**self.facts.env, **command.env}
        user = await self._user(command.user)
        return oci.process(self._machine, command.argv, cwd, user, env, sealed=sealed)

    async def _user(self, wanted: str | None) -> User:
        wanted = wanted or self._launch.user
        if wanted not in self._users:
            user = resolve_user(wanted, *await self._in_root(rootfs.account_files))
            if self._machine.identity.one_user and (user.uid or user.gid):
                raise LookupError(f"to run as {wanted!r} and not as root, {ONE_USER_FIX}")
            self._users[wanted] = replace(user, groups=(*user.groups, *self._gpus.groups))
        return self._users[wanted]

    def _config(
        self,
        process: dict[str, Any],
        group: Group,
        folders: dict[str, str],
        beside: int | None = None,
    ) -> dict[str, Any]:
        folders = self._folders | folders
        parts = (self._machine, self._image, self._directory, process, group, folders)
        return oci.container(
            *parts,
            hostname=self._launch.hostname,
            read_only=self._read_only,
            gpus=self._gpus,
            network=self._joins,
            beside=beside,
        )

    def _system_files(self) -> Tree:
        environment = self._environment
        address = None if environment.network.is_off else netlink.ADDRESS
        servers = environment.dns or (netlink.NAMESERVER,)
        return system_files(
            self._launch.hostname, [address] if address else [], environment.extra_hosts, servers
        )
