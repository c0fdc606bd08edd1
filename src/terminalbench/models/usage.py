"""What model calls consumed."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Tokens:
    """One call's counts. Reads and writes of the cache are part of `prompt`."""

    prompt: int
    completion: int
    cache_read: int = 0
    cache_write: int = 0


@dataclass(frozen=True)
class Usage:
    """`Usage()` is no call at all, and the start of a sum."""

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
