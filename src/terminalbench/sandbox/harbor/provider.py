"""The provider puts our toolkit in a service's sandbox, and finds out what protects it."""

import asyncio
import math
import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO

from terminalbench.core.errors import Fault, Party
from terminalbench.sandbox.harbor.exchange import Exchange
from terminalbench.sandbox.harbor.service import HarborService, ServiceError
from terminalbench.sandbox.image_names import name_from_task
from terminalbench.sandbox.launch import PINNED_FOLDERS, Launch, placed_files, plan_launch
from terminalbench.sandbox.protocol import BUNDLE_MOUNT, Limits, RefusedConnection
from terminalbench.sandbox.remote import tunnel
from terminalbench.sandbox.remote.archives import cached_archive
from terminalbench.sandbox.remote.entering import ALLOWED_CAPABILITIES, Users, seal_arguments
from terminalbench.sandbox.remote.provider import (
    Container,
    Exec,
    OpenedContainer,
    Stream,
    blanked,
)
from terminalbench.sandbox.remote.toolkit import toolkit_folder
from terminalbench.sandbox.toolkit import MOUNT, TOOLS
from terminalbench.sandbox.users import resolve_user
from terminalbench.tasks.network import NetworkPolicy
from terminalbench.tasks.task import REWARD_DIR, TESTS_DIR, Environment, Resources

UNSEALED = "sealed tests"
_ALWAYS_MISSING = ("closed private ranges", "protection from root", "blame for a lost sandbox")
"""No capability of Harbor's promises these, and no harmless try could show them."""

_COMMAND_TIMEOUT = 300
_MAX_ACCOUNTS = 2**22
_OF_THE_SHELL = ("_", "SHLVL", "PWD", "OLDPWD")
_SLACK = 1.15
"""A machine shows a little more or less memory and disk than it was asked to have."""
_AS_HEX = TOOLS.program("perl", "-f", "-0777", "-ne", 'print "<", unpack("H*", $_), ">"')


class HarborProvider:
    """This is both the `ContainerProvider` and the agent's `Container`."""

    def __init__(self, service: HarborService, environment: Environment, asked: Resources) -> None:
        self._service, self._environment, self._asked = service, environment, asked
        self.exchange = Exchange(service)
        self.env: Mapping[str, str] = {}
        self.workdir, self.user = "/", "0"
        self.architecture = ""
        self.missing: tuple[str, ...] = ()
        self._way = "open"
        self._users: Users

    async def open(self, bundle: Path | None) -> OpenedContainer:
        environment = self._environment
        await self._service.start()
        try:
            await self._upload(bundle)
            image, installed = await self._image_settings(), await self._install()
            self._way, seccomp, cpus, memory, disk, _, passwd, group = installed[:8]
            limits = _enforced(self._asked, float(cpus), int(memory) / 1024, int(disk) / 1024)
            launch = self._launch(image, passwd, group)
        except (ServiceError, ValueError) as error:
            need = "It needs root, tar, gzip and a /tmp"
            raise Fault(Party.SANDBOX, f"The sandbox cannot be set up. {need}: {error}") from None
        self.env, self.workdir, self.user = launch.env, launch.workdir, launch.user
        tried = {UNSEALED: self._way == "mounted", "a seccomp filter": seccomp != "0"}
        self.missing = (*(name for name, holds in tried.items() if not holds), *_ALWAYS_MISSING)
        return OpenedContainer(
            *(self, _Root(self), _NoInit(), name_from_task(environment.image), launch, limits),
            open_folders=(*PINNED_FOLDERS, *environment.scratch),
            files=placed_files(environment, launch),
            foreign=(TESTS_DIR, REWARD_DIR),
        )

    async def ready(self) -> Mapping[str, Container]:
        return {}

    async def set_network(self, policy: NetworkPolicy) -> None:
        try:
            await self._service.set_network(policy)
        except ServiceError as error:
            raise Fault(Party.SANDBOX, f"The network policy cannot be set: {error}") from None

    def refusals(self) -> Mapping[RefusedConnection, int]:
        return {}

    def has_lost_network(self) -> bool:
        return False

    async def remove(self) -> None:
        self.exchange.stop()
        await self._service.remove()
        await self.exchange.close()

    async def execute(self, script: str, user: str, variables: Mapping[str, str]) -> Exec:
        found = await self._users.find(user, self._read_accounts)
        return self.enter("agent", found.as_arguments(), script, {"HOME": found.home, **variables})

    async def ending(self) -> tuple[int | None, bool]:
        return None, False

    async def remove_tests(self) -> None:
        stream = self.exchange.start(TOOLS.script("renew"), blanked((), {}))
        while await stream.read():
            pass

    def enter(
        self, role: str, ids: Sequence[str], script: str, variables: Mapping[str, str]
    ) -> Exec:
        words = (self._way, *seal_arguments(role, ids, script))
        argv = TOOLS.program("setsid", *TOOLS.script("enter_inside", *words))
        home = {"HOME": self._users.root.home}
        stream = self.exchange.start(argv, blanked((), home | dict(variables)))
        return Exec(stream, stream.exit_code)

    async def _read_accounts(self) -> tuple[str, str]:
        stream, said = self.enter("agent", (), "accounts", {}).stream, bytearray()
        while (piece := await stream.read()) and len(said) < _MAX_ACCOUNTS:
            said += piece[1]
        stream.close()
        _, passwd, group, *_ = f"{said.decode(errors='replace')}\0\0".split("\0")
        return passwd, group

    async def _upload(self, bundle: Path | None) -> None:
        asking = 'echo "<${HOSTTYPE:-$(uname -m)}>"'
        self.architecture = await self._service.ask(asking, r"\w*\d+", _COMMAND_TIMEOUT)
        folders = {MOUNT: await toolkit_folder(self.architecture), BUNDLE_MOUNT: bundle}
        lines = []
        for path, folder in folders.items():
            if folder:
                archive = f"/tmp{path}.tar.gz"
                await self._service.upload(await cached_archive(folder, path), archive)
                lines += [f"tar -xzf {archive} -C /", shlex.join(TOOLS.program("rm", archive))]
        await self._service.ask(" && ".join([*lines, "echo '<0>'"]), "0", _COMMAND_TIMEOUT)

    async def _install(self) -> list[str]:
        scripts = (TOOLS.script("install", ALLOWED_CAPABILITIES), TOOLS.script("accounts"))
        return await self._words(" && ".join(map(shlex.join, scripts)), "root")

    async def _image_settings(self) -> list[str]:
        """The user, folder and variables that the service gives a command."""
        script = 'printf "%s\\0" "$UID:${GROUPS[0]}" "$PWD"'
        lines = (TOOLS.program("bash", "-pc", script), TOOLS.program("env", "-0"))
        return await self._words(" && ".join(map(shlex.join, lines)), None)

    async def _words(self, line: str, user: str | None) -> list[str]:
        line = f"{{ {line}; }} | LC_ALL=C {shlex.join(_AS_HEX)}"
        said = await self._service.ask(line, "[0-9a-f]+", _COMMAND_TIMEOUT, user)
        return os.fsdecode(bytes.fromhex(said)).split("\0")

    def _launch(self, image: Sequence[str], passwd: str, group: str) -> Launch:
        ids, workdir, *pairs = image
        uid, _, gid = ids.partition(":")
        own = resolve_user(uid, passwd, group)
        # HOME follows each command's user, unless the image has set another.
        ignored = ("", f"HOME={own.home}")
        env = [p for p in pairs if p not in ignored and p.partition("=")[0] not in _OF_THE_SHELL]
        user = uid if str(own.gid) == gid else ids
        launch = plan_launch(self._environment, {"Env": env, "WorkingDir": workdir, "User": user})
        self._users = Users(launch.user, passwd, group)
        # The service has started the image's entrypoint, if any, and perhaps programs of its own.
        return replace(launch, service=("unknown",))


class _Root:
    """The sandbox's own root, with all of its capabilities, serves as the `PrivilegedSidecar`."""

    agent_created = 0.0
    """The service does not say, so every folder is searched for changes."""

    def __init__(self, provider: HarborProvider) -> None:
        self._provider = provider

    async def start_file_server(self, variables: Mapping[str, str]) -> Stream:
        return self._provider.enter("file_server", (), "file_server", variables).stream

    async def is_file_server_stopped(self) -> bool:
        return False  # The service shows no process's state.

    async def execute_sealed(self, variables: Mapping[str, str], *user: str) -> Exec:
        hidden = {"TBENCH_HIDDEN": os.urandom(8).hex()}
        return self._provider.enter("tests", user, "relay", {**variables, **hidden})

    async def ending(self) -> None:
        await asyncio.Event().wait()  # It is the sandbox itself.

    async def start_tunnel(self) -> Stream:
        # Here the agent sees it, so it takes a name that a task's `pkill -f perl` does not find.
        renaming = ("-e", "$0 = shift; do shift; die $@", TOOLS.file("tunnel"))
        argv = TOOLS.program("setsid", *tunnel.PROGRAM[:-1], *renaming, tunnel.PROGRAM[-1])
        return self._provider.exchange.start(argv, blanked((), {}))


class _NoInit:
    """The service owns the first process, so there is nothing to tell it or to hear from it."""

    async def read(self) -> tuple[int, bytes] | None:
        await asyncio.Event().wait()
        return None

    def write(self, data: bytes) -> None:
        pass

    async def send(self, file: IO[bytes]) -> None:
        pass

    def close_input(self) -> None:
        pass

    def close(self) -> None:
        pass


def _enforced(asked: Resources, cpus: float, memory_mb: float, storage_mb: float) -> Limits:
    """Each limit that was asked for, if the sandbox is seen to have no more than that."""

    def held(wanted: int | None, seen: float) -> int | None:
        if not wanted or seen > wanted * _SLACK:
            return None
        return wanted if seen * _SLACK >= wanted else round(seen)

    has_cpus = asked.cpus and 0 < cpus <= math.ceil(asked.cpus)
    return Limits(
        cpus if has_cpus else None,
        held(asked.memory_mb, memory_mb),
        held(asked.storage_mb, storage_mb),
    )
