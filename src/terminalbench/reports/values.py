"""These functions test and make the protocol's values.

Parsed JSON is looser than the protocol: Python takes `true` for 1, and `1e309` for a number.
"""

from typing import TypeGuard

from terminalbench.core.json_type import Json


def is_text(value: object) -> TypeGuard[str]:
    return isinstance(value, str) and value != ""


def is_boolean(value: object) -> bool:
    return isinstance(value, bool)


def is_number(value: object) -> TypeGuard[float]:
    return (type(value) is float and abs(value) <= 1e308) or is_integer(value)


def is_integer(value: object) -> TypeGuard[int]:
    return type(value) is int and abs(value) <= _LARGEST


def is_amount(value: object) -> TypeGuard[float]:
    return is_number(value) and value >= 0


def is_positive(value: object) -> TypeGuard[float]:
    return is_number(value) and value > 0


def is_count(value: object) -> TypeGuard[int]:
    return is_integer(value) and value >= 0


_LARGEST = 10**308


def known(value: object) -> Json:
    return {"status": "known", "value": value}


def unknown(reason: str) -> Json:
    return {"status": "unknown", "reason": reason}


def fact(value: object, reason_if_none: str) -> Json:
    return unknown(reason_if_none) if value is None else known(value)


def is_known(candidate: object) -> TypeGuard[Json]:
    return isinstance(candidate, dict) and candidate.get("status") == "known"


def printable(text: str) -> str:
    """Escape text to one line that cannot control a terminal, reorder text or fail to encode."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in "\xa0\u3000" else ascii(c)[1:-1] for c in text)


def shorten(text: str, limit: int = 80) -> str:
    return text if len(text) <= limit else text[: limit - 3] + "..."
