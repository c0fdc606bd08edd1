"""A comparison validates the reports, gates every pair, and only then sets values side by side."""

import math
import os
from collections.abc import Sequence
from itertools import combinations

from terminalbench import __version__
from terminalbench.core.errors import UsageError
from terminalbench.core.json_type import Json
from terminalbench.reports.agent import varied
from terminalbench.reports.comparison import agents, emulators, sections, shared_tasks
from terminalbench.reports.comparison.entries import LabelledReport, find_baseline, labelled
from terminalbench.reports.comparison.threshold import DEFAULT_MIN_SHARED, Threshold
from terminalbench.reports.decision import Decision
from terminalbench.reports.diagnostics import InvalidReport
from terminalbench.reports.emulator.regression import DEFAULT_POINTS
from terminalbench.reports.explain import explain_decision, explain_invalid
from terminalbench.reports.reading import MAX_REPORTS
from terminalbench.reports.validation import gate, is_agent_report, load_report
from terminalbench.reports.values import printable

FORMAT = "terminalbench.comparison.v1"
REGRESSION = 9
"""A comparison that finds a regression exits with this code."""

_PAIRS_EXPLAINED = 3

Source = str | os.PathLike[str]


class NotComparable(Exception):
    """A report is not conformant, or a pair may not be compared. It carries no value."""

    def __init__(self, explanation: str, exit_code: int, answer: Json) -> None:
        super().__init__(explanation)
        self.exit_code = exit_code
        self.answer = {"format": FORMAT, **answer}


def compare(
    sources: Sequence[Source],
    *,
    labels: Sequence[str] | None = None,
    baseline: str | None = None,
    vary: Sequence[str] = (),
    common: bool = False,
    threshold: float | None = None,
    beyond_noise: bool = False,
    min_shared: float = DEFAULT_MIN_SHARED,
    threshold_points: float = DEFAULT_POINTS,
    latest: Sequence[Source] = (),
) -> Json:
    """Compare runs or reports as `tbench compare --format json` does, or raise NotComparable."""
    if isinstance(sources, str | os.PathLike):
        raise UsageError("Give the reports or run folders as one list.")
    paths = [os.fspath(source) for source in [*sources, *latest]]
    if not sources or not 2 <= len(paths) <= MAX_REPORTS:
        raise UsageError(f"Name from 2 to {MAX_REPORTS} reports or run folders, not {len(paths)}.")
    if not (0 <= min_shared <= 100 and 0 <= (threshold or 0) < math.inf):
        raise UsageError("--threshold must be 0 or more, and --min-shared from 0 to 100.")
    if beyond_noise and threshold is None:
        raise UsageError("--beyond-noise narrows what --threshold finds. Add --threshold 0.")
    entries = labelled(paths, [*map(_load, paths)], labels)
    base = find_baseline(entries, baseline)
    are_agents = {is_agent_report(entry.report) for entry in entries}
    if len(are_agents) > 1:
        _gate_every_pair(entries)  # It refuses them.
    if True in are_agents:
        if latest:
            raise UsageError("--latest is for emulators. To repeat an agent's trials, use --k.")
        keys = varied.checked_keys(
            [vary] if isinstance(vary, str) else vary, [entry.report for entry in entries]
        )
        rule = None if threshold is None else Threshold(threshold, beyond_noise, min_shared)
        found = _compare_agents(entries, base, keys, common, rule)
    else:
        if vary or beyond_noise:
            raise UsageError("--vary and --beyond-noise are for runs of agents.")
        entries, left_out = emulators.narrowed(entries) if common else (entries, None)
        _gate_every_pair(entries)
        found = {"left_out": left_out, **emulators.side_by_side(entries, base), "regressions": []}
        sides = [([base], [index]) for index in range(len(entries)) if index != base]
        if latest:
            sides = [([*range(len(sources))], [*range(len(sources), len(paths))])]
        if threshold is not None:
            found["regressions"] = emulators.regressions(
                entries, sides, threshold, threshold_points
            )
    head = {"format": FORMAT, "status": "COMPARABLE", "producer": f"terminalbench {__version__}"}
    return {**head, "baseline": base, **found, "threshold": threshold}


def _compare_agents(
    entries: list[LabelledReport],
    base: int,
    vary: Sequence[str],
    common: bool,
    rule: Threshold | None,
) -> Json:
    reasons = shared_tasks.left_out(entries, base, is_judged=bool(rule)) if common else {}
    listed = {
        "left_out": [*reasons] if common else None,
        "left_out_by_reason": shared_tasks.by_reason(reasons) if common else None,
    }
    baseline = entries[base]
    if any(task["id"] not in reasons for task in baseline.report["tasks"]):
        entries = (
            [shared_tasks.narrowed(entry, reasons) for entry in entries] if reasons else entries
        )
        _gate_every_pair(entries, vary, listed)
    elif not rule:  # With nothing left, the gate says what is wrong with the whole.
        _gate_every_pair(entries, vary, listed)
        listed = {"left_out": [], "left_out_by_reason": shared_tasks.by_reason({})}
    if rule and (doubts := [*rule.doubts(baseline.report, reasons)]):
        others = (entry.source for entry in entries[:base] + entries[base + 1 :])
        raise _refusal([(Decision(doubts), baseline.source, other) for other in others], listed)
    found = listed | agents.side_by_side(entries, base, vary)
    return found | {
        "beyond_noise": bool(rule and rule.beyond_noise),
        "regressions": rule.regressions(found) if rule else [],
    }


def _load(path: str) -> Json:
    try:
        return load_report(path)
    except InvalidReport as error:
        diagnostics = [diagnostic._asdict() for diagnostic in error.diagnostics]
        answer = {"status": "NOT_CONFORMANT", "source": error.source, "diagnostics": diagnostics}
        raise NotComparable(explain_invalid(error), error.exit_code, answer) from None


def _gate_every_pair(
    entries: Sequence[LabelledReport], vary: Sequence[str] = (), listed: Json | None = None
) -> None:
    # Every pair, since agreement within a tolerance does not carry over to a third report.
    pairs = (
        (gate(a.report, b.report, vary), a.source, b.source) for a, b in combinations(entries, 2)
    )
    if stopped := sorted((pair for pair in pairs if pair[0].reasons), key=lambda p: p[0].exit_code):
        raise _refusal(stopped, listed or {})


def _refusal(stopped: Sequence[tuple[Decision, str, str]], listed: Json) -> NotComparable:
    parts = [explain_decision(*pair) for pair in stopped[:_PAIRS_EXPLAINED]]
    if len(stopped) > _PAIRS_EXPLAINED:
        parts.append(f"{len(stopped)} pairs in all were stopped. --format json lists them.")
    if listed.get("left_out"):
        parts.append(printable(f"Left out. {sections.left_out_tasks(listed)}"))
    worst = stopped[0][0]
    pairs = [{"a": a, "b": b, **decision.to_json()} for decision, a, b in stopped]
    answer = {"status": worst.status, "pairs": pairs, **(listed if listed.get("left_out") else {})}
    return NotComparable("\n\n".join(parts), worst.exit_code, answer)
