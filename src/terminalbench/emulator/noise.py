"""This module estimates how precise a median is, and how busy the machine is with other work."""

import time
from collections.abc import Sequence
from statistics import median

import psutil

from terminalbench.reports.emulator.samples import median_interval, within_fences

PRECISION = 0.05
"""How far a median's 95% interval may reach from it before the row counts as noisy."""

FEWEST_FOR_AN_INTERVAL = 5

_FEWEST_SAMPLES, _QUICK_RESAMPLES = 10, 150
_SHORTEST_REST = 0.1


def relative_margin(samples: Sequence[float], resamples: int = 1000) -> float | None:
    """Return half the width of the median's 95% interval, as a share of the median."""
    if len(samples) < FEWEST_FOR_AN_INTERVAL:
        return None
    interval, middle = median_interval(samples, resamples), median(samples)
    return (interval[1] - interval[0]) / 2 / middle if interval and middle else None


def is_precise(trials: Sequence[float]) -> bool:
    """The protocol's rule for when `--runs auto` stops."""
    kept = within_fences(trials)
    return (
        len(kept) >= _FEWEST_SAMPLES and (relative_margin(kept, _QUICK_RESAMPLES) or 0) <= PRECISION
    )


class RestMeter:
    """The meter samples CPU use while the suite rests, which is other programs' work."""

    def __init__(self) -> None:
        self._seconds = self._weighted = 0.0

    @property
    def busy_percent(self) -> float | None:
        return round(self._weighted / self._seconds, 1) if self._seconds else None

    def rest(self, seconds: float) -> None:
        if not self._seconds:
            seconds = max(seconds, 2 * _SHORTEST_REST)
        half = seconds / 2
        time.sleep(half)  # The terminal may still be drawing our last output.
        if half < _SHORTEST_REST:  # Too few clock ticks to count.
            time.sleep(half)
            return
        self._weighted += psutil.cpu_percent(interval=half) * half
        self._seconds += half
