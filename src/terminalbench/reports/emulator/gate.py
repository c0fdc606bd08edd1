"""The gate decides whether two conformant emulator reports may be compared."""

from collections.abc import Iterator

from terminalbench.core.json_type import Json
from terminalbench.reports.decision import Reason, mismatch, one_sided, why_unknown
from terminalbench.reports.diagnostics import child
from terminalbench.reports.emulator.rows import rows_by_identity
from terminalbench.reports.emulator.rules import ENVIRONMENT, REFRESH, SYNC, facts_agree
from terminalbench.reports.profiles import profiles

_ALWAYS = ("os", "architecture", "machine_model", "power_source", "low_power_mode")
_CONTRACT = ("profile_id", "profile_version", "method_id", "method_version", "unit", "dimensions")
OVERRIDES = {
    "terminal": "TBENCH_TERMINAL_ID",
    "machine_model": "TBENCH_MACHINE_MODEL",
    "power_source": "TBENCH_POWER_SOURCE",
    "low_power_mode": "TBENCH_LOW_POWER_MODE",
    REFRESH: "TBENCH_DISPLAY_REFRESH_HZ",
}


def controls_for(rows: list[Json]) -> list[str]:
    used = (profiles()[row["measurement"]["profile_id"]] for row in rows)
    return sorted({*_ALWAYS, *(name for profile in used for name in profile.required_controls)})


def reasons_against(first: Json, second: Json) -> Iterator[Reason]:
    rows_a, rows_b = rows_by_identity(first), rows_by_identity(second)
    if rows_a.keys() != rows_b.keys():
        finding = "The result rows differ. " + one_sided(set(rows_a), set(rows_b))
        fix = "Run the same scenarios and shells, or use `tbench compare --common-rows`."
        yield Reason("TBC-RESULT-SET", "/results", finding, fix)

    a, b = (report["run_context"]["environment"] for report in (first, second))
    if why := why_unknown("terminal", a["terminal"], b["terminal"]):
        yield Reason("TBC-SUBJECT-UNKNOWN", f"{ENVIRONMENT}/terminal", why, _supply("terminal"))

    paired = sorted(rows_a.keys() & rows_b.keys())
    for name in controls_for([rows[key] for key in paired for rows in (rows_a, rows_b)]):
        if why := why_unknown(name, a[name], b[name]):
            yield Reason("TBC-ENV-UNKNOWN", f"{ENVIRONMENT}/{name}", why, _supply(name))
        elif not facts_agree(name, a[name]["value"], b[name]["value"]):
            finding = mismatch(name, a[name]["value"], b[name]["value"])
            fix = f"Measure both with the same {name}."
            if name == SYNC:
                fix = "Leave out the render and scroll scenarios, which depend on it."
            yield Reason("TBC-ENV-MISMATCH", f"{ENVIRONMENT}/{name}", finding, fix)

    for key in paired:
        at = child("/results", key) + "/measurement"
        yield from _row_reasons(at, rows_a[key]["measurement"], rows_b[key]["measurement"])


def _row_reasons(at: str, a: Json, b: Json) -> Iterator[Reason]:
    for name in _CONTRACT:
        if a[name] != b[name]:
            finding = mismatch(name, a[name], b[name])
            fix = "Measure both with the same profile and back end."
            yield Reason("TBC-MEASUREMENT-MISMATCH", f"{at}/{name}", finding, fix)
    fix = "Run the same registered workload in both."
    if why := why_unknown("workload", a["workload"], b["workload"]):
        yield Reason("TBC-WORKLOAD-UNKNOWN", f"{at}/workload", why, fix)
    elif a["workload"] != b["workload"]:
        names = ("{id} {version}".format_map(side["workload"]) for side in (a, b))
        yield Reason("TBC-WORKLOAD-MISMATCH", f"{at}/workload", mismatch("workload", *names), fix)


def _supply(name: str) -> str:
    if name in OVERRIDES:
        return f"Set {OVERRIDES[name]} to the true value and run again."
    return "Run again where it can be discovered."
