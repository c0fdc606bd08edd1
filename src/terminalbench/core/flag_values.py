"""These functions read a flag's value, for argparse's `type`."""

import argparse
import math
from collections.abc import Callable


def names(text: str) -> list[str]:
    found = [name.strip() for name in text.split(",") if name.strip()]
    if not found or not text.isprintable():
        raise argparse.ArgumentTypeError("must be names, separated by commas")
    return found


def whole(low: int, high: int = 10_000) -> Callable[[str], int]:
    def read(text: str) -> int:
        if not (text.isascii() and text.isdigit() and len(text) < 9 and low <= int(text) <= high):
            raise argparse.ArgumentTypeError(f"must be a whole number from {low} to {high}")
        return int(text)

    return read


def amount(low: float, high: float, unit: str = "s") -> Callable[[str], float]:
    def read(text: str) -> float:
        try:
            value = float(text.strip().removesuffix(unit))
        except ValueError:
            value = math.nan
        if not low <= value <= high:
            raise argparse.ArgumentTypeError(f"must be a number from {low:g} to {high:g}")
        return value

    return read


percentage = amount(0, 1000, "%")
