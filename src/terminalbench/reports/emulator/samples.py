"""The protocol defines these statistics of timed samples, so that any two programs agree."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from statistics import pstdev
from typing import NamedTuple

MAX_BOOTSTRAP_SAMPLES = 500


class SampleSummary(NamedTuple):
    """A summary holds a row's trials, in its unit and in their order, with the outliers apart."""

    samples: list[float]
    outliers: list[float]

    @property
    def median(self) -> float:
        return median(self.samples)

    @property
    def p95(self) -> float:
        """The 95th percentile covers all trials, since the outliers are the tail."""
        return max(percentile(self.samples + self.outliers, 95), self.median)

    @property
    def stddev(self) -> float:
        return pstdev(self.samples)


def summarise(
    trials: Sequence[float],
    *,
    drop_outliers: bool = True,
    convert: Callable[[float], float] = float,
) -> SampleSummary:
    """Filter `trials` as measured, then `convert` each to the row's unit, such as a rate."""
    kept = within_fences(trials) if drop_outliers else trials
    dropped = (Counter(trials) - Counter(kept)).elements()
    return SampleSummary([*map(convert, kept)], [*map(convert, dropped)])


def median(values: Iterable[float]) -> float:
    ordered = sorted(values)
    # Halved first: the sum of two of the protocol's largest numbers is no double.
    return ordered[(len(ordered) - 1) // 2] / 2 + ordered[len(ordered) // 2] / 2


def within_fences(values: Sequence[float]) -> list[float]:
    """Keep the values within 1.5 interquartile ranges of the quartiles."""
    if len(values) < 4:
        return list(values)
    ordered = sorted(values)
    low, high = (ordered[quarter * (len(values) + 1) // 4 - 1] for quarter in (1, 3))
    reach = 1.5 * (high - low)
    return [value for value in values if low - reach <= value <= high + reach]


def percentile(values: Sequence[float], percent: int) -> float:
    """Return the percentile by the nearest-rank method."""
    return sorted(values)[-(-percent * len(values) // 100) - 1]


def median_interval(samples: Sequence[float], resamples: int = 1000) -> tuple[float, float] | None:
    """The bootstrap 95% interval of the median. None for fewer than two samples."""
    count = len(samples)
    if count < 2:
        return None
    if count > MAX_BOOTSTRAP_SAMPLES:
        # The order statistics that the bootstrap tends to, without its million draws.
        ordered = sorted(samples)
        outside = math.floor((count - 1.96 * math.sqrt(count)) / 2)
        return ordered[outside], ordered[-1 - outside]
    medians = sorted(median(samples[i] for i in draw) for draw in _draws(count, resamples))
    outside = -(-resamples // 40)
    return medians[outside - 1], medians[resamples - outside - 1]


@lru_cache(maxsize=16)
def _draws(count: int, resamples: int) -> list[list[int]]:
    state, mask = 0x9E3779B97F4A7C15, 2**64 - 1

    def xorshift64_star() -> int:
        nonlocal state
        state ^= state >> 12
        state ^= (state << 25) & mask
        state ^= state >> 27
        return (state * 0x2545F4914F6CDD1D) & mask

    return [[xorshift64_star() % count for _ in range(count)] for _ in range(resamples)]


def mann_whitney(first: Sequence[float], second: Sequence[float]) -> float:
    """The two-sided p-value, by the normal approximation with tie and continuity corrections."""
    pairs, total = len(first) * len(second), len(first) + len(second)
    wins = sum((a > b) + (a == b) / 2 for a in first for b in second)
    ties = sum(count**3 - count for count in Counter([*first, *second]).values())
    variance = pairs / 12 * (total + 1 - ties / (total * (total - 1)))
    if variance <= 0:
        return 1.0
    return min(1.0, math.erfc((abs(wins - pairs / 2) - 0.5) / math.sqrt(2 * variance)))
