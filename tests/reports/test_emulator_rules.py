"""These tests check the protocol's rules for emulator reports."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from support.reports import (
    GONE,
    ODD_VALUES,
    damaged,
    edited,
    example,
    json_values,
    pointers,
    schema,
)
from terminalbench.reports import profiles as registry
from terminalbench.reports.emulator.build import emulator_report, result_row
from terminalbench.reports.emulator.samples import summarise
from terminalbench.reports.envelope import EMULATOR_SCHEMA
from terminalbench.reports.validation import gate, validate
from terminalbench.reports.values import known, unknown

E, R, M = "/run_context/environment", "/results/0", "/results/0/measurement"
SYNC = "synchronized_output_supported"
RENDER = edited(example("valid-render"), {f"{R}/runs": 3, f"{R}/samples": [1, 2, 3]})
FACTS = RENDER["run_context"]["environment"]
SUMMARY = summarise([1, 2, 3])
OURS = "org.terminalbench."

# The rule, where the damage is done, the value put there, and the pointer if it is another.
RULES = [
    ("STRUCT-TYPE", "/producer", []),
    ("STRUCT-TYPE", f"{M}/dimensions", GONE),
    ("STRUCT-REQUIRED", "/wire_version", GONE),
    ("STRUCT-REQUIRED", f"{E}/os/value", GONE),
    ("STRUCT-UNKNOWN", f"{E}/os/reason", "x"),
    ("STRUCT-UNKNOWN", f"{M}/workload/a~b", 1, f"{M}/workload/a~0b"),
    ("WIRE-SCHEMA", "/$schema", GONE),
    ("WIRE-MAJOR", "/wire_version", None),
    ("PRODUCER-NAME", "/producer/name", ""),
    ("PROTOCOL", "/protocol/version", "2.0.0", "/protocol"),
    ("FACT-TYPE", "/producer/version", "1.0"),
    ("FACT-STATUS", f"{E}/os/status", GONE),
    ("FACT-VALUE", f"{E}/low_power_mode/value", 0),
    ("FACT-VALUE", f"{E}/display_refresh_hz/value", 0),
    ("FACT-REASON", f"{E}/os", unknown(""), f"{E}/os/reason"),
    ("ENV-SYNC", f"{E}/{SYNC}/value", "yes"),
    ("CONTROL-OS", f"{E}/os/value", "linux\n"),
    ("CONTROL-ARCH", f"{E}/architecture/value", "other:RISC"),
    ("CONTROL-POWER", f"{E}/power_source/value", "AC"),
    *(("CONTROL-MACHINE", f"{E}/machine_model/value", name) for name in ("", "a ", "a\rb")),
    ("META-TYPE", "/meta/cpu", None),
    ("META-TYPE", "/meta/runner", GONE),
    ("META-TIMESTAMP", "/meta/timestamp", "2100-02-29T00:00:00Z"),
    ("META-TIMESTAMP", "/meta/timestamp", "2026-01-01T00:00:00+24:00"),
    ("META-SYNC", f"/meta/{SYNC}", True),
    ("CONTEXT-PARITY", "/meta/power_source", GONE, f"{E}/power_source/value"),
    ("CONTEXT-PARITY", "/meta/low_power_mode", 0, f"{E}/low_power_mode/value"),
    ("EXTENSION-TYPE", "/extensions", None),
    ("EXTENSION-NAMESPACE", "/extensions", {"a-.b": 1}, "/extensions/a-.b"),
    ("EXTENSION-NAMESPACE", "/extensions", {"a.b/c": 1}, "/extensions/a.b~1c"),
    ("RESULTS-NONEMPTY", "/results", {}),
    ("NUMBER-RANGE", f"{R}/stddev", 10**308 + 1),
    ("NUMBER-RANGE", f"{R}/samples/1", -1.5e308),
    ("NUMBER-NONNEGATIVE", f"{R}/stddev", -1),
    ("SAMPLE-NUMBER", f"{R}/samples/2", "3"),
    ("STAT-P95", f"{R}/p95", 0),
    *(("RUNS", f"{R}/runs", runs) for runs in (0, True, 10**309)),
    ("OUTLIERS", f"{R}/outliers_removed", -1),
    *(("SAMPLES", f"{R}/samples", samples) for samples in ([], None)),
    ("SAMPLE-COUNT", f"{R}/samples", [1]),
    ("RESULT-TYPE", f"{R}/backend", 1),
    ("RESULT-TYPE", f"{R}/notes", None),
    ("PROFILE-UNSUPPORTED", f"{R}/unit", "linesps", f"{M}/profile_id"),
    ("PROFILE-UNSUPPORTED", f"{M}/profile_id", GONE),
    ("PROFILE-VERSION", f"{M}/profile_version", GONE),
    *(("CLAIM-BOUNDARY", f"{M}/{name}", []) for name in registry.CLAIM_FIELDS),
    *(("PROFILE-MISMATCH", f"{M}/{name}", "x") for name in registry.METHOD_FIELDS),
    ("PROFILE-BACKEND", f"{R}/backend", "python"),
    ("PROFILE-VARIANT", f"{R}/variant", GONE),
    ("PROFILE-SHELL", f"{R}/shell", "bash"),
    ("DIMENSION-MISMATCH", f"{M}/dimensions/shell", "bash"),
    ("WORKLOAD-TYPE", f"{M}/workload", "plain"),
    ("WORKLOAD-MISMATCH", f"{M}/workload/version", "1.0.1", f"{M}/workload"),
    ("WORKLOAD-STATUS", f"{M}/workload/status", "maybe"),
    ("WORKLOAD-REASON", f"{M}/workload", {"status": "unknown"}, f"{M}/workload/reason"),
    ("CLAIM-NOTE", f"{R}/notes", "Real frames."),
    ("RESULT-DUPLICATE", "/results", RENDER["results"] * 2, "/results/1"),
]


def fired(report):
    return [(found.rule_id, found.pointer) for found in validate(report)]


def report_of(*rows, **facts):
    return emulator_report(FACTS | facts, rows)


@pytest.mark.parametrize("case", RULES, ids=lambda case: case[0])
def test_rule(case):
    rule, pointer, value, *other = case
    report = edited(RENDER, {pointer: value})
    assert (f"TBV-{rule}", other[0] if other else pointer) in fired(report)
    code = {"WIRE-MAJOR": 5, "PROFILE-UNSUPPORTED": 6, "PROFILE-VERSION": 6}.get(rule, 4)
    assert validate(report)[0].exit_code == code


@pytest.mark.parametrize(
    "changes",
    [
        {"/meta/timestamp": "2016-12-31t23:59:60.5z"},
        {"/meta/timestamp": "0000-02-29T00:00:00-08:00"},
        {"/meta/display_refresh_hz": 59.9},
        {f"{E}/architecture/value": "other:riscv64"},
        {f"{R}/p95": 1e308, f"{R}/notes": GONE},
        {f"{M}/workload": unknown("edited by hand")},
    ],
)
def test_what_the_specification_allows(changes):
    assert fired(edited(RENDER, changes)) == []


def test_a_wire_version_outranks_a_profile_which_outranks_the_rest():
    report = edited(RENDER, {"/meta": 1, f"{M}/profile_version": "2", "/wire_version": "2"})
    assert [found.exit_code for found in validate(report)] == [5, 6, 4]


def test_an_unsupported_profile_skips_the_rules_that_need_one():
    report = edited(RENDER, {f"{M}/profile_id": "x", f"{M}/scope": "x", f"{M}/workload": 1})
    assert fired(report) == [("TBV-PROFILE-UNSUPPORTED", f"{M}/profile_id")]


def test_one_variant_cannot_have_both_cpu_profiles():
    sampled = result_row(OURS + "resource.cpu", SUMMARY, backend="ps", variant="idle")
    window = result_row(OURS + "resource.cpu.window", SUMMARY, backend="procfs", variant="idle")
    assert fired(report_of(sampled, window)) == [("TBV-RESULT-DUPLICATE", "/results/1")]


@pytest.mark.parametrize(
    ("size", "allowed"),
    [("1000x500", True), ("080x24", True), ("0x24", False), ("80x501", False), ("80X24", False)],
)
def test_fire_geometry(size, allowed):
    row = result_row(
        OURS + "fire.fps.geometry", SUMMARY, backend="fire-v2-overlapped", variant=size
    )
    assert fired(report_of(row)) == ([] if allowed else [("TBV-PROFILE-VARIANT", f"{R}/variant")])


def test_every_v1_profile_builds_a_conformant_report():
    rows = [
        result_row(
            profile.profile_id,
            SUMMARY,
            backend=profile.backends[0],
            shell="zsh" if profile.shell_required else None,
            variant=(profile.variants or ["80x24"])[0],
            keep_samples=True,
        )
        for profile in registry.profiles().values()
        if profile.registry == "v1"
    ]
    nothing_known = dict.fromkeys(FACTS, unknown("not looked for"))
    assert [fired(report_of(row, **nothing_known)) for row in rows] == [[]] * 11


def test_a_data_file_registers_a_profile(tmp_path, monkeypatch, request):
    entry = registry.profiles()[OURS + "input.pty-round-trip"]._asdict()
    del entry["registry"], entry["schema"]
    entry |= {"profile_id": "mine", "variant_pattern": "[a-z]+", "workload_version": None}
    (tmp_path / "mine.json").write_text(
        json.dumps({"schema": EMULATOR_SCHEMA, "profiles": [entry]})
    )
    monkeypatch.setattr(registry, "_REGISTRY", tmp_path)
    registry.profiles.cache_clear()
    request.addfinalizer(registry.profiles.cache_clear)

    def report(variant, version):
        row = result_row(
            "mine", SUMMARY, backend="rust-pty", variant=variant, workload_version=version
        )
        return report_of(row)

    assert fired(report("vim", "sha256:1")) == []
    assert fired(report("Vim", None)) == [
        ("TBV-PROFILE-VARIANT", f"{R}/variant"),
        ("TBV-WORKLOAD-MISMATCH", f"{M}/workload"),
    ]
    [reason] = gate(report("vim", "sha256:1"), report("vim", "sha256:2")).reasons
    assert reason.rule_id == "TBC-WORKLOAD-MISMATCH"


@settings(max_examples=200, deadline=None)
@given(damaged(RENDER) | json_values)
def test_the_validator_never_crashes(report):
    for found in validate(report):
        assert found.remediation and len(json.dumps(found.actual, allow_nan=False)) < 1000


# What JSON Schema cannot say: the registry's content, and relations between values.
SEMANTIC = ("TBV-PROFILE", "TBV-CLAIM", "TBV-CONTEXT", "TBV-DIMENSION", "TBV-WORKLOAD-MISMATCH")
SEMANTIC += ("TBV-STAT", "TBV-OUTLIERS", "TBV-SAMPLE-COUNT")


def test_the_shipped_schema_agrees_with_the_validator():
    Draft202012Validator.check_schema(schema("report-v1"))
    checker = Draft202012Validator(schema("report-v1"))
    assert checker.is_valid(RENDER)
    for pointer in pointers(RENDER):
        for value in ODD_VALUES:
            report = edited(RENDER, {pointer: value})
            rules = [rule for rule, _ in fired(report)]
            if checker.is_valid(report):
                assert all(rule.startswith(SEMANTIC) for rule in rules), (pointer, value)
            else:
                assert rules, (pointer, value)


def test_the_gate_lists_every_reason_in_order():
    shell = result_row(OURS + "shell.startup", SUMMARY, backend="hyperfine", shell="/bin/sh")
    other = result_row(OURS + "shell.startup", SUMMARY, backend="zsh-timer", shell="/bin/sh")
    other["measurement"]["workload"] = unknown("lost")
    first = report_of(shell, *RENDER["results"], terminal=unknown("?"), os=known("darwin"))
    second = report_of(
        other, machine_model=unknown("?"), shell=unknown("?"), display_refresh_hz=known(1)
    )
    row = "/results/shell.startup|ms|~1bin~1sh|None/measurement"
    decision = gate(first, second)
    assert [reason[:2] for reason in decision.reasons] == [
        ("TBC-RESULT-SET", "/results"),
        ("TBC-SUBJECT-UNKNOWN", f"{E}/terminal"),
        ("TBC-ENV-UNKNOWN", f"{E}/machine_model"),
        ("TBC-ENV-MISMATCH", f"{E}/os"),
        ("TBC-ENV-UNKNOWN", f"{E}/shell"),
        ("TBC-MEASUREMENT-MISMATCH", f"{row}/dimensions"),
        ("TBC-WORKLOAD-UNKNOWN", f"{row}/workload"),
    ]
    assert decision.reasons[3].finding == 'os is "darwin" in A and "linux" in B.'
    assert decision.exit_code == 7


def test_unknown_on_both_sides_is_no_match():
    report = report_of(*RENDER["results"], power_source=unknown("no sensor"))
    assert gate(report, report).status == "UNDETERMINED"


ROWS = [*RENDER["results"], *example("valid-shell")["results"]]
ROWS += example("valid-two-results-with-extension")["results"]
OTHER_FACTS = {
    "terminal": [unknown("?"), known("other")],
    "shell": [unknown("?"), known("other")],
    "power_source": [unknown("?"), known("ups")],
    "display_refresh_hz": [unknown("?"), known(59.9), known(60.1)],
}
reports = st.builds(
    lambda rows, facts: report_of(*(ROWS[index] for index in rows), **facts),
    st.lists(st.sampled_from(range(len(ROWS))), min_size=1, unique=True),
    st.fixed_dictionaries({}, optional={k: st.sampled_from(v) for k, v in OTHER_FACTS.items()}),
)


@settings(deadline=None)
@given(reports, reports)
def test_the_gate_is_symmetric(first, second):
    assert validate(first) == validate(second) == []
    there, back = gate(first, second), gate(second, first)
    assert there.status == back.status
    assert [reason[:2] for reason in there.reasons] == [reason[:2] for reason in back.reasons]
