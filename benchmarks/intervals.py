"""This benchmark simulates runs, and counts how often each 95% interval holds the true value.

With --paired, it sets the paired difference beside the t interval alone, which 0.1.0 used.
"""

import argparse
import itertools
import random
from collections.abc import Callable, Iterator

from terminalbench.reports.agent import estimates

# The Beta distribution of the tasks' pass rates. Real tasks are mostly always or never passed.
POPULATIONS = {
    "polarised, 50%": (0.3, 0.3),
    "polarised, 5%": (0.05, 0.95),
    "polarised, 98%": (0.98, 0.02),
    "alike, 30%": (6, 14),
}
SIZES = list(itertools.product((3, 10, 89), (1, 5)))
"""Tasks, and attempts at each."""
INTERVALS = ("across tasks", "across re-runs", "paired difference")

_GAIN = 0.2
"""The second agent passes this share of what the first one fails."""


def coverage(shape: tuple[float, float], tasks: int, k: int, runs: int) -> dict[str, float]:
    chance = random.Random(repr((shape, tasks, k)))
    mean = shape[0] / sum(shape)

    def passes(rate: float) -> int:
        return sum(chance.random() < rate for _ in range(k))

    def one_run() -> Iterator[tuple[str, estimates.Interval | None, float]]:
        rates = [chance.betavariate(*shape) for _ in range(tasks)]
        tallies = [(passes(rate), k) for rate in rates]
        yield INTERVALS[0], estimates.interval_across_tasks(tallies), mean
        yield INTERVALS[1], estimates.interval_across_reruns(tallies), sum(rates) / tasks
        better = (passes(rate + _GAIN * (1 - rate)) for rate in rates)
        changes = [(new - old) / k for new, (old, _) in zip(better, tallies, strict=True)]
        yield INTERVALS[2], estimates.paired_difference(changes).interval, _GAIN * (1 - mean)

    held: dict[str, int] = {}
    for _ in range(runs):
        for name, interval, truth in one_run():
            if interval:
                held[name] = held.get(name, 0) + (interval[0] <= truth <= interval[1])
    return {name: count / runs for name, count in held.items()}


Change = Callable[[float, random.Random], float]
"""Gives a task's mean score for the second agent, from that for the first."""

CHANGES: dict[str, tuple[tuple[float, float], Change]] = {
    "none": ((0.3, 0.3), lambda rate, chance: rate),
    "all 10% worse": ((0.3, 0.3), lambda rate, chance: 0.9 * rate),
    "all 30% worse": ((0.3, 0.3), lambda rate, chance: 0.7 * rate),
    "a fifth broken": ((0.3, 0.3), lambda rate, chance: rate * (chance.random() >= 0.2)),
    "steady, 10% worse": ((0.05, 0.05), lambda rate, chance: 0.9 * rate),
    # The hard case for a test of signs: many small falls, and as much won back by rare leaps.
    "falls and leaps": (
        (0.3, 0.3),
        lambda rate, chance: 1 if chance.random() < 0.05 else rate * 0.9 / 0.95,
    ),
}
KEPT = {"all 10% worse": 0.9, "all 30% worse": 0.7, "a fifth broken": 0.8, "steady, 10% worse": 0.9}
"""The share of the mean score of 50% that the second agent keeps, if not all of it."""
DESIGNS = [(tasks, k, 1) for tasks in (8, 25, 89) for k in (1, 3, 5)] + [(8, 1, 10), (25, 2, 10)]
"""Tasks, attempts at each, and the parts of an attempt's reward: 1 is pass or fail."""


def paired(
    change: str, tasks: int, k: int, parts: int, runs: int
) -> dict[str, tuple[float, float]]:
    """For each method, how often its interval holds the true difference, and excludes 0."""
    chance = random.Random(repr((change, tasks, k, parts)))
    (shape, changed), truth = CHANGES[change], (KEPT.get(change, 1) - 1) / 2

    def score(rate: float) -> float:
        return sum(chance.random() < rate for _ in range(k * parts)) / (k * parts)

    found: dict[str, list[estimates.Interval]] = {"now": [], "t alone": []}
    for _ in range(runs):
        rates = (chance.betavariate(*shape) for _ in range(tasks))
        changes = [score(changed(rate, chance)) - score(rate) for rate in rates]
        found["now"].append(estimates.paired_difference(changes).interval)
        found["t alone"].append(estimates.t_interval(changes))
    return {
        method: (
            sum(low <= truth <= high for low, high in intervals) / runs,
            sum(not low <= 0 <= high for low, high in intervals) / runs,
        )
        for method, intervals in found.items()
    }


def _print_paired(runs: int) -> None:
    print(f"{'':<33}{'Coverage':^18}{'Found':^18}")
    print(f"{'Change':<18}{'Tasks':>6}{'k':>3}{'Parts':>6}", *[f"{'now':>8} {'t alone':>8}"] * 2)
    for change, (tasks, k, parts) in itertools.product(CHANGES, DESIGNS):
        shares = zip(*paired(change, tasks, k, parts, runs).values(), strict=True)
        cells = (f"{share:8.1%}" for pair in shares for share in pair)
        print(f"{change:<18}{tasks:>6}{k:>3}{parts:>6}", *cells, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=2000, help="for each row")
    parser.add_argument("--paired", action="store_true", help="coverage and power of differences")
    args = parser.parse_args()
    if args.paired:
        _print_paired(args.runs)
        return
    print(f"{'Pass rates':<16}{'Tasks':>6}{'k':>3}", *(f"{name:>18}" for name in INTERVALS))
    for (name, shape), (tasks, k) in itertools.product(POPULATIONS.items(), SIZES):
        found = coverage(shape, tasks, k, args.runs)
        cells = (f"{found[each]:18.1%}" if each in found else f"{'-':>18}" for each in INTERVALS)
        print(f"{name:<16}{tasks:>6}{k:>3}", *cells, flush=True)


if __name__ == "__main__":
    main()
