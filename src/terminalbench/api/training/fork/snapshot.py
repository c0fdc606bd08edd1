"""This holds an episode's state at one moment."""

from dataclasses import dataclass, field

from terminalbench.api.training.rollout import QuietPoint, RecordedAction
from terminalbench.core.errors import Fault, Party
from terminalbench.sandbox.census import Census
from terminalbench.trial.outcome import StopReason
from terminalbench.trial.progress import Progress
from terminalbench.trial.snapshot import ChangedFiles
from terminalbench.trial.terminal.shell_state import ShellState
from terminalbench.trial.terminal.terminal import Observation


class ForkError(Fault):
    """No exact copy of the episode could be made. The episode itself goes on."""

    def __init__(self, reason: str) -> None:
        super().__init__(Party.SANDBOX, f"The episode cannot be forked exactly: {reason}.")
        self.reason = reason

    def __reduce__(self) -> tuple[object, ...]:
        return ForkError, (self.reason,)


@dataclass(frozen=True)
class RunningState:
    """A replay must arrive at these processes, and print these lines on its way."""

    census: Census
    first_action: int
    """Nothing that began before this action still runs. It may be one past the last."""
    changed_files: frozenset[str]
    older_files: frozenset[str]
    """These have not changed since before that action."""
    lines: frozenset[str]
    """What the terminal has printed since then."""
    idle_seconds: float
    """Since the last action."""


@dataclass(frozen=True)
class Snapshot:
    """This holds all that a new episode needs to go on from one moment. It can be pickled."""

    task_id: str
    task_digest: str = field(repr=False)
    image: str = field(repr=False)
    began: float = field(repr=False)
    taken: float = field(repr=False)
    """By the wall clock, like `began`."""
    progress: Progress = field(repr=False)
    instruction: str = field(repr=False)
    observation: Observation = field(repr=False)
    stop_reason: StopReason | None = field(repr=False)
    actions: tuple[RecordedAction, ...] = field(repr=False)
    quiet_point: QuietPoint | None = field(repr=False)
    shell: ShellState | None = field(repr=False)
    """None if the shell has ended, or is not at its prompt."""
    running: RunningState | None = field(repr=False)
    """None if the files and the shell are the whole state."""
    files: ChangedFiles | None = field(default=None, repr=False)
    """None only within a fork, while they may yet be shared."""
    entrypoint_files: frozenset[str] = field(default=frozenset(), repr=False)
    """Those of `files` that the task's entrypoint made, and nothing has changed since."""
