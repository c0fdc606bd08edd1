"""These tests validate and gate agent reports."""

import json

import jsonschema
import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from support.cli import evaluate
from support.reports import CONTROLS, GONE, agent_run, damaged, edited, emulator_run, save, schema
from terminalbench.cli.validate import run
from terminalbench.reports.validation import gate
from terminalbench.reports.values import known, unknown

REPORT = agent_run("PPFPP FFEFF PPPPP")
FIGURES, TRIAL = "/results/0/figures", "/tasks/0/trials/0"
CLAIMS = "/results/0/measurement"
seeded = settings(max_examples=150, deadline=None, suppress_health_check=list(HealthCheck))


@pytest.fixture
def ask(tmp_path, capsys):
    """The exit code, and each diagnostic or reason."""

    def ask(command, *reports):
        code = run([command, *(save(tmp_path, str(n), r) for n, r in enumerate(reports))])
        out, err = capsys.readouterr()
        found = [*map(json.loads, err.splitlines())] or json.loads(out).get("reasons", [])
        return code, found

    return ask


def places(found):
    return [(each["rule_id"], each["pointer"]) for each in found]


def test_a_real_runs_report_passes_the_validator_and_the_schema(native, tmp_path, ask):
    first, second = (
        json.loads((evaluate(*words, cwd=tmp_path)["run_dir"] / "report.json").read_text())
        for words in (
            ["demo", "--task=hello-file"],
            ["demo", "nop", "--task=hello-file", "--timeout-multiplier=2"],
        )
    )
    jsonschema.validate(first, schema("agent-report-v1"))
    assert ask("validate", first) == ask("compare", first, first) == (0, [])
    code, found = ask("compare", first, second)
    assert code == 7 and "/tasks/hello-file/controls/timeouts/agent" in dict(
        map(reversed, places(found))
    )


@pytest.mark.parametrize(
    ("pointer", "value", "code", "rule", "at"),
    [
        (f"{FIGURES}/accuracy", 0.9, 4, "TBA-FIGURE", None),
        (f"{FIGURES}/across_tasks/0", 0.6, 4, "TBA-FIGURE", None),
        ("/tasks/1/trials/2", GONE, 4, "TBA-FIGURE", f"{FIGURES}/total"),
        (f"{TRIAL}/reward", 0, 4, "TBA-VERDICT", f"{TRIAL}/correct"),
        (f"{TRIAL}/correct", None, 4, "TBA-VERDICT", None),
        ("/tasks/1/trials/2/fault/party", "agent", 4, "TBA-VERDICT", "/tasks/1/trials/2/correct"),
        (f"{TRIAL}/cost_usd", -1, 4, "TBA-TYPE", None),
        ("/tasks/1/id", "t0", 4, "TBA-TASK-DUPLICATE", None),
        (f"{CLAIMS}/observed_boundary", "general-ability", 4, "TBV-CLAIM-BOUNDARY", None),
        (f"{CLAIMS}/excluded_claims", [], 4, "TBV-CLAIM-BOUNDARY", None),
        (f"{CLAIMS}/profile_version", "2.0.0", 6, "TBV-PROFILE-VERSION", None),
        ("/results", [], 4, "TBV-RESULTS-NONEMPTY", None),
    ],
)
def test_rule(ask, pointer, value, code, rule, at):
    exit_code, found = ask("validate", edited(REPORT, {pointer: value}))
    assert exit_code == code and (rule, at or pointer) in places(found)


@seed(1)
@seeded
@given(damaged(agent_run("PF E")))
def test_the_validator_never_crashes(ask, report):
    code, found = ask("validate", report)
    assert code in (0, 3, 4, 5, 6) and bool(code) == bool(found)
    if not code:
        assert ask("compare", report, report)[0] in (0, 8)
        assert ask("leaderboard", report)[0] in (0, 7, 8)


def test_the_agent_the_model_and_the_attempts_may_differ(ask):
    assert ask("compare", REPORT, agent_run("P F F", model="other", agent="codex")) == (0, [])


@pytest.mark.parametrize("name", CONTROLS)
def test_each_control_must_be_known_and_equal(ask, name):
    pointer, value = f"/tasks/1/controls/{name}", CONTROLS[name]
    other = value | {next(iter(value)): 7777} if isinstance(value, dict) else f"{value}7777"
    code, [reason] = ask("compare", REPORT, edited(REPORT, {pointer: known(other)}))
    assert (code, reason["rule_id"]) == (7, "TBC-CONTROL-MISMATCH")
    assert reason["pointer"].startswith(f"/tasks/t1/controls/{name}") and "7777" in str(reason)

    vague = edited(REPORT, {pointer: unknown("not recorded")})
    for pair in ((REPORT, vague), (vague, vague)):
        code, [reason] = ask("compare", *pair)
        assert (code, reason["rule_id"]) == (8, "TBC-CONTROL-UNKNOWN")


@pytest.mark.parametrize(
    ("other", "code", "rule"),
    [
        (agent_run("P F"), 7, "TBC-TASK-SET"),
        (edited(REPORT, {"/run/counting": known("errors fail")}), 7, "TBC-CONTROL-MISMATCH"),
        (edited(REPORT, {"/subject/model": unknown("lost")}), 8, "TBC-SUBJECT-UNKNOWN"),
        (emulator_run("xterm", render=1), 7, "TBC-SCHEMA-MISMATCH"),
    ],
)
def test_what_else_stops_a_pair(ask, other, code, rule):
    exit_code, found = ask("compare", REPORT, other)
    assert (exit_code, [each["rule_id"] for each in found]) == (code, [rule])


facts = st.sampled_from([known("a"), known("b:c"), known({"x": 1}), known({"x": 2}), unknown("?")])
controls = st.sampled_from([f"/tasks/{n}/controls/{name}" for n in range(2) for name in CONTROLS])
variants = st.builds(
    edited,
    st.sampled_from([REPORT, agent_run("P F")]),
    st.dictionaries(controls, facts, max_size=3),
)


@seed(1)
@seeded
@given(variants, variants)
def test_the_gate_is_symmetric(first, second):
    there, back = gate(first, second).to_json(), gate(second, first).to_json()
    assert (there["status"], places(there["reasons"])) == (back["status"], places(back["reasons"]))


@pytest.mark.parametrize(
    ("report", "code", "rules"),
    [
        (REPORT, 0, []),
        (agent_run("PPPP"), 7, ["TBL-ATTEMPTS"]),
        (agent_run("PPPPP PPPPPP"), 7, ["TBL-ATTEMPTS"]),
        (agent_run("PPPPN"), 7, ["TBL-UNFINISHED"]),
        (edited(REPORT, {"/run/dataset": "mine"}), 7, ["TBL-DATASET"]),
        (edited(REPORT, {"/run/dataset_revision": known(None)}), 7, ["TBL-PINNED"]),
        (edited(REPORT, {"/run/whole_dataset": known(False)}), 7, ["TBL-WHOLE"]),
        (edited(REPORT, {"/run/overrides": known({"image": "x"})}), 7, ["TBL-OVERRIDES"]),
        (edited(REPORT, {"/run/overrides": unknown("lost")}), 8, ["TBL-OVERRIDES-UNKNOWN"]),
    ],
)
def test_the_leaderboards_conditions(ask, report, code, rules):
    exit_code, found = ask("leaderboard", report)
    assert (exit_code, [each["rule_id"] for each in found]) == (code, rules)
