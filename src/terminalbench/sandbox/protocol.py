"""What every back end provides.

A command that fails, or cannot start, is a result. A sandbox that is gone raises `Fault`.
Whatever comes out of a sandbox is untrusted, so each way out has a limit.
"""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Literal, NamedTuple, Protocol

from terminalbench.core.errors import Fault
from terminalbench.tasks.network import NetworkPolicy
from terminalbench.tasks.task import Environment, Task
from terminalbench.tasks.tree import Tree

Sink = Callable[[bytes], None]

BUNDLE_MOUNT = "/.tbench-agent"
AGENT_HOME = "/.tbench-home"
SHARED_MEMORY = "/dev/shm"
SCRATCH_PREFIX = ".tbench-"
"""Of our own files in `Tools.scratch`."""
CANNOT_START = 127
"""The exit code of a command whose program, folder or user is missing."""


@dataclass(frozen=True)
class Command:
    argv: Sequence[str]
    cwd: str | None = None
    """None, here and for `user`, means the sandbox's own."""
    user: str | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    """Added to the sandbox's variables."""
    service: str | None = None
    """Another of the task's Compose services to run it in."""


@dataclass(frozen=True)
class Tools:
    """Our own programs and scripts, as the sandbox sees them."""

    root: str
    loader: tuple[str, ...]
    """Starts a program with its own libraries, whatever the image has."""
    scratch: str = SHARED_MEMORY
    """A folder that every user can write, and that is no part of the image."""
    home: str = AGENT_HOME
    """Where an installed agent keeps its own files, which are not among the recorded changes."""

    @classmethod
    def at(cls, root: str) -> "Tools":
        """Those of the kit at `root`."""
        return cls(root, (f"{root}/lib/ld.so", "--library-path", f"{root}/lib"))

    def program(self, name: str, *args: str) -> tuple[str, ...]:
        return (*self.loader, f"{self.root}/bin/{name}", *args)

    def script(self, name: str, *args: str) -> tuple[str, ...]:
        # -p keeps BASH_ENV and exported functions from running inside our script.
        return self.program("bash", "-p", f"{self.root}/scripts/{name}.sh", *args)


@dataclass(frozen=True)
class Limits:
    """What is really enforced. None is no limit."""

    cpus: float | None = None
    memory_mb: int | None = None
    storage_mb: int | None = None
    processes: int | None = None


@dataclass(frozen=True)
class Facts:
    image: str
    """The identity of the image's content."""
    workdir: str
    env: Mapping[str, str]
    tools: Tools
    limits: Limits
    starts_service: bool = False
    """Whether an entrypoint or command was started."""
    bundle: str | None = None
    """Where the sandbox sees the bundle that it was started with."""
    cores: int | None = None
    """How many CPUs it shares with other sandboxes. None if it has its own, or `load` is blind."""


@dataclass(frozen=True)
class Load:
    """A sandbox's use of the CPUs at one moment. The seconds are totals so far."""

    cpu_seconds: float = 0
    runnable: int = 0
    """Threads that run, or wait for a CPU."""
    machine_seconds: float = 0
    """What all of the machine has used."""
    activity: Mapping[int, int] = field(default_factory=dict)
    """By process id, a number that grows whenever that process runs."""


class Stamp(NamedTuple):
    """A path's mode with its type, and when it was last read and changed, in nanoseconds."""

    mode: int
    accessed: int
    changed: int


class RefusedConnection(NamedTuple):
    """A host that the network policy kept a sandbox from."""

    host: str
    port: int | None
    """None for a name that could not be looked up, and for a ping."""
    kind: Literal["tcp", "udp", "too many"] = "tcp"

    @property
    def advice(self) -> str:
        port = f" {'UDP ' * (self.kind == 'udp')}port {self.port}" if self.port else ""
        place = self.host + port
        if self.kind == "too many":
            return f"The sandbox had too many connections open to make one to {place}"
        return f"The network policy refused {place}; --allow-host {self.host} opens it"


@dataclass(frozen=True)
class Change:
    path: str
    kind: Literal["added", "modified", "deleted"]


@dataclass(frozen=True)
class Changes:
    files: tuple[Change, ...]
    """Sorted by path. A folder is listed only when it was added or deleted."""
    complete: bool
    """False if there were more than `MAX_CHANGES`, or some lay too deep."""
    archived: bool
    """Whether the archive holds every added and modified file, with its links, times and extended
    attributes."""


MAX_CHANGES = 200_000
MAX_COMMAND_LINE = 200


@dataclass(frozen=True)
class Download:
    files: Tree
    """Held in memory. A folder's entries are relative to it; a file is one entry, by its name."""
    is_folder: bool
    complete: bool
    """False if something was left out: over the limit, or not a file, folder or link."""

    def whole_file(self) -> bytes | None:
        content = self.files.entries[0].content if self.complete and not self.is_folder else None
        return content if isinstance(content, bytes) else None

    def text(self) -> str:
        """A file's text, and nothing for a folder."""
        content = None if self.is_folder else self.files.entries[0].content
        return content.decode(errors="replace") if isinstance(content, bytes) else ""


class Process(Protocol):
    def write(self, data: bytes) -> None:
        """Queue `data` for standard input. It is dropped if the process has ended."""

    def close_input(self) -> None: ...

    async def wait(self) -> int:
        """The exit code, 128 + n for a signal, once its output so far has been delivered.

        Children that it left in the background do not delay this, and stay alive.
        """

    async def kill(self) -> None:
        """End it, its session and its descendants, whatever signals they ignore."""


class SealedProcess(Process, Protocol):
    async def rewards(self, limit: int) -> Tree:
        """After `wait`: the files in its `REWARD_DIR`, smallest first up to `limit` bytes."""


class Sandbox(Protocol):
    @property
    def facts(self) -> Facts: ...

    async def spawn(self, command: Command, stdout: Sink, stderr: Sink | None = None) -> Process:
        """Start a command. Without `stderr`, both streams go to `stdout`, in order."""

    async def spawn_sealed(self, command: Command, tests: Tree, output: Sink) -> SealedProcess:
        """Start a command with a `TESTS_DIR` and a `REWARD_DIR` that no other process can reach.

        Every other file, the processes and the network are the sandbox's.
        """

    async def upload(self, files: Tree, directory: str) -> None:
        """Add files, owned by the sandbox's user. Whatever is in their way is replaced."""

    async def download(self, path: str, limit: int, service: str | None = None) -> Download | None:
        """At most `limit` bytes of a file or folder; None if there is neither.

        Links on the way to `path` are followed inside the sandbox; those below it stay links.
        """

    async def set_network(self, policy: NetworkPolicy) -> None: ...

    async def refusals(self) -> Mapping[RefusedConnection, int]:
        """How often its network policies have refused each host so far."""

    async def listen(self, accept: Callable[[], asyncio.Protocol]) -> int:
        """Serve a port of the sandbox's own loopback from this process, and return its number.

        It works without a network, and accepts connections until the sandbox closes.
        """

    async def mark(self) -> None:
        """Count changes from now."""

    async def changes(self, archive: IO[bytes], limit: int) -> Changes:
        """What changed since `mark`. The files go to `archive` as a tar if they fit `limit`."""

    async def stamps(self, paths: Sequence[str], *, read: bool = False) -> dict[str, Stamp]:
        """The stamps of those paths that it can see. With `read`, each is read first.

        Where the access time moves with every such read, it moves with the tests' reads too.
        """

    async def original(self, path: str, limit: int) -> bytes | None:
        """A file as the image has it. None if it has none there, or one over `limit` bytes."""

    async def processes(self) -> list[str]:
        """The command line of each live process, cut to `MAX_COMMAND_LINE` characters."""

    async def oom_kills(self) -> int:
        """How many processes were killed for going over the memory limit."""

    async def load(self) -> Load: ...

    async def cause_of_failure(self) -> Fault | None:
        """What else than its tests explains a failed attempt in this sandbox.

        That is a limit for which it was ended, or harm that is shown to have come from outside.
        """

    async def close(self) -> None:
        """End every process and remove every trace. Safe to call twice."""


class Backend(Protocol):
    name: str

    async def refusals(self, task: Task) -> list[str]:
        """Each setting of `task` that cannot be honoured here, by name and with the reason."""

    def free_memory_mb(self) -> int | None:
        """For all of its sandboxes together. None if each brings its own."""

    async def prepare(self, environment: Environment) -> str:
        """Build or pull the image unless it is ready, and return its identity."""

    async def start(
        self, environment: Environment, bundle: Path | None = None, seconds: float | None = None
    ) -> Sandbox:
        """`bundle` is a folder to show read-only. It never changes, and its name tells it apart.

        `seconds` is the longest that the sandbox will be needed, if that is known.
        """

    async def close(self) -> None:
        """Close every sandbox that is still open, too."""
