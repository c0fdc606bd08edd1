"""A comparison validates the reports, gates every pair, and only then sets values side by side."""

import os
from collections.abc import Sequence
from itertools import combinations

from terminalbench import __version__
from terminalbench.core.errors import UsageError
from terminalbench.reports.comparison import agents, emulators
from terminalbench.reports.comparison.entries import LabelledReport, find_baseline, labelled
from terminalbench.reports.diagnostics import InvalidReport
from terminalbench.reports.emulator.regression import DEFAULT_POINTS
from terminalbench.reports.explain import explain_decision, explain_invalid
from terminalbench.reports.reading import MAX_REPORTS
from terminalbench.reports.validation import gate, is_agent_report, load_report
from terminalbench.reports.values import Json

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
    common: bool = False,
    threshold: float | None = None,
    threshold_points: float = DEFAULT_POINTS,
    latest: Sequence[Source] = (),
) -> Json:
    """Compare reports. `latest` are further runs of an emulator, judged as one set against them."""
    paths = [os.fspath(source) for source in [*sources, *latest]]
    if not sources or not 2 <= len(paths) <= MAX_REPORTS:
        raise UsageError(f"Name from 2 to {MAX_REPORTS} reports or run folders, not {len(paths)}.")
    entries = labelled(paths, [*map(_load, paths)], labels)
    base = find_baseline(entries, baseline)
    are_agents = {is_agent_report(entry.report) for entry in entries}
    if latest and are_agents == {True}:
        raise UsageError("--latest is for emulators. To repeat an agent's trials, run it with --k.")
    kind = agents if True in are_agents else emulators
    left_out: list[str] = []
    if common and len(are_agents) == 1:
        entries, left_out = kind.narrowed(entries)
    _gate_every_pair(entries)

    comparison = {
        "format": FORMAT,
        "status": "COMPARABLE",
        "producer": f"terminalbench {__version__}",
        "baseline": base,
        "left_out": left_out if common else None,
        **kind.side_by_side(entries, base),
        "threshold": threshold,
        "regressions": [],
    }
    if threshold is not None and kind is agents:
        comparison["regressions"] = agents.regressions(comparison, threshold)
    elif threshold is not None:
        others = [index for index in range(len(entries)) if index != base]
        sides = [([base], [index]) for index in others]
        if latest:
            sides = [([*range(len(sources))], [*range(len(sources), len(paths))])]
        comparison["regressions"] = emulators.regressions(
            entries, sides, threshold, threshold_points
        )
    return comparison


def _load(path: str) -> Json:
    try:
        return load_report(path)
    except InvalidReport as error:
        diagnostics = [diagnostic._asdict() for diagnostic in error.diagnostics]
        answer = {"status": "NOT_CONFORMANT", "source": error.source, "diagnostics": diagnostics}
        raise NotComparable(explain_invalid(error), error.exit_code, answer) from None


def _gate_every_pair(entries: Sequence[LabelledReport]) -> None:
    # Every pair, since agreement within a tolerance does not carry over to a third report.
    pairs = ((gate(a.report, b.report), a.source, b.source) for a, b in combinations(entries, 2))
    stopped = sorted((pair for pair in pairs if pair[0].reasons), key=lambda p: p[0].exit_code)
    if not stopped:
        return
    parts = [explain_decision(*pair) for pair in stopped[:_PAIRS_EXPLAINED]]
    if len(stopped) > _PAIRS_EXPLAINED:
        parts.append(f"{len(stopped)} pairs in all were stopped. --format json lists them.")
    worst = stopped[0][0]
    listed = [{"a": a, "b": b, **decision.to_json()} for decision, a, b in stopped]
    raise NotComparable(
        "\n\n".join(parts), worst.exit_code, {"status": worst.status, "pairs": listed}
    )
