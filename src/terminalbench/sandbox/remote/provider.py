"""A back end implements these protocols to get a `RemoteSandbox`."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Protocol

from terminalbench.core.errors import Fault, Party
from terminalbench.sandbox.launch import Launch
from terminalbench.sandbox.protocol import Limits, RefusedConnection
from terminalbench.sandbox.toolkit import MOUNT
from terminalbench.tasks.network import NetworkPolicy
from terminalbench.tasks.tree import Tree


class RequestRefused(Fault):
    """The service that runs the sandbox turned a request down, or could not be reached."""

    def __init__(self, party: Party, message: str, said: str, *, stops_run: bool = False) -> None:
        super().__init__(party, message, stops_run=stops_run)
        self.said = said
        self.is_outage = False
        """The failure is the service's own, and says nothing of the sandbox."""


class Stream(Protocol):
    """A stream carries a command's standard input, output and error."""

    async def read(self) -> tuple[int, bytes] | None:
        """The number of a stream and its next piece. None at the end."""

    def write(self, data: bytes) -> None: ...

    async def send(self, file: IO[bytes]) -> None:
        """Write a whole file, holding little of it at a time."""

    def close_input(self) -> None: ...

    def close(self) -> None: ...


@dataclass(frozen=True)
class Exec:
    """This is a command that has been started in a container."""

    stream: Stream
    exit_code: Callable[[], Awaitable[int | None]]
    """Call it once the stream has ended. None if it cannot be learnt."""


class Container(Protocol):
    """A container runs our scripts, and tells how it ended."""

    @property
    def env(self) -> Mapping[str, str]: ...

    @property
    def workdir(self) -> str: ...

    @property
    def user(self) -> str: ...

    async def execute(self, script: str, user: str, variables: Mapping[str, str]) -> Exec:
        """Run one of our scripts, with the agent's rights, its user's HOME and these variables."""

    async def ending(self) -> tuple[int | None, bool]:
        """Once it has ended: its exit code, and whether it ran out of memory.

        The code is None if it was ended from outside.
        """


class PrivilegedSidecar(Protocol):
    """The sidecar enters the agent's container with rights that the agent lacks."""

    @property
    def agent_created(self) -> float:
        """A time before that container had any files of its own, by its clock."""

    async def start_file_server(self, variables: Mapping[str, str]) -> Stream: ...

    async def is_file_server_stopped(self) -> bool: ...

    async def execute_sealed(self, variables: Mapping[str, str], *user: str) -> Exec:
        """Run scripts/relay.sh sealed. `user` is a uid, then perhaps a gid and groups."""

    async def ending(self) -> None:
        """Returns if it ends before the agent's container does."""

    async def start_tunnel(self) -> Stream:
        """Start scripts/tunnel.pl, in the agent's network and out of its sight."""


@dataclass(frozen=True)
class OpenedContainer:
    """The agent's container is running, and its entrypoint waits for a line on `init`."""

    container: Container
    sidecar: PrivilegedSidecar
    init: Stream
    image: str
    launch: Launch
    limits: Limits
    open_folders: tuple[str, ...]
    """Every user must be able to write them."""
    files: Mapping[str, Tree]
    """The files to put in place, by absolute folder."""
    foreign: tuple[str, ...] = ()
    """Mounts of the daemon's machine, which are no part of the sandbox."""
    layout: str | None = None
    """Equal for containers that begin with the same paths. None if that cannot be known."""
    cores: int | None = None
    """How many CPUs it shares with other sandboxes. None if it has its own."""


class ContainerProvider(Protocol):
    """A provider makes one sandbox's containers, sets their network and removes them."""

    async def open(self, bundle: Path | None) -> OpenedContainer: ...

    async def ready(self) -> Mapping[str, Container]:
        """Wait for the other services, once the entrypoint has been started."""

    async def set_network(self, policy: NetworkPolicy) -> None:
        """It is first called before the entrypoint is started."""

    def refusals(self) -> Mapping[RefusedConnection, int]: ...

    def has_lost_network(self) -> bool: ...

    async def remove(self) -> None:
        """Remove all that `open` made, however far it got."""


def blanked(inherited: Iterable[str], variables: Mapping[str, str]) -> dict[str, str]:
    """A command inherits the container's variables, and none of them may steer our programs."""
    env = {name: "" for name in inherited if name != "HOME"}
    # Without SHELL, bash would look its user up, by whichever libraries the image names.
    return env | {"LC_ALL": "C", "SHELL": f"{MOUNT}/bin/bash", "PATH": f"{MOUNT}/none", **variables}
