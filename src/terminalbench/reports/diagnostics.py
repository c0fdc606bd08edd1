"""The validator collects its diagnostics here, and they decide its exit code."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from terminalbench.core.json_type import Json
from terminalbench.reports.values import is_number, shorten

MAX_DIAGNOSTICS = 100

_EXIT_CODES = {
    "TBV-IO-JSON": 3,
    "TBV-IO-DUPLICATE": 3,
    "TBV-WIRE-MAJOR": 5,
    "TBV-PROFILE-UNSUPPORTED": 6,
    "TBV-PROFILE-VERSION": 6,
}
_PRECEDENCE = (3, 5, 6, 4)


class Diagnostic(NamedTuple):
    """A diagnostic describes one broken rule at one place in a report."""

    rule_id: str
    pointer: str
    expected: object
    actual: object
    remediation: str

    @property
    def exit_code(self) -> int:
        return _EXIT_CODES.get(self.rule_id, 4)


class InvalidReport(Exception):
    """A report is unreadable or does not conform. The first diagnostic decides the exit code."""

    def __init__(self, source: str, diagnostics: Sequence[Diagnostic]) -> None:
        first = diagnostics[0]
        super().__init__(f"{source}: {first.rule_id} at {first.pointer!r}. {first.remediation}")
        self.source = source
        self.diagnostics = diagnostics
        self.exit_code = first.exit_code


class Constraint(NamedTuple):
    """A constraint tests a value, and describes the values that it allows."""

    accepts: Callable[[object], bool]
    description: str


def one_of(*choices: str) -> Constraint:
    return Constraint(lambda value: value in choices, "one of " + ", ".join(choices))


def child(pointer: str, name: str) -> str:
    return f"{pointer}/{name.replace('~', '~0').replace('/', '~1')}"


def bounded(value: object) -> object:
    if isinstance(value, dict | list):
        return f"<{type(value).__name__}>"
    if value is None or isinstance(value, bool) or (is_number(value) and len(str(value)) <= 80):
        return value
    return shorten(str(value))


class Findings:
    """Findings collect the diagnostics of one report, in order of their exit codes' precedence."""

    def __init__(self) -> None:
        # Kept apart, so that a flood of small faults cannot hide the one that sets the exit code.
        self._by_exit_code: dict[int, list[Diagnostic]] = {code: [] for code in _PRECEDENCE}

    def __bool__(self) -> bool:
        return any(self._by_exit_code.values())

    def diagnostics(self) -> list[Diagnostic]:
        return [each for kept in self._by_exit_code.values() for each in kept][:MAX_DIAGNOSTICS]

    def add(self, rule: str, pointer: str, expected: object, actual: object, fix: str) -> None:
        kept = self._by_exit_code[_EXIT_CODES.get(rule, 4)]
        if len(kept) < MAX_DIAGNOSTICS:
            kept.append(Diagnostic(rule, pointer, expected, bounded(actual), fix))

    def expect(
        self, rule: str, pointer: str, value: object, constraint: Constraint, fix: str = ""
    ) -> bool:
        if constraint.accepts(value):
            return True
        self.add(
            rule,
            pointer,
            constraint.description,
            value,
            fix or f"Write {constraint.description} here.",
        )
        return False

    def members(
        self, pointer: str, value: object, required: Collection[str], optional: Collection[str] = ()
    ) -> Json | None:
        """Check a core object, which admits no other members. None if it is no object at all."""
        if not isinstance(value, dict):
            self.add("TBV-STRUCT-TYPE", pointer, "an object", value, "Write a JSON object here.")
            return None
        for name in required:
            if name not in value:
                fix = f"Add the member {name}."
                self.add("TBV-STRUCT-REQUIRED", child(pointer, name), "present", "missing", fix)
        for name in value:
            if name not in required and name not in optional:
                fix = "Remove this member, or move it under /extensions."
                self.add("TBV-STRUCT-UNKNOWN", child(pointer, name), "absent", value[name], fix)
        return value
