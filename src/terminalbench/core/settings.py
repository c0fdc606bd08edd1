"""A setting is declared once, as a field of a dataclass. Its flag, key and control follow."""

import json
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from enum import Enum, auto
from typing import Any

from terminalbench.core.errors import UsageError

Check = Callable[[Any], Any]
"""Takes a flag's text or a config file's value. Raises ValueError with what was expected."""


class Effect(Enum):
    """This says what a setting can do to a score. Only `NONE` may change when a run is resumed."""

    NONE = auto()
    PLAN = auto()
    """It decides which trials there are, where they are kept, or whether they may run."""
    SELECTION = auto()
    """It chooses among the dataset's tasks."""
    SUBJECT = auto()
    """It belongs to the agent or the model, which are what is measured."""
    CONDITION = auto()
    """It can change a score, and each trial records what came of it."""
    OVERRIDE = auto()
    """It can change a score. The report lists it, and runs that differ in it are not comparable."""


@dataclass(frozen=True)
class Setting:
    """This describes one setting to the command line, config files, the library and reports."""

    default: Any
    check: Check
    usage: str
    """Its group in `--help`, then its flags, then a name for its value if it takes one."""
    help: str
    effect: Effect
    choices: Sequence[str] = ()
    neutral: Any = None
    """A value other than the default that changes nothing."""
    is_secret: bool = False
    short_for: str | None = None
    """The setting, a JSON object, of which this one is a key."""

    @property
    def group(self) -> str:
        return self.usage.split()[0]

    @property
    def flags(self) -> list[str]:
        return [word for word in self.usage.split() if word.startswith("-")]

    @property
    def metavar(self) -> str | None:
        return next((word for word in self.usage.split()[1:] if not word.startswith("-")), None)

    def is_changed(self, value: object) -> bool:
        return value not in (None, [], self.default, self.neutral)

    def checked(self, value: object, where: str) -> Any:
        """`where` is the flag, or the file and key, for the message."""
        is_secret = self.is_secret or self.check is assignments
        return checked_value(self._check_with_choices, value, where, is_secret=is_secret)

    def _check_with_choices(self, value: object) -> Any:
        if self.choices and value not in self.choices:
            raise ValueError(f"one of {', '.join(self.choices)}")
        return self.check(value)


def checked_value(check: Check, value: object, where: str, *, is_secret: bool = False) -> Any:
    """This raises `UsageError` if `check` refuses the value. A secret is not quoted in that."""
    try:
        return check(value)
    except ValueError as error:
        shown = "that" if is_secret else repr(value)[:200]
        raise UsageError(f"{where}: must be {error}, not {shown}.") from None


def setting(default: Any, check: Check, usage: str, help: str, effect: Effect, **more: Any) -> Any:
    """Declare a field. One whose default is a tuple or a dict may be given several times."""
    about = {"setting": Setting(default, check, usage, help, effect, **more)}
    if default == {}:
        return field(default_factory=dict, metadata=about, kw_only=True)
    return field(default=default, metadata=about, kw_only=True)


def settings_of(kind: type) -> dict[str, Setting]:
    return {one.name: one.metadata["setting"] for one in fields(kind) if one.metadata}


def text(value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int) or not str(value).strip():
        raise ValueError("text")
    return str(value)


def texts(value: Any) -> tuple[str, ...]:
    return tuple(map(text, value if isinstance(value, list | tuple) else [value]))


def variable_names(value: Any) -> tuple[str, ...]:
    if not all(re.fullmatch(r"[^=\s\0]+", name) for name in texts(value)):
        raise ValueError("a variable's name, with no value")
    return texts(value)


def assignments(value: Any) -> dict[str, str]:
    """Variables, from KEY=VALUE, a list of such or a table. Declare it with the default `{}`."""
    pairs: list[Sequence[Any]]
    if isinstance(value, Mapping):
        pairs = list(value.items())
    else:
        pairs = [[part.strip() for part in each.split("=", 1)] for each in texts(value)]
    variables = {}
    for name, *given in pairs:
        if not (given and re.fullmatch(r"[^=\s\0]+", str(name))):
            raise ValueError("KEY=VALUE")
        written = json.dumps(given[0]) if isinstance(given[0], int | float) else given[0]
        if not isinstance(written, str) or "\0" in written:
            raise ValueError("KEY=VALUE, with text as the value")
        variables[str(name)] = written
    return variables


def switch(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError("true or false")
    return value


def number(expected: str, accepts: Callable[[float], bool], kind: type = float) -> Check:
    def check(value: Any) -> Any:
        try:
            parsed = math.nan if isinstance(value, bool) else float(value)
        except (TypeError, ValueError, OverflowError):
            parsed = math.nan
        if not (math.isfinite(parsed) and accepts(parsed) and kind(parsed) == parsed):
            raise ValueError(expected)
        return kind(parsed)

    return check


def json_object(value: Any) -> dict[str, Any]:
    example = """a JSON object, such as '{"name": 1}'"""
    try:
        parsed = json.loads(value) if isinstance(value, str) else value
        json.dumps(parsed, allow_nan=False)
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"{example} ({error})") from None
    if not isinstance(parsed, dict):
        raise ValueError(example)
    return parsed


def folder_name(value: Any) -> str:
    name = text(value)
    if "/" in name or name in (".", "..") or not name.isprintable() or len(os.fsencode(name)) > 200:
        raise ValueError("the name of one folder")
    return name


positive = number("a number above 0", lambda n: n > 0)
fraction = number("a fraction from 0 to 1", lambda n: 0 <= n <= 1)
count = number("a whole number from 1 to 100000", lambda n: 1 <= n <= 100_000, int)
whole = number("a whole number, 0 or more", lambda n: n >= 0, int)
