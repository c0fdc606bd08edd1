"""These types describe a task, so that no code which runs one needs to know its format."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Literal

from terminalbench.tasks.network import PUBLIC, NetworkPolicy
from terminalbench.tasks.tree import Tree

HOST_IMAGE = "host"
"""The machine's own programs, read-only."""
TESTS_DIR = "/tests"
REWARD_DIR = "/logs/verifier"


class Feature(StrEnum):
    """A task may ask for these features, which not every back end has."""

    COMPOSE = "compose"
    """Several services, or a service setting that only Compose itself can apply."""
    GPU = "gpu"
    TPU = "tpu"
    OTHER_OS = "other-os"
    HOST_ACCESS = "host-access"
    """Privileged mode, the Docker socket, or a path outside the task."""
    HOST_NETWORK = "host-network"
    """The host's network, or another that exists apart from the trial."""
    SHARED_PROCESSES = "shared-processes"
    """The agent's service shares another's processes, or the host's."""


@dataclass(frozen=True)
class Requirement:
    """A requirement is a setting that a back end must honour, or refuse by name."""

    feature: Feature
    setting: str
    """As its author wrote it: `task.toml: environment.gpus = 1`."""


@dataclass(frozen=True)
class Build:
    """A build is the recipe for an image: a Dockerfile and its context."""

    context: Tree
    """Already filtered by `.dockerignore`."""
    dockerfile: str
    """Its text."""
    args: Mapping[str, str] = field(default_factory=dict)
    target: str | None = None
    label: str = field(default="an image", compare=False, repr=False)
    """What progress messages call it."""
    published_as: str | None = field(default=None, compare=False, repr=False)
    """Its name in a registry, for a back end that can only pull."""


@dataclass(frozen=True)
class Resources:
    """These are the limits of a sandbox. None means that the task sets none."""

    cpus: float | None = None
    memory_mb: int | None = None
    storage_mb: int | None = None


@dataclass(frozen=True)
class Healthcheck:
    """A health check is a command that must succeed before the agent starts."""

    argv: tuple[str, ...]
    interval: float = 5
    timeout: float = 30
    start_period: float = 0
    start_interval: float = 5
    retries: int = 3


@dataclass(frozen=True)
class McpServer:
    """An MCP server offers the agent tools, at `url` or as `argv` started in the sandbox."""

    name: str
    transport: Literal["stdio", "sse", "streamable-http"]
    url: str | None = None
    argv: tuple[str, ...] = ()
    headers: Mapping[str, str] = field(default_factory=dict)
    env: Mapping[str, str] = field(default_factory=dict)
    """Added to the variables of `argv`."""


@dataclass(frozen=True)
class Volume:
    """A volume is a folder that a trial's services can share, as one of them mounts it."""

    name: str
    """Those of one name are one."""
    files: Tree | None = None
    """What it starts with. None means what the image has at the mount point."""
    inner_path: str = "."
    """The file or folder within it that is mounted."""
    read_only: bool = False


@dataclass(frozen=True)
class Attachment:
    """An attachment is a service's place on one of its project's networks."""

    network: str
    address: str
    """With the length of the subnet's prefix, as in `10.213.0.2/24`."""
    gateway: str | None
    """None on a network that is internal."""
    names: tuple[str, ...]


StartCondition = Literal["service_started", "service_healthy", "service_completed_successfully"]


@dataclass(frozen=True)
class Service:
    """A service is one container of a Compose project, for a back end that has no Compose."""

    name: str
    environment: "Environment"
    """A `healthcheck` of None means the image's, and one with no `argv` means none."""
    volumes: Mapping[str, Volume] = field(default_factory=dict)
    """By the path at which it sees them."""
    attachments: tuple[Attachment, ...] = ()
    network_of: str | None = None
    """The service whose network it uses in place of its own."""
    waits_for: Mapping[str, StartCondition] = field(default_factory=dict)
    restart: Literal["no", "on-failure", "always"] = "no"
    max_restarts: int | None = None
    has_input: bool = False
    """Its standard input stays open, which is all that keeps some services running."""


@dataclass(frozen=True)
class Compose:
    """This is a task's Compose project, for the back ends that can run one."""

    files: Tree
    """The project's folder."""
    file: str
    """The Compose file's path within `files`."""
    service: str
    """Where the agent works."""
    variables: Mapping[str, str] = field(default_factory=dict)
    """What the format defines for interpolation. None of it says where the task lies."""
    origin: Path | None = field(default=None, compare=False)
    """Where `files` lie on this machine. Paths that lead out of the task start from here."""
    has_raw_sockets: bool = True
    """False if the task closes its network in any phase, since they could get around that."""
    folder_variables: tuple[str, ...] = ()
    """Further variables, which hold the Compose file's folder on the machine that runs it."""
    default_image: str | None = None
    """What stands for the image of `service`, where the file need not name one."""
    log_mounts: Mapping[str, str] = field(default_factory=dict)
    """The trial's log folders that `service` mounts without the file saying so, by target."""
    services: tuple[Service, ...] = ()
    """All of them, each after those that it waits for. Empty if only Compose itself can run it."""
    untranslated: tuple[str, ...] = ()
    """The settings for which `services` is empty."""


@dataclass(frozen=True)
class Environment:
    """An environment describes a sandbox: its image, files, network and limits."""

    image: str | Build
    platform: str | None = None
    workdir: str | None = None
    """None, here and for `user`, `entrypoint` and `command`, means the image's."""
    user: str | None = None
    entrypoint: tuple[str, ...] | None = None
    command: tuple[str, ...] | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    network: NetworkPolicy = PUBLIC
    resources: Resources = Resources()
    gpus: int = 0
    gpu_types: tuple[str, ...] = ()
    """The models that will do, such as `H100`. Any will if there are none."""
    files: Mapping[str, Tree] = field(default_factory=dict)
    """Put in place before the entrypoint starts, by folder. `.` is the working directory."""
    scratch: tuple[str, ...] = ()
    """Folders that start empty and that every user can write: log folders, volumes, tmpfs."""
    tmpfs: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The `scratch` folders that are a tmpfs, with mount options: a task may rely on `size=`."""
    hostname: str | None = None
    extra_hosts: Mapping[str, str] = field(default_factory=dict)
    dns: tuple[str, ...] = ()
    healthcheck: Healthcheck | None = None
    start_timeout: float | None = None
    """For all of start-up, the build included."""
    compose: Compose | None = None
    """Set when the task has a `Feature.COMPOSE` requirement."""
    mounts: Mapping[str, Path] = field(default_factory=dict)
    """The user's own files and folders, read-only, by the path at which the sandbox sees them."""
    mcp_servers: tuple[McpServer, ...] = ()
    skills_dir: str | None = None
    """A folder in the sandbox, with a folder for each skill that the agent is given."""


@dataclass(frozen=True)
class Keys:
    """These keys are typed. Text that is exactly a tmux key name, such as `C-c`, is that key."""

    text: str
    pause: float = 0
    """Seconds to wait afterwards."""
    until_idle: bool = field(default=False, repr=False)
    """Whether the shell's return to its prompt cuts that short."""


@dataclass(frozen=True)
class ShellLine:
    """This command line is typed, and then waited for until it ends."""

    text: str
    timeout: float | None = None


@dataclass(frozen=True)
class Solution:
    """The reference solution runs `argv` as a process, or sends `typed` to the terminal."""

    files: Tree = field(default_factory=Tree)
    directory: str = "/solution"
    argv: tuple[str, ...] = ()
    typed: tuple[Keys | ShellLine, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    log: str | None = None
    """A file in the sandbox that gets a copy of the process's output."""
    missing_variables: tuple[str, ...] = ()
    """Those of this machine's that it needs and was not given."""


GradingRule = Literal[
    "reward-file", "exit-code", "pytest", "swebench", "sweperf", "mlebench", "swelancer"
]


@dataclass(frozen=True)
class Hook:
    """A hook is a command that runs before the artifacts are collected."""

    command: str
    service: str | None = None
    """None is the agent's own."""
    timeout: float = 60
    user: str | None = None
    script: bytes | None = None
    """Bash runs this if it is set, and `command` is then only its name."""


@dataclass(frozen=True)
class Artifact:
    """An artifact is a file or folder that is collected after the agent stops."""

    source: str
    destination: str | None = None
    exclude: tuple[str, ...] = ()
    service: str | None = None


@dataclass(frozen=True)
class Verifier:
    """A verifier says how a step's tests are run and graded."""

    argv: tuple[str, ...]
    grader: GradingRule
    files: Tree = field(default_factory=Tree)
    """Appear in `TESTS_DIR`."""
    shell: Literal["none", "new", "agent"] = "none"
    """Whose variables and folder `argv` gets: the image's, a new terminal's or the agent's."""
    timeout: float | None = None
    user: str | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    network: NetworkPolicy | None = None
    """None, here and in `AgentPhase`, means the environment's."""
    collect: tuple[Hook, ...] = ()
    environment: Environment | None = None
    """A separate sandbox, which gets the step's artifacts and nothing else of the agent's."""
    trajectory: str | None = None
    """Where the agent's trajectory is put, before the hooks run."""


@dataclass(frozen=True)
class AgentPhase:
    """These settings hold while the agent works on a step."""

    timeout: float | None = None
    user: str | None = None
    network: NetworkPolicy | None = None


@dataclass(frozen=True)
class Step:
    """A step is one instruction and its tests. Most tasks have one step, with no name."""

    instruction: str
    verifier: Verifier
    agent: AgentPhase = AgentPhase()
    solution: Solution | None = None
    name: str | None = None
    files: Tree = field(default_factory=Tree)
    """Added to the working directory when the step begins."""
    setup: tuple[str, ...] = ()
    """Run there next, before the health check."""
    healthcheck: Healthcheck | None = None
    artifacts: tuple[Artifact, ...] = ()
    min_reward: Mapping[str, float] = field(default_factory=dict)
    """The steps after this one run only if each named reward reaches its value."""
    emptied: tuple[str, ...] = ()
    """Folders that lose what earlier steps left in them."""
    history: str | None = None
    """An earlier conversation that the agent continues, as the JSON text of an ATIF trajectory."""


Lack = Literal["default", "solution", "empty", "required"]
"""What comes of lacking a variable, from least to most: a default is taken, the solution cannot
run, it is read as empty, or the task cannot run."""


@dataclass(frozen=True)
class Task:
    """A task is an environment, and the steps that an agent is to do in it."""

    id: str
    digest: str
    """Of the content: equal for equal tasks wherever they lie and however they were saved."""
    path: Path
    environment: Environment
    steps: tuple[Step, ...]
    reward_strategy: Literal["mean", "final"] = "mean"
    requirements: tuple[Requirement, ...] = ()
    category: str | None = None
    difficulty: str | None = None
    tags: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    name: str | None = None
    """The `org/name` that it is published under. `id` stays its folder's name."""
    host_variables: tuple[str, ...] = ()
    """Names of the variables that it took from this machine. Their values may be secrets."""
    unpassed_variables: Mapping[str, Lack] = field(default_factory=dict)
    """Those that it asked for and was not given."""

    def agent_network(self, step: Step) -> NetworkPolicy:
        return step.agent.network or self.environment.network

    def verifier_network(self, step: Step) -> NetworkPolicy:
        return step.verifier.network or (step.verifier.environment or self.environment).network

    @property
    def networks(self) -> list[NetworkPolicy]:
        """Every policy that one of its sandboxes has at some time."""
        apart = (step.verifier.environment for step in self.steps)
        phases = (
            f(step) for step in self.steps for f in (self.agent_network, self.verifier_network)
        )
        return [self.environment.network, *(each.network for each in apart if each), *phases]
