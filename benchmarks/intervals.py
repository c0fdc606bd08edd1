"""This benchmark simulates runs, and counts how often each 95% interval holds the true value."""

import argparse
import itertools
import random
from collections.abc import Iterator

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=2000, help="for each row")
    runs = parser.parse_args().runs
    print(f"{'Pass rates':<16}{'Tasks':>6}{'k':>3}", *(f"{name:>18}" for name in INTERVALS))
    for (name, shape), (tasks, k) in itertools.product(POPULATIONS.items(), SIZES):
        found = coverage(shape, tasks, k, runs)
        cells = (f"{found[each]:18.1%}" if each in found else f"{'-':>18}" for each in INTERVALS)
        print(f"{name:<16}{tasks:>6}{k:>3}", *cells, flush=True)


if __name__ == "__main__":
    main()
