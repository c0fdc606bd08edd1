"""Fields give typed access to a file's settings, with messages that name the file and the key.

A wrong value is noted and read as absent, so one pass finds every problem. This is not pydantic
because importing that takes several times longer than loading a task.
"""

import json
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from terminalbench.core.errors import UsageError, suggest
from terminalbench.tasks.reading import Reading
from terminalbench.tasks.task import Feature

Choice = TypeVar("Choice", bound=str)

_TRUE = {"true", "yes", "on", "y", "t", "1"}
_FALSE = {"false", "no", "off", "n", "f", "0"}


def quote(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= 120 else text[:117] + "..."


class Field:
    """A field is one value of a file, which may be absent. Index it to reach those below it."""

    def __init__(
        self,
        reading: Reading,
        file: Path,
        raw: object,
        name: str = "",
        expand: Callable[[str], str] | None = None,
    ) -> None:
        self.reading = reading
        self.file = file
        self.raw = raw
        """As written. Only this may be shown: an expanded value may hold a secret."""
        self.name = name
        self._expand = expand
        self._children: dict[str, Field] = {}

    @property
    def present(self) -> bool:
        return self.raw is not None

    def __getitem__(self, key: str) -> "Field":
        if key not in self._children:
            name = f"{self.name}.{key}" if self.name else key
            self._children[key] = self._below(self._mapping().get(key), name)
        return self._children[key]

    def items(self) -> list[tuple[str, "Field"]]:
        return [(key, self[key]) for key in self._mapping()]

    def elements(self) -> list["Field"]:
        if isinstance(self.raw, list):
            return [self._below(raw, f"{self.name}[{i}]") for i, raw in enumerate(self.raw)]
        if self.present:
            self.expected("a list")
        return []

    def one_or_more(self) -> list["Field"]:
        return self.elements() if isinstance(self.raw, list) or not self.present else [self]

    def required(self) -> "Field":
        if not self.present:
            self.problem("is missing. Add it.")
        elif isinstance(self.raw, str) and not self.raw.strip():
            self.problem("is empty. Fill it in.")
        return self

    def text(self) -> str | None:
        if not isinstance(self.raw, str):
            if self.present:
                self.expected("text in quotes")
            return None
        if "\0" in self.raw:
            self.problem("holds a NUL character. Remove it.")
            return None
        try:
            return self._expand(self.raw) if self._expand else self.raw
        except ValueError as error:
            self.problem(str(error))
            return None

    def scalar(self) -> str | None:
        """Text, or a number or a flag as text."""
        return json.dumps(self.raw) if isinstance(self.raw, int | float) else self.text()

    def texts(self) -> tuple[str, ...]:
        return tuple(text for item in self.elements() if (text := item.scalar()) is not None)

    def number(self, *, minimum: float = -math.inf) -> float | None:
        if not self.present:
            return None
        try:
            value = float(self.scalar() or "") if isinstance(self.raw, str | int | float) else None
        except ValueError:
            value = None
        if value is not None and math.isfinite(value) and value >= minimum:
            return value
        self.expected("a number" if minimum == -math.inf else f"a number, {minimum:g} or more")
        return None

    def positive(self) -> float | None:
        if (value := self.number()) is None or value > 0:
            return value
        self.expected("a number above 0")
        return None

    def integer(self, *, minimum: int = 0) -> int | None:
        if (value := self.number(minimum=minimum)) is None:
            return None
        if not value.is_integer():
            self.expected("a whole number")
        return int(value)

    def flag(self) -> bool | None:
        if not self.present:
            return None
        word = (self.scalar() or "").lower() if isinstance(self.raw, str | int) else ""
        if word in _TRUE or word in _FALSE:
            return word in _TRUE
        self.expected("true or false")
        return None

    def choice(self, choices: Sequence[Choice]) -> Choice | None:
        text = self.text()
        for choice in choices:
            if choice == text:
                return choice
        if text is not None:
            self.expected(f"one of {', '.join(choices)}", suggest(str(self.raw).lower(), choices))
        return None

    def finish(self, *unused: str, strict: bool = False) -> None:
        """Report the keys that nobody asked for, apart from those known and `unused`."""
        known = [*self._children, *unused]
        absent = [key for key in known if key not in self._mapping()]
        for key in self._mapping():
            if key not in known:
                field = self._below(None, f"{self.name}.{key}" if self.name else key)
                hint = suggest(key, absent)
                if strict:
                    field.problem(f"is not a known key.{hint or ' Remove it.'}")
                else:
                    field.warn(f"is not a known key, and has no effect.{hint}")

    def expected(self, what: str, hint: str = "") -> None:
        self.problem(f"is {quote(self.raw)}. Make it {what}.{hint}")

    def problem(self, message: str) -> None:
        self.reading.problems.append(self._located(message))

    def error(self, message: str) -> UsageError:
        """Make the error to raise when the rest of the task cannot be read."""
        return UsageError(self._located(message))

    def warn(self, message: str) -> None:
        self.reading.warn(self._located(message))

    def need(self, feature: Feature, shown: object = None) -> None:
        setting = f"{self.name} = {quote(self.raw if shown is None else shown)}"
        self.reading.need(feature, f"{self.file.name}: {setting}")

    def _located(self, message: str) -> str:
        name = self.name if self.name.isprintable() else quote(self.name)
        return f"{self.file}: {name or 'the file'} {message}"

    def _below(self, raw: object, name: str) -> "Field":
        return Field(self.reading, self.file, raw, name, self._expand)

    def _mapping(self) -> dict[str, object]:
        if isinstance(self.raw, dict):
            return self.raw
        if self.present:
            self.expected("a table of keys and values")
        return {}


def settings(
    reading: Reading, file: Path, document: object, expand: Callable[[str], str] | None = None
) -> Field:
    """The top of a file that must hold keys and values. Its content enters the digest."""
    field = Field(reading, file, document, expand=expand)
    if document is None:
        raise field.error("is empty. Fill it in.")
    if not isinstance(document, dict):
        raise field.error(f"holds {quote(document)}. Make it a table of keys and values.")
    reading.record("settings", document)
    return field
