"""This module estimates accuracy, and differences in it, from pass counts.

The task is the unit, since attempts at one task are not independent. Every interval is a 95% one.
docs/comparing.md has the methods and their measured coverage. The two quantile functions are
written here because loading SciPy takes half a second.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

Tally = tuple[int, int]
"""A task's passes, and its attempts that have a verdict (at least one)."""
Interval = tuple[float, float]

_Z_975 = 1.959963984540054
_Z_80 = 0.8416212335729143


def standard_error(tallies: Sequence[Tally]) -> float | None:
    """Return the standard error of the accuracy, clustered by task."""
    if (tasks := len(tallies)) < 2:
        return None
    return math.sqrt(_scatter(tallies) * tasks / (tasks - 1)) / _pooled(tallies)[1]


def interval_across_tasks(tallies: Sequence[Tally]) -> Interval:
    """Bound the accuracy on other tasks like these, by Clopper-Pearson at the effective size."""
    passes, attempts = _pooled(tallies)
    rate, tasks = passes / attempts, len(tallies)
    # How far the tasks differ, from 1 (each always passes or always fails) down to 0. Two
    # imagined tasks of the first kind keep a few that happen to agree from looking certain.
    squares = sum(n * n for _, n in tallies)
    seen = _scatter(tallies) / (rate * (1 - rate) * squares) if 0 < rate < 1 else 1
    spread = ((tasks - 1) * seen + 2) / (tasks + 1)
    return _clopper_pearson(rate, min(attempts, attempts**2 / (squares * spread)))


def interval_across_reruns(tallies: Sequence[Tally]) -> Interval | None:
    """Bound the long-run accuracy on these very tasks. None unless some task was repeated."""
    passes, attempts = _pooled(tallies)
    if attempts == len(tallies):
        return None
    rate = passes / attempts
    variance = math.fsum(c * (n - c) / (n - 1) if n > 1 else 0.25 for c, n in tallies)
    # The added term allows for flips too rare to have been seen, as in the rule of three.
    reach = _Z_975 * math.sqrt(variance + _Z_975**2) / attempts
    # Unequal tasks never vary more than one coin does (Hoeffding, 1956).
    low, high = _clopper_pearson(rate, attempts)
    return max(low, rate - reach), min(high, rate + reach)


def pass_at_k(tallies: Sequence[Tally], k: int) -> float | None:
    """The chance that at least one of k attempts passes, over the tasks that have k."""
    never = pass_all_k([(n - c, n) for c, n in tallies], k)
    return None if never is None else 1 - never


def pass_all_k(tallies: Sequence[Tally], k: int) -> float | None:
    """pass^k: the chance that all of k attempts pass, over the tasks that have k."""
    alike = Counter(tally for tally in tallies if tally[1] >= k)
    chances = (count * math.comb(c, k) / math.comb(n, k) for (c, n), count in alike.items())
    return math.fsum(chances) / alike.total() if alike else None


class Difference(NamedTuple):
    """A difference is the mean change in pass rate between two runs, paired by task."""

    mean: float
    interval: Interval
    detectable: float | None
    """The smallest true gap that would show four times in five. None if no gap would."""

    @property
    def is_within_noise(self) -> bool:
        return self.interval[0] <= 0 <= self.interval[1]


def paired_difference(changes: Sequence[float]) -> Difference:
    """Estimate the difference between two runs from each task's change in pass rate."""
    tasks = len(changes)
    mean = math.fsum(changes) / tasks
    if tasks < 2:
        return Difference(mean, (-1, 1), None)
    variance = math.fsum((change - mean) ** 2 for change in changes) / tasks
    quantile = t_quantile(0.975, tasks - 1)

    def bounds(mean: float, variance: float) -> Interval:
        # With one imagined task flipped each way (Bonett and Price, 2012).
        centre = mean * tasks / (tasks + 2)
        square = ((variance + mean**2) * tasks + 2) / (tasks + 2)
        reach = quantile * math.sqrt((square - centre**2) / (tasks + 2))
        return max(-1, centre - reach), min(1, centre + reach)

    def shows(gap: float) -> bool:
        # A gap brings variance of its own, most of all when whole tasks flip.
        spread = max(variance, gap * (1 - gap))
        return bounds(gap, spread)[0] > _Z_80 * math.sqrt(spread * tasks) / (tasks + 2)

    detectable = next(filter(shows, (step / 1000 for step in range(1, 1001))), None)
    return Difference(mean, bounds(mean, variance), detectable)


def _pooled(tallies: Sequence[Tally]) -> Tally:
    return sum(c for c, _ in tallies), sum(n for _, n in tallies)


def _scatter(tallies: Sequence[Tally]) -> float:
    passes, attempts = _pooled(tallies)
    return math.fsum((c - n * passes / attempts) ** 2 for c, n in tallies)


def _clopper_pearson(rate: float, size: float) -> Interval:
    passes, failures = rate * size, (1 - rate) * size
    return (
        beta_quantile(0.025, passes, failures + 1) if passes else 0.0,
        beta_quantile(0.975, passes + 1, failures) if failures else 1.0,
    )


def beta_quantile(probability: float, a: float, b: float) -> float:
    low, high = 0.0, 1.0
    for _ in range(44):
        middle = (low + high) / 2
        low, high = (middle, high) if _beta_cdf(middle, a, b) < probability else (low, middle)
    return (low + high) / 2


def t_quantile(probability: float, freedom: int) -> float:
    """Return a quantile of Student's distribution, for a probability above one half."""
    share = beta_quantile(2 * probability - 1, 0.5, freedom / 2)
    return math.sqrt(freedom * share / (1 - share))


def _beta_cdf(x: float, a: float, b: float) -> float:
    """Use the continued fraction (DLMF 8.17.22), which converges fast on one side of the mean."""
    if x > (a + 1) / (a + b + 2):
        return 1 - _lower_tail(1 - x, b, a)
    return _lower_tail(x, a, b)


def _lower_tail(x: float, a: float, b: float) -> float:
    fraction, numerators, denominators = 1.0, 1.0, 0.0
    for index in range(1, 10_000):
        m = index // 2
        term = -(a + m) * (a + b + m) if index % 2 else m * (b - m)
        term *= x / ((a + index - 1) * (a + index))
        numerators = (1 + term / numerators) or 1e-300
        denominators = 1 / ((1 + term * denominators) or 1e-300)
        fraction *= numerators * denominators
        if abs(numerators * denominators - 1) < 1e-14:
            break
    log_beta = math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b)
    return math.exp(a * math.log(x) + b * math.log1p(-x) - log_beta) / (a * fraction)
