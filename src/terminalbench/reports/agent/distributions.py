"""The two quantile functions that the intervals need, without the half second of loading SciPy."""

import math


def beta_quantile(probability: float, a: float, b: float) -> float:
    low, high = 0.0, 1.0
    for _ in range(44):
        middle = (low + high) / 2
        low, high = (middle, high) if _beta_cdf(middle, a, b) < probability else (low, middle)
    return (low + high) / 2


def t_quantile(probability: float, freedom: int) -> float:
    """Of Student's distribution, for a probability above one half."""
    share = beta_quantile(2 * probability - 1, 0.5, freedom / 2)
    return math.sqrt(freedom * share / (1 - share))


def _beta_cdf(x: float, a: float, b: float) -> float:
    """By its continued fraction (DLMF 8.17.22), which converges fast on one side of the mean."""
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
