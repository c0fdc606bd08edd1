"""Scales, with ticks at round numbers."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from terminalbench.reports.numbers import number


class Axis(NamedTuple):
    low: float
    high: float
    ticks: Sequence[tuple[float, str]]
    origin: float = 0
    """Where bars start, and the line that is drawn stronger."""
    is_logarithmic: bool = False

    def place(self, value: float) -> float:
        """From 0 to 100."""
        scale = math.log if self.is_logarithmic else float
        low, high = scale(self.low), scale(self.high)
        return round(min(1, max(0, (scale(value) - low) / (high - low))) * 100, 2)


SHARES = Axis(0, 1, [(quarter / 4, f"{quarter * 25}%") for quarter in range(5)])


def linear_axis(top: float, show: Callable[[float], str]) -> Axis:
    """From zero, so that lengths are to scale."""
    step = _round_up(top / 4) if top > 1e-300 else 1
    steps = max(1, math.ceil(top / step))
    return Axis(0, steps * step, [(n * step, show(n * step)) for n in range(steps + 1)])


def counting_axis(top: int) -> Axis:
    return linear_axis(max(top, 4), number)


def difference_axis(shares: Sequence[float]) -> Axis:
    """In points, as far to one side of zero as to the other."""
    step = _round_up(max(0.01, *map(abs, shares)) / 2)
    ticks = [(n * step, f"{n * step * 100:+g}" if n else "0") for n in range(-2, 3)]
    return Axis(-2 * step, 2 * step, ticks)


def ratio_axis(ratios: Sequence[float]) -> Axis:
    """Logarithmic, so that twice as good is as far as half as good."""
    widest = min(1e100, max([1.0, *(max(ratio, 1 / ratio) for ratio in ratios)]))
    step = next((s for s in (1.1, 1.25, 1.5) if widest <= s * s), None) or _round_up(widest**0.5)
    times = f"{step:g}\N{MULTIPLICATION SIGN}"
    ticks = [(1 / step, f"{times} worse"), (1, "equal"), (step, f"{times} better")]
    return Axis(step**-2, step**2, ticks, origin=1, is_logarithmic=True)


def spending_axis(amounts: Sequence[float], show: Callable[[float], str]) -> Axis:
    """Logarithmic if they lie so far apart that the cheap ones would merge."""
    least, most = min(amounts), max(amounts)
    if not (least > 0 and 20 < most / least < 1e6):
        return linear_axis(most * 1.05, show)
    powers = range(math.floor(math.log10(least)), math.ceil(math.log10(most)) + 1)
    ticks = [(10.0**power, show(10.0**power)) for power in powers]
    return Axis(ticks[0][0], ticks[-1][0], ticks, ticks[0][0], is_logarithmic=True)


def _round_up(value: float) -> float:
    power = 10.0 ** math.floor(math.log10(value))
    return next(factor * power for factor in (1, 2, 3, 5, 10) if factor * power >= value * 0.999999)
