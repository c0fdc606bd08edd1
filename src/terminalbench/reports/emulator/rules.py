"""These rules check an emulator report: its environment, the `meta` that repeats it, its rows."""

import re

from terminalbench.core.json_type import Json
from terminalbench.reports.diagnostics import Constraint, Findings, one_of
from terminalbench.reports.envelope import (
    BOOLEAN,
    EMULATOR_SCHEMA,
    POSITIVE,
    TEXT,
    TIMESTAMP,
    check_contract,
    check_envelope,
    check_fact,
    check_status,
    find_profile,
)
from terminalbench.reports.profiles import CONTRACT_FIELDS, Profile
from terminalbench.reports.values import is_amount, is_count, is_known, is_number, is_text

ENVIRONMENT = "/run_context/environment"
REFRESH = "display_refresh_hz"
SYNC = "synchronized_output_supported"

FACTS = {
    "os": TEXT,
    "architecture": TEXT,
    "terminal": TEXT,
    "shell": TEXT,
    "machine_model": TEXT,
    "power_source": TEXT,
    "low_power_mode": BOOLEAN,
    REFRESH: POSITIVE,
    SYNC: TEXT,
}
_META_REQUIRED = dict.fromkeys(("timestamp", "os", "runner", "terminal", "shell", SYNC), TEXT)
_META_OPTIONAL = {
    **dict.fromkeys(
        ("frame_skip_risk_note", "power_source", "machine_model", "cpu", "gpu", "meta_notes"), TEXT
    ),
    "low_power_mode": BOOLEAN,
    REFRESH: POSITIVE,
}

_SYNC_STATES = one_of("supported", "unsupported", "no_reply")
IDENTITY = ("metric", "unit", "shell", "variant")
DIMENSIONS = ("shell", "backend", "variant")
_STATISTICS = ("median", "p95", "stddev")
_REQUIRED = (
    *("metric", "shell", "unit"),
    *_STATISTICS,
    *("runs", "outliers_removed", "backend", "measurement"),
)
_RUNS = Constraint(lambda value: is_count(value) and value >= 1, "an integer of 1 or more")
_NULL = Constraint(lambda value: value is None, "null")


def _named_or_other(*names: str) -> Constraint:
    pattern = "|".join((*names, "other:[a-z0-9][a-z0-9._-]*"))
    return Constraint(
        lambda value: isinstance(value, str) and bool(re.fullmatch(pattern, value)),
        f"one of {', '.join(names)}, or other:<lowercase name>",
    )


def is_trimmed_line(value: object) -> bool:
    return is_text(value) and value == value.strip() and not {"\r", "\n"} & set(value)


_SPELLINGS = {
    "os": (
        "TBV-CONTROL-OS",
        _named_or_other("darwin", "linux", "freebsd", "openbsd", "netbsd", "windows"),
    ),
    "architecture": ("TBV-CONTROL-ARCH", _named_or_other("aarch64", "x86_64")),
    "machine_model": ("TBV-CONTROL-MACHINE", Constraint(is_trimmed_line, "one line, trimmed")),
    "power_source": ("TBV-CONTROL-POWER", one_of("ac", "battery", "ups")),
    SYNC: ("TBV-ENV-SYNC", _SYNC_STATES),
}


def facts_agree(name: str, first: object, second: object) -> bool:
    if name == REFRESH and first != second and is_number(first) and is_number(second):
        from decimal import Decimal

        # As written, not as doubles, in which 60 - 59.9 is more than 0.1.
        return abs(Decimal(str(first)) - Decimal(str(second))) <= Decimal("0.1")
    return first == second and isinstance(first, bool) == isinstance(second, bool)


def check_context(found: Findings, root: Json) -> None:
    environment = _check_environment(found, root.get("run_context"))
    meta = _check_meta(found, root.get("meta"))
    if environment is None or meta is None:
        return
    for name in FACTS:
        fact = environment.get(name)
        if name == "architecture" or not is_known(fact):
            continue
        if name not in meta or not facts_agree(name, fact.get("value"), meta[name]):
            pointer, fix = f"{ENVIRONMENT}/{name}/value", f"Write this value in /meta/{name} too."
            found.add("TBV-CONTEXT-PARITY", pointer, f"as /meta/{name}", fact.get("value"), fix)


def _check_environment(found: Findings, value: object) -> Json | None:
    context = found.members("/run_context", value, ("environment",))
    if context is None:
        return None
    environment = found.members(ENVIRONMENT, context.get("environment"), FACTS)
    if environment is None:
        return None
    for name, constraint in FACTS.items():
        fact = environment.get(name)
        check_fact(found, f"{ENVIRONMENT}/{name}", fact, constraint)
        if name in _SPELLINGS and is_known(fact):
            rule, spelling = _SPELLINGS[name]
            found.expect(rule, f"{ENVIRONMENT}/{name}/value", fact.get("value"), spelling)
    return environment


def _check_meta(found: Findings, value: object) -> Json | None:
    meta = found.members("/meta", value, _META_REQUIRED, _META_OPTIONAL)
    if meta is None:
        return None
    for name, constraint in (_META_REQUIRED | _META_OPTIONAL).items():
        if name in meta or name in _META_REQUIRED:
            found.expect("TBV-META-TYPE", f"/meta/{name}", meta.get(name), constraint)
    found.expect("TBV-META-TIMESTAMP", "/meta/timestamp", meta.get("timestamp"), TIMESTAMP)
    found.expect("TBV-META-SYNC", f"/meta/{SYNC}", meta.get(SYNC), _SYNC_STATES)
    return meta


def check_report(found: Findings, value: object) -> None:
    root = check_envelope(found, value, EMULATOR_SCHEMA, ("run_context", "meta", "results"))
    if root is None:
        return
    check_context(found, root)
    results = root.get("results")
    if not isinstance(results, list) or not results:
        fix = "Measure at least one result."
        found.add("TBV-RESULTS-NONEMPTY", "/results", "a non-empty array", results, fix)
        return
    seen: dict[str, int] = {}
    for index, candidate in enumerate(results):
        at = f"/results/{index}"
        row = found.members(at, candidate, _REQUIRED, ("variant", "notes", "samples"))
        if row is None:
            continue
        _check_numbers(found, at, row)
        found.expect("TBV-RESULT-TYPE", f"{at}/backend", row.get("backend"), TEXT)
        if "notes" in row:
            found.expect("TBV-RESULT-TYPE", f"{at}/notes", row["notes"], TEXT)
        _check_measurement(found, at, row)
        # The profile is no part of this: the gate could not pair two profiles of one metric.
        first = seen.setdefault(repr([row.get(name) for name in IDENTITY]), index)
        if first != index:
            expected = "one row for each metric, unit, shell and variant"
            fix = "Keep one of the two rows."
            found.add("TBV-RESULT-DUPLICATE", at, expected, f"a repeat of /results/{first}", fix)


def _check_numbers(found: Findings, at: str, row: Json) -> None:
    for name in _STATISTICS:
        _check_amount(found, "TBV-NUMBER-NONNEGATIVE", f"{at}/{name}", row.get(name))
    median, p95, runs = row.get("median"), row.get("p95"), row.get("runs")
    if is_number(median) and is_number(p95) and p95 < median:
        fix = "Take the 95th percentile in the row's own unit, whichever direction is better."
        found.add("TBV-STAT-P95", f"{at}/p95", f"at least the median, {median:g}", p95, fix)

    has_runs = found.expect("TBV-RUNS", f"{at}/runs", runs, _RUNS)
    outliers = row.get("outliers_removed")
    if not is_count(outliers) or (is_count(runs) and outliers > runs):
        expected, fix = "an integer from 0 to runs", "Count the trials that the filter dropped."
        found.add("TBV-OUTLIERS", f"{at}/outliers_removed", expected, outliers, fix)

    if "samples" not in row:
        return
    samples = row["samples"]
    if not isinstance(samples, list) or not samples:
        fix = "List the kept samples, or leave samples out."
        found.add("TBV-SAMPLES", f"{at}/samples", "a non-empty array", samples, fix)
        return
    if has_runs and len(samples) != runs:
        fix = "List one sample for each kept run."
        found.add("TBV-SAMPLE-COUNT", f"{at}/samples", runs, len(samples), fix)
    for index, sample in enumerate(samples):
        _check_amount(found, "TBV-SAMPLE-NUMBER", f"{at}/samples/{index}", sample)


def _check_amount(found: Findings, rule: str, pointer: str, value: object) -> None:
    if is_amount(value):
        return
    if type(value) in (int, float) and not is_number(value):
        fix = "Check the unit: no measurement is this large."
        found.add("TBV-NUMBER-RANGE", pointer, "a magnitude of at most 1e308", value, fix)
    else:
        fix = "Write the measured value as a JSON number."
        found.add(rule, pointer, "a number of 0 or more", value, fix)


def _check_measurement(found: Findings, row_at: str, row: Json) -> None:
    at = f"{row_at}/measurement"
    members = (*CONTRACT_FIELDS, "dimensions", "workload")
    measurement = found.members(at, row.get("measurement"), members)
    if measurement is None or not (profile := find_profile(found, at, EMULATOR_SCHEMA, row)):
        return
    check_contract(found, at, measurement, profile)
    _check_against_profile(found, row_at, row, profile)
    dimensions = found.members(f"{at}/dimensions", measurement.get("dimensions"), DIMENSIONS)
    for name in DIMENSIONS:
        if dimensions is not None and dimensions.get(name) != row.get(name):
            pointer, fix = f"{at}/dimensions/{name}", f"Repeat the result's {name} here."
            expected = f"as {row_at}/{name}"
            found.add("TBV-DIMENSION-MISMATCH", pointer, expected, dimensions.get(name), fix)
    _check_workload(found, f"{at}/workload", measurement.get("workload"), row, profile)


def _check_against_profile(found: Findings, at: str, row: Json, profile: Profile) -> None:
    variants = Constraint(profile.allows_variant, profile.describe_variants())
    for rule, name, constraint in (
        ("TBV-PROFILE-BACKEND", "backend", one_of(*profile.backends)),
        ("TBV-PROFILE-VARIANT", "variant", variants),
        ("TBV-PROFILE-SHELL", "shell", TEXT if profile.shell_required else _NULL),
    ):
        fix = f"Measure with a {name} that this profile allows, or choose another profile."
        found.expect(rule, f"{at}/{name}", row.get(name), constraint, fix)
    note = profile.canonical_note
    if note and row.get("notes", note) != note:
        fix = "Copy the profile's note exactly, or leave notes out."
        found.add("TBV-CLAIM-NOTE", f"{at}/notes", note, row["notes"], fix)


def _check_workload(found: Findings, at: str, value: object, row: Json, profile: Profile) -> None:
    if not isinstance(value, dict):
        fix = "Write the workload as known, with id and version, or as unknown, with a reason."
        found.add("TBV-WORKLOAD-TYPE", at, "an object", value, fix)
    elif check_status(found, "TBV-WORKLOAD", at, value, ("id", "version")):
        version, registered = value.get("version"), profile.workload_version
        version_fits = version == registered if registered else is_text(version)
        workload = profile.workload_of(row.get("variant"))
        if value.get("id") != workload or not version_fits:
            expected = {"id": workload, "version": registered or TEXT.description}
            fix = "Run the workload that is registered for this variant, or mark it as unknown."
            found.add("TBV-WORKLOAD-MISMATCH", at, expected, value, fix)
