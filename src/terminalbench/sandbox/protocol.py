"""Every back end provides these: a `Backend`, its `Sandbox` and their processes.

A command that fails, or cannot start, is a result. A sandbox that is gone raises `Fault`.
Whatever comes out of a sandbox is untrusted, so each way out has a limit.
"""

import asyncio
import json
import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import MISSING, dataclass, field, fields
from pathlib import Path
from typing import IO, Any, ClassVar, Literal, NamedTuple, Protocol, Self, runtime_checkable

from terminalbench.core.errors import Fault, Party
from terminalbench.tasks.network import NetworkPolicy
from terminalbench.tasks.task import Environment, Task
from terminalbench.tasks.tree import Tree

Sink = Callable[[bytes], None]

BUNDLE_MOUNT = "/.tb-agent"
AGENT_HOME = "/.tb-home"
SHARED_MEMORY = "/dev/shm"
SCRATCH_PREFIX = ".tbench-"
"""Of our own files in `Tools.scratch`."""
CANNOT_START = 127
"""The exit code of a command whose program, folder or user is missing."""


@dataclass(frozen=True)
class Command:
    """This is a program to start in a sandbox."""

    argv: Sequence[str]
    cwd: str | None = None
    """None, here and for `user`, means the sandbox's own."""
    user: str | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    """Added to the sandbox's variables."""
    service: str | None = None
    """Another of the task's Compose services to run it in."""


LIBRARY_OPTION = "--LIBRARY-PATH"
"""Our copy of the loader takes this for `--library-path`, for the reason that `alias` gives."""
ALIASED_PROGRAMS = ("bash", "tmux")
"""Not the others, which may be one program that goes by the name it was started with."""


def alias(name: str) -> str:
    """The name by which our command lines call a file of the toolkit: `init` is `i2t`.

    They hold no words, so that a task's `pkill -f server` finds only the task's processes.
    """
    return f"{name[0]}{len(name) - 2}{name[-1]}"


@dataclass(frozen=True)
class Tools:
    """This says where the sandbox sees our own programs and scripts."""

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
        libraries = f"{root}/{alias('lib')}"
        return cls(root, (f"{libraries}/ld.so", LIBRARY_OPTION, libraries))

    def program(self, name: str, *args: str) -> tuple[str, ...]:
        name = alias(name) if name in ALIASED_PROGRAMS else name
        return (*self.loader, f"{self.root}/{alias('bin')}/{name}", *args)

    def script(self, name: str, *args: str) -> tuple[str, ...]:
        # -p keeps BASH_ENV and exported functions from running inside our script.
        return self.program("bash", "-p", self.file(name), *args)

    def file(self, name: str) -> str:
        """The path of one of our scripts, or of tmux's settings."""
        return f"{self.root}/{alias('scripts')}/{alias(name)}"


@dataclass(frozen=True)
class Limits:
    """These are the limits that are really enforced. None is no limit."""

    cpus: float | None = None
    memory_mb: int | None = None
    storage_mb: int | None = None
    processes: int | None = None


@dataclass(frozen=True)
class Facts:
    """This is what is known of a sandbox once it has started."""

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
    missing: tuple[str, ...] = ()
    """The protections of our own sandboxes that it lacks. They are a control."""


@dataclass(frozen=True)
class Load:
    """This is a sandbox's use of the CPUs at one moment. The seconds are totals so far."""

    cpu_seconds: float = 0
    runnable: int = 0
    """Threads that run, or wait for a CPU."""
    machine_seconds: float = 0
    """What all of the machine has used."""
    activity: Mapping[int, int] = field(default_factory=dict)
    """By process id, a number that grows whenever that process runs."""


class Stamp(NamedTuple):
    """This is a path's mode and type, and when it was last read and changed, in nanoseconds."""

    mode: int
    accessed: int
    changed: int


class RefusedConnection(NamedTuple):
    """This is a host that the network policy kept a sandbox from."""

    host: str
    port: int | None
    """None for a name that could not be looked up, and for a ping."""
    kind: Literal["tcp", "udp", "too many"] = "tcp"

    @property
    def advice(self) -> str:
        port = "UDP port" if self.kind == "udp" else "port"
        place = f"{self.host} {port} {self.port}" if self.port else self.host
        if self.kind == "too many":
            return f"The sandbox had too many connections open to make one to {place}"
        return f"The network policy refused {place}; --allow-host {self.host} opens it"


ChangeKind = Literal["added", "modified", "deleted"]


@dataclass(frozen=True)
class Change:
    """This is one path that was added, modified or deleted."""

    path: str
    kind: ChangeKind


@dataclass(frozen=True)
class Changes:
    """These are all the paths that changed since `mark`."""

    files: tuple[Change, ...]
    """Sorted by path. A folder is listed only when it was added or deleted."""
    complete: bool
    """False if there were more than `MAX_CHANGES`, or some lay too deep."""
    archived: bool
    """Whether the archive holds every added and modified file, with its links, times and extended
    attributes."""

    def __reduce__(self) -> tuple[object, ...]:
        """Two lists of strings are pickled many times faster than as many objects."""
        paths, kinds = [one.path for one in self.files], [one.kind for one in self.files]
        return _unpickled_changes, (paths, kinds, self.complete, self.archived)


def _unpickled_changes(
    paths: list[str], kinds: list[ChangeKind], complete: bool, archived: bool
) -> Changes:
    return Changes(tuple(map(Change, paths, kinds)), complete, archived)


MAX_CHANGES = 200_000
MAX_COMMAND_LINE = 200


@dataclass(frozen=True)
class Download:
    """This is a file or a folder that was copied out of a sandbox."""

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
    """This is a command that was started in a sandbox."""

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
    """This is a run of the tests, whose folders no other process can reach."""

    async def rewards(self, limit: int) -> Tree:
        """After `wait`: the files in its `REWARD_DIR`, smallest first up to `limit` bytes."""


class Sandbox(Protocol):
    """This is one running environment, with its files, processes and network."""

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
        """The command line of each live process, cut to `MAX_COMMAND_LINE` characters.

        One that shows none is listed as `[name]`.
        """

    async def oom_kills(self) -> int:
        """How many processes were killed for going over the memory limit."""

    async def load(self) -> Load: ...

    async def cause_of_failure(self) -> Fault | None:
        """What else than its tests explains a failed attempt in this sandbox.

        That is a limit for which it was ended, or harm that is shown to have come from outside.
        """

    async def close(self) -> None:
        """End every process and remove every trace. Safe to call twice."""


@runtime_checkable
class TracksEntrypoint(Protocol):
    """Such a sandbox knows which files its entrypoint made before `mark`."""

    async def changes_since_start(self, archive: IO[bytes], limit: int) -> Changes:
        """Like `changes`, but counted from before the entrypoint began."""


@runtime_checkable
class SharesFiles(Protocol):
    """Such a sandbox can give another its files without copying them."""

    async def share_files(self, copy: Sandbox) -> bool:
        """Replace the files of `copy`, a sandbox of the same environment, and its `mark`.

        False, with nothing changed, if it cannot. Otherwise a process in either must change to its
        working directory again before it writes there.
        """


@dataclass(frozen=True)
class Unsupported:
    """This is a setting of a task that a back end cannot honour, and why."""

    setting: str
    reason: str

    def __str__(self) -> str:
        return f"{self.setting}: {self.reason}"


class Diagnosis(NamedTuple):
    """This is one line of `tbench doctor`. If it does not work, `text` gives the fix."""

    works: bool
    subject: str
    text: str


@dataclass(frozen=True)
class NoSettings:
    """A back end has these settings unless it declares its own."""


@dataclass(frozen=True)
class BackendContext:
    """This is what a back end is opened with."""

    settings: Any = NoSettings()
    """An instance of its `Settings`."""
    private: Sequence[Path] = ()
    """No sandbox may see these paths of this machine, even on the image `host`."""
    allow_host_access: bool = False


class Backend(ABC):
    """A back end makes sandboxes. One instance serves all the trials of a run at once."""

    name: ClassVar[str]
    Settings: ClassVar[type] = NoSettings
    """A dataclass, which `--env-params` fills. Each field is a control, unless its metadata has
    `"changes_score": False`."""
    start_allowance: ClassVar[float] = 0
    """Seconds that a hosted service may take for itself, beyond the task's limit for starting."""

    def __init__(self, context: BackendContext) -> None:
        self.context = context
        self._sandboxes: weakref.WeakSet[Sandbox] = weakref.WeakSet()

    @classmethod
    async def open(cls, context: BackendContext) -> Self:
        """Raises UsageError, saying what is missing, if this machine cannot have it."""
        return cls(context)

    @classmethod
    def adapt(cls, task: Task, settings: Any) -> Task:
        """Change a task as `--env-params` ask, before anything is opened."""
        return task

    @classmethod
    def may_have_leftovers(cls) -> bool:
        """Whether `tbench clean` need open it."""
        return True

    @property
    def label(self) -> str:
        """Its name, with those of its settings that are controls. Comparable runs have the same."""
        settings, usual = self.context.settings, type(self.context.settings)
        changed = {
            one.name: getattr(settings, one.name)
            for one in fields(settings)
            if one.metadata.get("changes_score", True)
            and getattr(settings, one.name) != getattr(usual, one.name, MISSING)
        }
        return f"{self.name} {json.dumps(changed, default=str)}" if changed else self.name

    async def refusals(self, task: Task) -> list[Unsupported]:
        """Each setting of `task` that cannot be honoured here. By default, all unusual ones."""
        settings = [one.setting for one in task.requirements]
        settings += ["--mounts"] if task.environment.mounts else []
        return [Unsupported(setting, f"{self.name} has no such thing") for setting in settings]

    def free_memory_mb(self) -> int | None:
        """For all of its sandboxes together. None if each brings its own."""
        return None

    def reserve(self, task: Task) -> AbstractAsyncContextManager[None]:
        """A run holds this around each try. It waits for what tries cannot share, such as GPUs."""
        return nullcontext()

    @abstractmethod
    async def prepare(self, environment: Environment) -> str:
        """Build or pull the image unless it is ready, and return its identity."""

    async def architecture(self, environment: Environment) -> str:
        """That of the image's programs, as `uname -m` prints it. A bundle is built for it."""
        return os.uname().machine

    @abstractmethod
    async def start(
        self, environment: Environment, bundle: Path | None = None, seconds: float | None = None
    ) -> Sandbox:
        """`bundle` is a folder to show read-only. It never changes, and its name tells it apart.

        `seconds` is the longest that the sandbox will be needed, if that is known.
        """

    async def track(self, sandbox: Sandbox, starting: Awaitable[None]) -> None:
        """For `start`: the sandbox is closed if `starting` fails, and at the latest by `close`."""
        self._sandboxes.add(sandbox)
        try:
            await starting
        except BaseException as error:
            await sandbox.close()
            if isinstance(error, OSError):
                what = "The sandbox did not start"
                raise Fault.from_os_error(Party.SANDBOX, what, error) from error
            raise

    async def diagnose(self, try_task: Callable[[], Awaitable[str | None]]) -> list[Diagnosis]:
        """The first says whether it works. `try_task` runs a demo task, and gives any problem."""
        return [Diagnosis(True, self.name, "it can be opened")]

    async def remove_leftovers(self) -> int:
        """Remove what killed runs left behind, and say how many things that was."""
        return 0

    async def close(self) -> None:
        """Close every sandbox that is still open. A subclass adds its own clean-up."""
        await asyncio.gather(*(sandbox.close() for sandbox in self._sandboxes))
