"""The same run in a terminal, a spreadsheet and a CI system."""

import csv
import json
import os
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest

from support.cli import tbench
from terminalbench.cli.outputs import write_output
from terminalbench.reports.validation import load_report


def test_output_to_a_stream_is_added_to_the_log_behind_it(tmp_path):
    with (tmp_path / "log").open("a") as log:
        print("earlier", file=log, flush=True)
        write_output(Path(f"/dev/fd/{log.fileno()}"), "later")
    assert (tmp_path / "log").read_text() == "earlier\nlater"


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


def test_every_summary_gives_the_same_causes_and_rewards(run_dir, rough_run):
    assert "1  test: test_value (edit)" in tbench("show", run_dir, cwd=run_dir).stdout
    printed = tbench("resume", rough_run, cwd=rough_run).stdout
    for said in (printed, tbench("show", rough_run, cwd=rough_run).stdout):
        assert "Reward above 0, as leaderboards count: 50.0% of all (1/2)" in said
        assert (
            "Mean reward: 0.25; style 0.25" in said and "1  agent stopped: timeout (late)" in said
        )
    summary = " ".join((rough_run / "summary.md").read_text().split())
    for row in ("reward above 0 | 0.5000", "mean of style | 0.25", "timeout | late | 1 |"):
        assert row in summary
    assert load_report(rough_run)["tasks"][0]["trials"][0]["rewards"] == {"style": 0.25}


def test_show_says_what_was_skipped_and_what_ran_out_of_time(rough_run):
    said = tbench("show", rough_run, "half", cwd=rough_run).stdout
    assert "1 skipped, 1 passed" in said and "\n  added /app/z/conftest.py" in said
    assert "The time ran out after" in tbench("show", rough_run, "late", cwd=rough_run).stdout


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
    assert suite.find("*[@name='=1+1 #1']/error").text == "=cmd|<img\nred"


def test_going_on_at_an_idle_shell_is_recorded_as_a_control(run_dir):
    report = json.loads((run_dir / "report.json").read_text())
    assert report["run"]["overrides"]["value"] == {"harness_params.wait": "idle"}


def test_show_finds_the_run_that_was_meant(run_dir, tmp_path):
    def show(*words, **options):
        done = tbench("show", *words, cwd=tmp_path, **options)
        return done.stdout + done.stderr

    assert "holds no run and no report" in show(expect=2)
    for age, name in enumerate(("b", "c", "a")):
        copy = shutil.copytree(run_dir, tmp_path / "results/tasks/m" / name)
        os.utime(copy / "run.json", (1000 - age, 1000 - age))
    assert show().startswith("results/tasks/m/b\nterminus2 scripted on tasks: 6 of 6")
    assert show(run_dir / "summary.md", "edit/").startswith("edit #2: fail")
    assert "absent: no such file or folder" in show("absent", expect=2)
    assert "name the task too" in show(run_dir, "--attempt=1", expect=2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["-o", "all.xlsx"], "or give --format"), (["-o", "all.csv", "--min-reward=0"], "for chat")],
)
def test_export_refuses_what_it_would_not_do(run_dir, tmp_path, flags, message):
    assert message in tbench("export", run_dir, *flags, cwd=tmp_path, expect=2).stderr
    assert list(tmp_path.iterdir()) == []


def test_export_makes_the_folder_and_knows_the_runs_name_from_inside(run_dir, tmp_path):
    tbench("export", run_dir, "-o", "new/train.jsonl", cwd=tmp_path)
    lines = (tmp_path / "new/train.jsonl").read_text().splitlines()
    assert [json.loads(line)["task_id"] for line in lines] == ["edit", "plain", "plain"]
    said = tbench("export", "..", "--format=csv", cwd=run_dir / "trials").stdout
    assert {row["run"] for row in csv.DictReader(said.splitlines())} == {run_dir.name}
