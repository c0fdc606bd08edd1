"""These functions validate a report of either kind, load one, and gate a pair."""

import os
from collections.abc import Sequence

from terminalbench.core.json_type import Json
from terminalbench.reports.agent import gate as agent_gate
from terminalbench.reports.agent import rules as agent_rules
from terminalbench.reports.decision import Decision, Reason, mismatch
from terminalbench.reports.diagnostics import Diagnostic, Findings, InvalidReport
from terminalbench.reports.emulator import gate as emulator_gate
from terminalbench.reports.emulator import rules as emulator_rules
from terminalbench.reports.envelope import AGENT_SCHEMA
from terminalbench.reports.reading import locate, read_json


def is_agent_report(report: object) -> bool:
    return isinstance(report, dict) and report.get("$schema") == AGENT_SCHEMA


def validate(report: object) -> list[Diagnostic]:
    """List a report's diagnostics. The first decides the exit code, and none means it conforms."""
    found = Findings()
    (agent_rules if is_agent_report(report) else emulator_rules).check_report(found, report)
    return found.diagnostics()


def load_report(path: str | os.PathLike[str]) -> Json:
    """Read a report, or the one in a run's folder. Raises InvalidReport unless it conforms."""
    file = locate(path)
    report: Json = read_json(file)
    if diagnostics := validate(report):
        raise InvalidReport(file, diagnostics)
    return report


def gate(first: Json, second: Json, vary: Sequence[str] = ()) -> Decision:
    """Decide whether two conformant reports may be compared. `vary` is for those of agents."""
    if first["$schema"] != second["$schema"]:
        finding = mismatch("$schema", first["$schema"], second["$schema"])
        fix = "Compare agents with agents, and emulators with emulators."
        return Decision([Reason("TBC-SCHEMA-MISMATCH", "/$schema", finding, fix)])
    if is_agent_report(first):
        return Decision(list(agent_gate.reasons_against(first, second, vary)))
    return Decision(list(emulator_gate.reasons_against(first, second)))
