"""This counts what model calls consume, and holds a run to its cost limit."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from terminalbench.core.errors import Fault, Party


@dataclass(frozen=True)
class Tokens:
    """These are one call's counts. Reads and writes of the cache are part of `prompt`."""

    prompt: int
    completion: int
    cache_read: int = 0
    cache_write: int = 0


@dataclass(frozen=True)
class Usage:
    """This sums tokens and cost over calls. `Usage()` is no call at all."""

    prompt_tokens: int = 0
    """Cached tokens included."""
    completion_tokens: int = 0
    """Reasoning tokens included."""
    cached_tokens: int = 0
    cost_usd: float | None = 0.0
    """None when any of the calls has no known price."""
    calls: int = 0
    estimated_cost_usd: float = field(default=0.0, compare=False)
    """What limits go by: the cost, with an estimate for each reply that had no counts."""

    def __add__(self, other: "Usage") -> "Usage":
        ours, theirs = self.cost_usd, other.cost_usd
        return Usage(
            self.prompt_tokens + other.prompt_tokens,
            self.completion_tokens + other.completion_tokens,
            self.cached_tokens + other.cached_tokens,
            None if ours is None or theirs is None else ours + theirs,
            self.calls + other.calls,
            self.estimated_cost_usd + other.estimated_cost_usd,
        )


class Meter:
    """This holds a whole run to its cost limit.

    A trial that it cuts off gets no verdict: grading it would blame the agent for our budget.
    """

    def __init__(self, limit: float | None = None) -> None:
        self.limit = limit
        self.spent = 0.0
        self.under_way: dict[object, float] = {}
        """What each reply that is still streaming has cost."""
        self.refresh: Callable[[], Awaitable[None]] | None = None
        """Where other processes share the limit, this waits to hear what they have spent."""

    @property
    def exhausted(self) -> str | None:
        """A message, once the limit is reached."""
        return self._complaint(self.spent)

    def check(self) -> None:
        if message := self._complaint(self.spent + sum(self.under_way.values())):
            raise Fault(Party.HARNESS, message, stops_run=True)

    def charge(self, cost: float) -> None:
        self.spent += cost

    def _complaint(self, spent: float) -> str | None:
        if self.limit is None or spent < self.limit:
            return None
        return f"The run has cost ${spent:.4g}, and --max-cost is {self.limit:g}."
