"""The same run in a terminal, a spreadsheet and a CI system."""

import csv
import json
from xml.etree import ElementTree

from support.cli import tbench


def test_show_leads_from_the_run_to_the_failed_attempt(run_dir):
    said = tbench("show", run_dir, cwd=run_dir).stdout
    assert "75.0% of evaluated (3/4), 50.0% of all (3/6)" in said and "Faults: 2 verifier" in said
    assert "fail  edit #2  failed: test_value" in said and "\x01" not in said
    said = tbench("show", run_dir, "edit", cwd=run_dir).stdout
    assert said.startswith("edit #2: fail, reward 0") and "Attempts: #1 pass, #2 fail" in said
    for part in ("failed  test_value", "> echo 41", "| second-4", "-name = old", "Tokens: 320 in"):
        assert part in said
    assert "Turn 1 of" not in said
    assert (
        "Turn 1 of 4" in tbench("show", run_dir, "edit", "--all", "--attempt=1", cwd=run_dir).stdout
    )
    assert "Did you mean 'edit'" in tbench("show", run_dir, "edt", cwd=run_dir, expect=2).stderr
    assert run_dir.name in tbench("show", run_dir.parents[2], cwd=run_dir, expect=2).stderr


def test_csv_has_a_row_for_each_trial_and_no_formula(run_dir, tmp_path):
    tbench("export", run_dir, "-o", "all.csv", cwd=tmp_path)
    rows = list(csv.DictReader((tmp_path / "all.csv").open(newline="")))
    assert [(row["task"], row["outcome"], row["reward"]) for row in rows] == [
        *[("'=1+1", "error", "")] * 2,
        ("edit", "pass", "1.0"),
        ("edit", "fail", "0.0"),
        *[("plain", "pass", "1.0")] * 2,
    ]
    assert rows[3]["prompt_tokens"] == "320" and rows[0]["fault"] == "verifier"


def test_junit_keeps_failures_and_faults_apart(run_dir):
    [suite] = ElementTree.fromstring(
        tbench("export", run_dir, "--format=junit", cwd=run_dir).stdout
    )
    assert [suite.get(name) for name in ("tests", "failures", "errors")] == ["6", "1", "2"]
    assert "FAILED t.py::test_value" in suite.find("*[@name='edit #2']/failure").text


def test_going_on_at_an_idle_shell_is_recorded_as_a_control(run_dir):
    report = json.loads((run_dir / "report.json").read_text())
    assert report["run"]["overrides"]["value"] == {"harness_params.wait": "idle"}
