"""What a back end provides, for a `RemoteSandbox` to stand on."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Protocol

from terminalbench.core.errors import Fault, Party
from terminalbench.sandbox.launch import Launch
from terminalbench.sandbox.protocol import Limits, RefusedConnection
from terminalbench.tasks.network import NetworkPolicy
from terminalbench.tasks.tree import Tree


class Refused(Fault):
    """The service that runs the sandbox turned a request down, or could not be reached."""

    def __init__(self, party: Party, message: str, said: str, *, stops_run: bool = False) -> None:
        super().__init__(party, message, stops_run=stops_run)
        self.said = said
        self.is_outage = False
        """The failure is the service's own, and says nothing of the sandbox."""


class Stream(Protocol):
    """A command's standard streams."""

    async def read(self) -> tuple[int, bytes] | None:
        """The number of a stream and its next piece. None at the end."""

    def write(self, data: bytes) -> None: ...

    async def send(self, file: IO[bytes]) -> None:
        """Write a whole file, holding little of it at a time."""

    def close_input(self) -> None: ...

    def close(self) -> None: ...


@dataclass(frozen=True)
class Exec:
    stream: Stream
    exit_code: Callable[[], Awaitable[int | None]]
    """Once the stream has ended. None if it cannot be learnt."""


class Container(Protocol):
    @property
    def env(self) -> Mapping[str, str]: ...

    @property
    def workdir(self) -> str: ...

    @property
    def user(self) -> str: ...

    async def execute(self, script: str, user: str, variables: Mapping[str, str]) -> Exec:
        """One of our scripts, with the agent's rights, its user's HOME and these variables."""

    async def ending(self) -> tuple[int | None, bool]:
        """Once it has ended: its exit code, and whether it ran out of memory.

        The code is None if it was ended from outside.
        """


class PrivilegedSidecar(Protocol):
    """Enters the agent's container with rights that the agent lacks."""

    @property
    def agent_born(self) -> float:
        """A time before that container had any files of its own, by its clock."""

    async def start_file_server(self, variables: Mapping[str, str]) -> Stream: ...

    async def is_file_server_stopped(self) -> bool: ...

    async def execute_sealed(self, variables: Mapping[str, str], *user: str) -> Exec:
        """scripts/relay.sh behind the seal. `user` is a uid, then perhaps a gid and groups."""

    async def ending(self) -> None:
        """Returns if it ends before the agent's container does."""

    async def start_tunnel(self) -> Stream:
        """scripts/tunnel.pl, in the agent's network and out of its sight."""


@dataclass(frozen=True)
class OpenedContainer:
    """The agent's container, running, with its entrypoint waiting for a line on `init`."""

    container: Container
    sidecar: PrivilegedSidecar
    init: Stream
    image: str
    launch: Launch
    limits: Limits
    open_folders: tuple[str, ...]
    """Every user must be able to write them."""
    files: Mapping[str, Tree]
    """To be put in place, by absolute folder."""
    foreign: tuple[str, ...] = ()
    """Mounts of the daemon's machine, which are no part of the sandbox."""
    layout: str | None = None
    """Equal for containers that begin with the same paths. None if that cannot be known."""
    cores: int | None = None
    """How many CPUs it shares with other sandboxes. None if it has its own."""


class ContainerProvider(Protocol):
    async def open(self, bundle: Path | None) -> OpenedContainer: ...

    async def ready(self) -> Mapping[str, Container]:
        """Wait for the other services, once the entrypoint has been let go."""

    async def set_network(self, policy: NetworkPolicy) -> None:
        """It is first called before the entrypoint is let go."""

    def refusals(self) -> Mapping[RefusedConnection, int]: ...

    def has_lost_network(self) -> bool: ...

    async def remove(self) -> None:
        """However far `open` got."""
