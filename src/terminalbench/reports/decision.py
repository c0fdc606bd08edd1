"""The gate answers with a decision, whose reasons say why two reports may not be compared."""

import json
from typing import NamedTuple

from terminalbench.core.errors import first_few
from terminalbench.core.json_type import Json
from terminalbench.reports.values import shorten

EXIT_CODES = {"COMPARABLE": 0, "NOT_COMPARABLE": 7, "UNDETERMINED": 8}


class Reason(NamedTuple):
    """A reason names a rule that is not met, the place, what was found and the fix."""

    rule_id: str
    pointer: str
    finding: str
    fix: str

    @property
    def is_unknown(self) -> bool:
        """This is true if something is missing, as opposed to known and wrong."""
        return self.rule_id.endswith("-UNKNOWN")


class Decision(NamedTuple):
    """A decision lists the reasons against. With none, the answer is yes."""

    reasons: list[Reason]

    @property
    def exit_code(self) -> int:
        return min((8 if reason.is_unknown else 7 for reason in self.reasons), default=0)

    @property
    def status(self) -> str:
        return next(name for name, code in EXIT_CODES.items() if code == self.exit_code)

    def to_json(self) -> Json:
        reasons = [
            {"detail": f"{finding} {fix}", "pointer": pointer, "rule_id": rule_id}
            for rule_id, pointer, finding, fix in self.reasons
        ]
        return {"reasons": reasons, "status": self.status}


def quote(value: object) -> str:
    return shorten(json.dumps(value, ensure_ascii=False, sort_keys=True), 160)


def mismatch(name: str, first: object, second: object) -> str:
    return f"{name} is {quote(first)} in A and {quote(second)} in B."


def why_unknown(name: str, first: Json, second: Json) -> str | None:
    """Say which of two facts is unknown and why, or return None if both are known."""
    reasons = [fact.get("reason") for fact in (first, second)]
    if reasons[0] and reasons[0] == reasons[1]:
        return f"{name} is unknown in both ({shorten(reasons[0], 160)})."
    sides = [
        f"{side} ({shorten(why, 160)})" for side, why in zip("AB", reasons, strict=True) if why
    ]
    return f"{name} is unknown in {' and in '.join(sides)}." if sides else None


def some(names: list[str], limit: int = 5) -> str:
    """This lists the first few names, each shortened, since a report may have any."""
    return first_few([*map(shorten, names)], limit)


def one_sided(first: set[str], second: set[str]) -> str:
    sides = (("A", first - second), ("B", second - first))
    return " ".join(f"Only {side} has {some(sorted(own))}." for side, own in sides if own)
