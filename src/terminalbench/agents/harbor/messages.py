"""These pass between the harness and the process in which one of Harbor's agents lives."""

import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from terminalbench.tasks.task import McpServer

HEADER = 8
MAX_OUTPUT = 64 * 2**20
"""Of one command."""


@dataclass(frozen=True)
class ProcessSettings:
    """A new process has these variables, this folder and these places to import from."""

    environ: Mapping[str, str]
    cwd: str
    path: Sequence[str]
    log: Path
    """It gets all that the process prints."""


@dataclass(frozen=True)
class AgentArguments:
    """This says how to make the agent for one trial."""

    source: str
    """One of Harbor's names, or an import path."""
    kwargs: Mapping[str, Any]
    model: str | None
    folder: Path
    """What Harbor calls the trial's directory."""
    env: Mapping[str, str] = field(default_factory=dict)
    mcp_servers: Sequence[McpServer] = ()
    skills_dir: str | None = None
    history: bytes | str | None = None
    task: str = "task"
    environment: Mapping[str, Any] = field(default_factory=dict)
    """Keys of the table `environment` in task.toml."""


@dataclass(frozen=True)
class AgentDescription:
    """This is what an agent says of itself."""

    version: str | None
    digest: str
    capabilities: Mapping[str, Any]
    setup_timeout: float
    is_installed: bool
    has_connection: bool
    """Harbor knows how it reaches a model, and passes the address and the key on."""
    counts_turns: bool
    """It has the option `max_turns`."""


@dataclass(frozen=True)
class Call:
    """Either side asks the other to call one of its methods."""

    number: int
    method: str
    args: tuple[Any, ...]


@dataclass(frozen=True)
class Cancel:
    """The caller no longer waits. The call is still answered."""

    number: int


@dataclass(frozen=True)
class ErrorText:
    """This is an exception as text, since its class may exist on one side only."""

    kind: str
    message: str

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}"


@dataclass(frozen=True)
class CallResult:
    """This ends a call."""

    number: int
    value: Any = None
    error: ErrorText | None = None


def encode(message: object) -> bytes:
    content = pickle.dumps(message)
    return len(content).to_bytes(HEADER) + content


def read(stream: IO[bytes]) -> Any:
    """Read one message, or return None once the other side has gone."""
    try:
        size = int.from_bytes(stream.read(HEADER))
        content = stream.read(size)
    except ConnectionError:
        return None
    return pickle.loads(content) if size and len(content) == size else None
