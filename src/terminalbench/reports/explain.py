"""This module puts the validator's and the gate's answers into words for a person."""

import json
from collections.abc import Iterable

from terminalbench.reports.decision import Decision, Reason, quote
from terminalbench.reports.diagnostics import InvalidReport
from terminalbench.reports.values import printable, shorten

_SHOWN = 10
_MEANINGS = {
    "COMPARABLE": "they measured the same thing under the same known controls",
    "NOT_COMPARABLE": "a known difference stands between them",
    "UNDETERMINED": "something decisive is unknown, and unknown never means the same",
}


def json_line(value: object) -> str:
    return json.dumps(value, sort_keys=True, separators=(",", ":"))


def explain_invalid(error: InvalidReport) -> str:
    lines = [f"{error.source} is not a conformant report (exit {error.exit_code})."]
    for rule_id, pointer, expected, actual, fix in error.diagnostics[:_SHOWN]:
        lines += [
            "",
            f"  {shorten(pointer, 200) or 'The file'}  [{rule_id}]",
            f"    expected: {expected if isinstance(expected, str) else quote(expected)}",
            f"    found:    {actual if actual and isinstance(actual, str) else quote(actual)}",
            f"    fix:      {fix}",
        ]
    if len(error.diagnostics) > _SHOWN:
        lines += ["", "  There are more; `tbench-validate validate` lists up to 100."]
    return _text(lines)


def explain_decision(decision: Decision, first: str, second: str) -> str:
    head = [f"{decision.status}: {_MEANINGS[decision.status]}.", f"  A: {first}", f"  B: {second}"]
    return explain_reasons(head, decision.reasons)


def explain_reasons(head: list[str], reasons: Iterable[Reason]) -> str:
    lines = list(head)
    for rule_id, pointer, finding, fix in sorted(reasons, key=lambda reason: reason.is_unknown):
        lines += ["", f"  {finding}", f"    at:  {pointer}  [{rule_id}]", f"    fix: {fix}"]
    return _text(lines)


def _text(lines: list[str]) -> str:
    return "\n".join(map(printable, lines))
