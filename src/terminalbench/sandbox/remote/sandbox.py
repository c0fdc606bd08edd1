"""A remote sandbox does all of its work through our scripts in a provider's containers."""

import asyncio
import hashlib
import logging
import posixpath
import tempfile
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO

from terminalbench.core import timers
from terminalbench.core.aio import uninterrupted
from terminalbench.core.errors import Fault, LimitExceeded, Party
from terminalbench.core.paths import cache_dir
from terminalbench.sandbox.commands import BoundedOutput, run, settle_service
from terminalbench.sandbox.protocol import (
    BUNDLE_MOUNT,
    Changes,
    Command,
    Download,
    Facts,
    Load,
    RefusedConnection,
    SealedProcess,
    Sink,
    Stamp,
    TracksEntrypoint,
)
from terminalbench.sandbox.remote import archives
from terminalbench.sandbox.remote.file_server import Moment, RemoteFiles
from terminalbench.sandbox.remote.framing import new_delimiter
from terminalbench.sandbox.remote.process import KILLED, RemoteProcess, Unstarted, for_relay
from terminalbench.sandbox.remote.provider import (
    Container,
    ContainerProvider,
    Exec,
    PrivilegedSidecar,
    RequestRefused,
    Stream,
)
from terminalbench.sandbox.remote.tunnel import Tunnel
from terminalbench.sandbox.storage import Disk, StorageGuard
from terminalbench.sandbox.toolkit import TOOLS
from terminalbench.sandbox.users import User
from terminalbench.tasks.network import NetworkPolicy
from terminalbench.tasks.task import TESTS_DIR
from terminalbench.tasks.tree import Tree
from terminalbench.tasks.walk import overlay

log = logging.getLogger(__name__)

_ROOT = ("0", "root", "0:0", "root:root")
_IMAGE = "/proc/self/fd/7"
"""The root that the file server had before it entered the sandbox, which is the image untouched."""
_MAX_IMAGE_TESTS = 2**30
_START_TIMEOUT = 120
_EXIT_TIMEOUT = 5


class RemoteSandbox:
    """This class implements the sandbox protocol on a `ContainerProvider`."""

    facts: Facts
    _sidecar: PrivilegedSidecar

    def __init__(
        self, provider: ContainerProvider, service: str | None, guard: StorageGuard | None = None
    ) -> None:
        """`service` names the agent's among several services. `guard` watches a shared disk."""
        self._provider, self._service, self._guard = provider, service, guard
        self._created = time.monotonic()
        self._started_at = ""
        """When it started, by the container's clock."""
        self._containers: dict[str | None, Container] = {}
        self._remote_files: dict[str | None, RemoteFiles] = {}
        self._processes: set[RemoteProcess] = set()
        self._tunnels: list[Tunnel] = []
        self._users: dict[str, User] = {}
        self._image_tests = Tree()
        self._layout: str | None = None
        """The container's first layout, until something may have added or removed a path."""
        self._said = BoundedOutput(2000)
        self._watcher: asyncio.Task[None] | None = None
        self._fatal: Fault | None = None
        self._oom_kills = 0
        self._policy: NetworkPolicy | None = None
        self._closing: asyncio.Future[None] | None = None

    async def start(self, policy: NetworkPolicy, bundle: Path | None) -> None:
        opened = await self._provider.open(bundle)
        launch, self._policy = opened.launch, policy
        facts = (opened.image, launch.workdir, launch.env, TOOLS, opened.limits)
        mount = BUNDLE_MOUNT if bundle else None
        self.facts = Facts(*facts, bool(launch.service), mount, opened.cores)
        self._containers[None] = opened.container
        self._sidecar = sidecar = opened.sidecar
        remote_files = RemoteFiles(
            sidecar.start_file_server, self._lost, opened.foreign, sidecar.is_file_server_stopped
        )
        self._remote_files[None] = remote_files
        self._watcher = asyncio.create_task(self._watch(opened.init))
        try:
            # Each may start a container.
            both = asyncio.gather(
                remote_files.now(), self._provider.set_network(policy), return_exceptions=True
            )
            now, failure = await uninterrupted(both)
            for outcome in (now, failure):
                if isinstance(outcome, BaseException):
                    raise outcome
            self._started_at = str(now)
            await remote_files.open_folders(opened.open_folders)
            for folder, files in opened.files.items():
                await self.upload(files, folder)
            if found := await remote_files.download(TESTS_DIR, _MAX_IMAGE_TESTS):
                self._image_tests = found.files
            if launch.service and isinstance(self, TracksEntrypoint):
                await remote_files.take_baseline("start")
        except Fault as fault:  # No agent has acted yet.
            party = Party.SANDBOX if fault.party is Party.AGENT else fault.party
            message = f"The sandbox did not start. {fault.message} {self._said.text()}".strip()
            raise Fault(party, message, stops_run=fault.stops_run) from None
        self._layout = opened.layout
        if self._guard:
            self._guard.add(self, self.facts.limits.storage_mb)
        opened.init.write(b"\n")
        others = await self._provider.ready()
        for name, container in others.items():
            self._containers[name] = container
            self._remote_files[name] = RemoteFiles(
                partial(_start_file_server, container), _service_lost
            )
        await asyncio.gather(*map(partial(settle_service, self), others))

    async def spawn(
        self, command: Command, stdout: Sink, stderr: Sink | None = None
    ) -> SealedProcess:
        container, delimiter = self._container(command.service), new_delimiter()
        if container is None:
            return _unstarted(f"the task has no service {command.service!r}", stderr or stdout)
        variables = for_relay(container, command) | {"TBENCH_DELIMITER": delimiter}
        variables |= {"TBENCH_SPLIT": "1" if stderr else "", "TBENCH_TESTS": ""}
        try:
            starting = container.execute("relay", command.user or container.user, variables)
            return await self._follow(starting, command.service, delimiter, (stdout, stderr))
        except RequestRefused as error:
            await self._check()
            if error.is_outage:
                raise
            return _unstarted(error.said, stderr or stdout)

    async def spawn_sealed(self, command: Command, tests: Tree, output: Sink) -> SealedProcess:
        container, delimiter = self._agent_container(), new_delimiter()
        wanted = command.user or container.user
        ids: tuple[str, ...] = ("0",)
        if wanted not in _ROOT:
            try:
                user = await self._user(wanted)
            except LookupError as error:
                return _unstarted(str(error), output)
            ids = user.as_arguments()
            command = replace(command, env={"HOME": user.home, **container.env, **command.env})
        files = overlay(self._image_tests, tests)
        with tempfile.TemporaryFile() as archive:
            entries = (*archives.folders_of(files), *archives.leaves_of(files))
            size = await asyncio.to_thread(archives.pack, entries, archive)
            variables = for_relay(container, command) | {
                "TBENCH_DELIMITER": delimiter,
                "TBENCH_TESTS": str(size),
            }
            said = BoundedOutput(2000)
            try:
                await self._check()  # This also restarts a sidecar that was killed.
                starting = self._sidecar.execute_sealed(variables, *ids)
                process = await self._follow(starting, None, delimiter, (output, said), sealed=True)
            except RequestRefused as error:
                raise await self._lost(error.said, error.is_outage) from None
            if not process.started:
                raise await self._lost(f"the tests could not be sealed off: {said.text().strip()}")
            process.end_with(self._sidecar.ending())
            archive.seek(0)
            await process.send(archive)
        return process

    async def upload(self, files: Tree, directory: str) -> None:
        wanted, owner, self._layout = self._agent_container().user, (0, 0), None
        if wanted not in _ROOT:
            try:
                user = await self._user(wanted)
            except LookupError as error:
                raise Fault(Party.AGENT, f"The sandbox's user is gone: {error}") from None
            owner = (user.uid, user.gid)
        await self._remote_files[None].upload(
            files, posixpath.join(self.facts.workdir, directory), owner
        )

    async def download(self, path: str, limit: int, service: str | None = None) -> Download | None:
        container = self._container(service)
        if container is None:
            return None
        path = posixpath.join(container.workdir, path)
        if container is self._agent_container():
            return await self._remote_files[None].download(path, limit)
        try:
            return await self._remote_files[service].download(path, limit)
        except Fault:
            await self._check()
            return None

    async def set_network(self, policy: NetworkPolicy) -> None:
        self._agent_container()
        if policy != self._policy:
            try:
                await uninterrupted(self._provider.set_network(policy))
            except RequestRefused:
                await self._check()
                raise
            self._policy = policy
            self._remote_files[None].forget_network_files()

    async def refusals(self) -> Mapping[RefusedConnection, int]:
        return self._provider.refusals()

    async def listen(self, accept: Callable[[], asyncio.Protocol]) -> int:
        await self._check()
        tunnel = Tunnel(await self._sidecar.start_tunnel(), lambda *_: accept())
        self._tunnels.append(tunnel)
        self._remote_files[None].forget_network_files()
        return await tunnel.open()

    async def mark(self) -> None:
        digest = self._layout and hashlib.sha256(self._layout.encode()).hexdigest()[:32]
        await self._remote_files[None].take_baseline(
            "mark", cache_dir() / "docker" / "paths" / digest if digest else None
        )

    async def changes(self, archive: IO[bytes], limit: int) -> Changes:
        return await self._changes("mark", archive, limit)

    async def changes_since_start(self, archive: IO[bytes], limit: int) -> Changes:
        return await self._changes("start" if self.facts.starts_service else "mark", archive, limit)

    async def _changes(self, moment: Moment, archive: IO[bytes], limit: int) -> Changes:
        created = self._sidecar.agent_created
        found = await self._remote_files[None].changes(moment, archive, limit, created)
        if self._guard:
            await self._guard.confirm(self, found, archive)
        self._agent_container()
        return found

    async def stamps(self, paths: Sequence[str], *, read: bool = False) -> dict[str, Stamp]:
        return await self._remote_files[None].stamps(paths, read)

    async def original(self, path: str, limit: int) -> bytes | None:
        found = await self._remote_files[None].download(f"{_IMAGE}{path}", limit, file_only=True)
        return found.whole_file() if found else None

    async def processes(self) -> list[str]:
        return await self._remote_files[None].processes()

    async def oom_kills(self) -> int:
        if self.facts.limits.memory_mb and not self._fatal and not self._closing:
            with suppress(Fault):
                self._oom_kills = await self._remote_files[None].oom_kills()
        return self._oom_kills

    async def load(self) -> Load:
        return await self._remote_files[None].load()

    async def stored_bytes(self) -> int:
        """The most that one of its services holds, since they may share volumes."""
        times = (self._sidecar.agent_created, self._started_at)
        sizes = [0]
        for remote_files in list(self._remote_files.values()):
            with suppress(Fault):  # A service may have ended.
                sizes.append(await remote_files.stored_bytes(*times))
        return max(sizes)

    async def disk(self) -> Disk:
        return await self._remote_files[None].disk()

    async def end(self, fault: Fault) -> None:
        self._fatal = fault
        await self.close()

    async def cause_of_failure(self) -> Fault | None:
        if not self._fatal and not self._closing and self._provider.has_lost_network():
            return Fault(Party.SANDBOX, "The container that gave the sandbox its network ended.")
        return self._fatal or (self._guard.full_since(self._created) if self._guard else None)

    async def close(self) -> None:
        self._closing = self._closing or asyncio.ensure_future(self._tear_down())
        await uninterrupted(self._closing)

    async def _tear_down(self) -> None:
        if self._guard:
            self._guard.remove(self)
        try:
            await self._provider.remove()
        except RequestRefused as error:  # The back end tries again when it closes.
            log.debug("A sandbox could not be removed: %s", error)
        finally:
            for process in self._processes:
                process.close()
            for remote_files in self._remote_files.values():
                remote_files.close()
            for tunnel in self._tunnels:
                tunnel.close()
            if self._watcher:
                self._watcher.cancel()

    async def _follow(
        self,
        starting: Awaitable[Exec],
        service: str | None,
        delimiter: str,
        sinks: tuple[Sink, Sink | None],
        *,
        sealed: bool = False,
    ) -> RemoteProcess:
        self._layout = None

        async def stop(pid: int) -> None:
            await self._remote_files[None if service == self._service else service].stop(pid)

        async def begin() -> RemoteProcess:
            async with timers.timeout(_START_TIMEOUT):
                parts = (await starting, delimiter, sinks, self._check, stop)
                process = RemoteProcess(*parts, sealed=sealed)
                self._processes.add(process)
                process.reader.add_done_callback(lambda _: self._processes.discard(process))
                await process.began.wait()
            return process

        beginning = asyncio.ensure_future(begin())
        try:
            return await uninterrupted(beginning)
        except TimeoutError:
            raise await self._lost("no command starts in it") from None
        except asyncio.CancelledError:  # Nobody else will ever learn of this process.
            if not beginning.exception():
                with suppress(Fault):
                    await uninterrupted(beginning.result().kill())
            raise

    async def _user(self, wanted: str) -> User:
        """Ask an unprivileged command for the user's ids, since the agent writes /etc/passwd."""
        if wanted not in self._users:
            argv = TOOLS.program("bash", "-pc", 'printf "\\0%s" "$HOME" $UID ${GROUPS[*]}')
            command = Command(argv, "/", wanted, {"LD_PRELOAD": "", "SHELL": "sh"})
            result = await run(self, command, timeout=_START_TIMEOUT, limit=2**16)
            try:
                _, home, uid, own, *others = result.output.split("\0")
                groups = (int(own), *map(int, others))
                self._users[wanted] = User(int(uid), int(own), groups, home)
            except ValueError:
                raise LookupError(result.output.strip()[:500]) from None
        return self._users[wanted]

    def _container(self, service: str | None) -> Container | None:
        agents = self._agent_container()
        return agents if service in (None, self._service) else self._containers.get(service)

    def _agent_container(self) -> Container:
        if self._fatal:
            raise self._fatal
        if self._closing:
            raise Fault(Party.SANDBOX, "The sandbox is not running.")
        return self._containers[None]

    async def _watch(self, init: Stream) -> None:
        while piece := await init.read():
            self._said(piece[1])

    async def _check(self) -> None:
        """Raise if the sandbox has ended."""
        self._agent_container()
        await self._remote_files[None].ping()

    async def _lost(self, symptom: str, is_outage: bool = False) -> Fault:
        """Why nothing can be done in the agent's container."""
        container = self._agent_container()
        assert self._watcher
        await asyncio.wait([self._watcher], timeout=_EXIT_TIMEOUT)
        self._agent_container()
        if not self._watcher.done():
            party = Party.SANDBOX if is_outage else Party.AGENT
            return Fault(party, f"The sandbox is running but cannot be used: {symptom}")
        code, ran_out = await container.ending()
        if ran_out and code == KILLED:
            self._oom_kills += 1
            self._fatal = LimitExceeded("memory", "The sandbox ran out of memory and ended.")
        elif code is None:
            self._fatal = Fault(Party.SANDBOX, "The sandbox was killed from outside.")
        else:
            message = f"The sandbox's first process was made to exit (code {code})."
            self._fatal = Fault(Party.AGENT, message)
        return self._fatal


async def _start_file_server(container: Container, variables: Mapping[str, str]) -> Stream:
    return (await container.execute("file_server", "0:0", variables)).stream


async def _service_lost(symptom: str, is_outage: bool) -> Fault:
    return Fault(Party.SANDBOX if is_outage else Party.TASK, symptom)


def _unstarted(reason: str, sink: Sink) -> Unstarted:
    sink(f"The command cannot start: {reason}\n".encode())
    return Unstarted()
