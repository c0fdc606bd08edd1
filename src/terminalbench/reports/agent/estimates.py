"""This module estimates accuracy, and differences in it, from pass counts.

The task is the unit, since attempts at one task are not independent. Every interval is a 95% one.
docs/comparing.md has the methods and their measured coverage. The two quantile functions are
written here because loading SciPy takes half a second.
"""

import math
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate
from operator import add
from typing import NamedTuple

Tally = tuple[int, int]
"""A task's passes, and its attempts that have a verdict (at least one)."""
Interval = tuple[float, float]

_Z_975 = 1.959963984540054
_Z_80 = 0.8416212335729143
_LEVEL = 0.05
_FEWEST_CHANGES = 6
"""Fewer changed tasks can never reach that level."""
_WEIGHT_STEPS = 60
_MAX_EXACT_WORK = 500_000
"""Past this, about a hundred tasks or more have changed, and the normal curve is close."""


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
    """A difference is the mean change in a score between two runs, paired by task."""

    mean: float
    interval: Interval
    """It holds 0 exactly when the p-value is over 0.05."""
    p_value: float
    detectable: float | None
    """The smallest true gap that would show four times in five. None if no gap would."""

    @property
    def is_within_noise(self) -> bool:
        return self.p_value > _LEVEL


def paired_difference(changes: Sequence[float]) -> Difference:
    """Estimate the difference between two runs from each task's change, from -1 to 1."""
    mean = math.fsum(changes) / len(changes)
    sign = -1 if mean < 0 else 1
    gains = [sign * change for change in changes]
    p_value, least = _sign_flip_test(gains)
    low, high = t_interval(gains)
    # The test settles on which side of 0 the nearer bound lies.
    low = max(low, least) if p_value <= _LEVEL else min(low, least)
    interval = (low, high) if sign > 0 else (-high, -low)
    return Difference(mean, interval, p_value, _detectable(changes))


def t_interval(changes: Sequence[float]) -> Interval:
    """Bound the mean change, with one imagined task flipped each way (Bonett and Price, 2012)."""
    if (tasks := len(changes)) < 2:
        return -1, 1
    centre = math.fsum(changes) / (tasks + 2)
    square = (math.fsum(change**2 for change in changes) + 2) / (tasks + 2)
    reach = t_quantile(0.975, tasks - 1) * math.sqrt((square - centre**2) / (tasks + 2))
    return max(-1, centre - reach), min(1, centre + reach)


def _sign_flip_test(gains: Sequence[float]) -> tuple[float, float]:
    """Give the two-sided p-value of a mean of 0 or more, and the part of it beyond chance.

    If the runs were alike, each change would as likely have had the other sign. With changes of
    one size, this is the exact sign test.
    """
    if not (moved := [gain for gain in gains if abs(gain) > 1e-9]):
        return 1, 0
    largest = max(map(abs, moved))
    # The test stays exact with any weights that ignore the signs, so they may be rounded.
    rounded = [max(1, round(abs(gain) / largest * _WEIGHT_STEPS)) for gain in moved]
    unit = math.gcd(*rounded)
    weights = [weight // unit for weight in rounded]
    against = sum(weight for weight, gain in zip(weights, moved, strict=True) if gain < 0)
    at_most, total = _chance_of_at_most(weights), sum(weights)
    by_chance = bisect_right(range(total // 2 + 1), _LEVEL / 2, key=at_most)
    # Halfway between the last sum that is within noise and the first that is not.
    beyond = 2 * (by_chance - 0.5 - against) / total * math.fsum(map(abs, moved))
    p_value = 2 * at_most(against) if 2 * against < total else 1
    return p_value, max(-len(gains), min(beyond, math.fsum(moved))) / len(gains)


def _chance_of_at_most(weights: Sequence[int]) -> Callable[[int], float]:
    """For a sum that takes each weight on the toss of a coin, up to half of their total."""
    total = sum(weights)
    if total * len(weights) > _MAX_EXACT_WORK:
        scale = math.hypot(*weights) / math.sqrt(2)
        return lambda most: math.erfc((total / 2 - most - 0.5) / scale) / 2
    ways = [1] + [0] * (total // 2)
    for weight in weights:
        ways[weight:] = map(add, ways[weight:], ways[:])
    cumulative = [*accumulate(ways)]
    return lambda most: cumulative[most] / (1 << len(weights))


def _detectable(changes: Sequence[float]) -> float | None:
    if (tasks := len(changes)) < _FEWEST_CHANGES:
        return None
    mean = math.fsum(changes) / tasks
    variance = math.fsum((change - mean) ** 2 for change in changes) / tasks

    def shows(step: int) -> bool:
        gap = step / 1000
        # A gap brings variance of its own, most of all when whole tasks flip.
        spread = min(max(variance, gap * (1 - gap)), 1 - gap**2)
        by_chance = _Z_975 * math.sqrt((spread + gap**2) * tasks) + 0.5
        return gap * tasks - by_chance > _Z_80 * math.sqrt(spread * tasks)

    return bisect_left(range(1001), True, key=shows) / 1000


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


@cache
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
