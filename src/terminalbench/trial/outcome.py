"""These types say how a trial ended.

Three facts stay apart: why the agent stopped, what the verifier said, and who failed, if anyone.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum

from terminalbench.core.errors import Party

INEXACT_REPLAY = "inexact-replay"
"""The kind of flag of a retry that went on from another state than the stored one."""


class StopReason(StrEnum):
    """This says why the agent stopped working. The tests run after each of them."""

    COMPLETED = "completed"
    TIMEOUT = "timeout"
    MAX_TURNS = "max_turns"
    MAX_COST = "max_cost"
    CONTEXT_LIMIT = "context_limit"
    REFUSED = "refused"
    SHELL_EXITED = "shell_exited"
    ERROR = "error"


class BudgetSpent(Exception):
    """The agent's time or money is used up. That is an ending, and the work is still graded."""

    def __init__(self, reason: StopReason) -> None:
        super().__init__(reason.value)
        self.reason = reason


@dataclass(frozen=True)
class Consequence:
    """This is what a fault of one party means for the attempt."""

    fails: bool
    """Counts as a failed attempt. Otherwise the attempt has no verdict."""
    retried: bool
    """Tried again at once, with back-off."""
    resumed: bool
    """Tried again by `tbench resume`."""


# After a verifier's fault the agent is not paid for twice: `regrade` can use its work.
CONSEQUENCES = {
    Party.AGENT: Consequence(fails=True, retried=False, resumed=False),
    Party.VERIFIER: Consequence(fails=False, retried=False, resumed=False),
    Party.TASK: Consequence(fails=False, retried=False, resumed=True),
    Party.HARNESS: Consequence(fails=False, retried=False, resumed=True),
    Party.SANDBOX: Consequence(fails=False, retried=True, resumed=True),
    Party.MODEL: Consequence(fails=False, retried=True, resumed=True),
}


@dataclass(frozen=True)
class Blame:
    """This is a fault as a record keeps it."""

    party: Party
    message: str
    stops_run: bool = False


@dataclass(frozen=True)
class Flag:
    """This marks something that a person should look at before trusting the reward."""

    kind: str
    message: str
    path: str | None = None


def flag_kinds(flags: Iterable[Flag]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(flag.kind for flag in flags))


@dataclass(frozen=True)
class StepVerdict:
    """This is what one run of the tests said."""

    reward: float | None
    """None when nothing was measured."""
    rewards: dict[str, float] = field(default_factory=dict)
    reason: str | None = None
    tests: dict[str, str] = field(default_factory=dict)
    exit_code: int | None = None
    timed_out: bool = False
    output: str = ""
    fault: Blame | None = None


@dataclass(frozen=True)
class StepResult:
    """This is how one step of a task ended."""

    name: str | None
    stop_reason: StopReason
    verdict: StepVerdict
