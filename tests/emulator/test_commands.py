"""These tests run the suite's commands."""

import hashlib
import json
import subprocess

import pytest

from support.cli import TBENCH, tbench
from support.programs import require
from support.reports import edited, emulator_run, save
from support.terminals import QUICK, ScriptedTerminal, environment, rows_of
from terminalbench.emulator.payloads import LINES, fixture
from terminalbench.reports.profiles import profiles

HASHES = {
    "plain": "8f673b7766fd383fb7a9054e4550b0030f94c86477f0e848e878b223db7a8b09",
    "ansi": "f8371976e94ea505587eef397ff2220e2510f58b6ffedbe405c8ef1d7a4bae91",
    "cjk": "d3b60409105de2543543bbdd438e31612a84fbabe5d1da9bc64e0640b913cae9",
}


@pytest.mark.parametrize("variant", LINES)
def test_the_fixtures_have_the_protocols_hashes(variant):
    assert hashlib.sha256(fixture(variant)).hexdigest() == HASHES[variant]


def test_with_no_terminal_those_scenarios_are_skipped_and_get_no_number(tmp_path):
    require("zsh")
    command = [*TBENCH, "run", *QUICK, "--shells=bash,nosuchshell", "--profiles=v1"]
    options = {"capture_output": True, "text": True, "start_new_session": True}
    done = subprocess.run(command, cwd=tmp_path, env=environment(), **options)
    report = json.loads(done.stdout)
    assert {row["metric"] for row in report["results"]} == {
        "shell.startup",
        "cmd.overhead",
        "input.latency",
    }
    assert "input.latency loaded ms" not in rows_of(report)
    assert all(
        profiles()[row["measurement"]["profile_id"]].registry == "v1" for row in report["results"]
    )
    said = " ".join(done.stderr.split())
    assert "no controlling terminal" in said and "nosuchshell: it is not installed" in said


def test_a_users_workload_is_a_folder(tmp_path):
    script = tmp_path / "mine/dots/benchmark"
    script.parent.mkdir(parents=True)
    script.write_text('#!/bin/sh\nprintf "%${COLUMNS}s\\n" dots\n')
    flags = ("--scenario=parsed-throughput", "--workload=mine")
    with ScriptedTerminal(rate=2e7) as terminal:
        assert "chmod +x" in terminal.run(*flags, cwd=tmp_path, expect=2).said
        script.chmod(0o755)
        assert list(terminal.run(*flags, cwd=tmp_path).rows) == ["parse.throughput user:dots MBps"]
    assert b" " * 76 + b"dots\r\n" in terminal.received


def test_auto_stops_between_10_and_50_trials(tmp_path):
    with ScriptedTerminal() as terminal:
        run = terminal.run("--scenario=cmd-overhead", "--shells=bash", "--runs=auto", cwd=tmp_path)
    row = run.rows["cmd.overhead bash us"]
    assert row["runs"] >= 10 and row["runs"] + row["outliers_removed"] in (10, 20, 30, 40, 50)


def test_list_show_trend_and_aa(tmp_path):
    assert "scroll-regions" in tbench("list", cwd=tmp_path).stdout
    (tmp_path / "results").mkdir()
    paths = [
        save(
            tmp_path / "results",
            f"r{day}",
            edited(
                emulator_run("xterm", render=rate), {"/meta/timestamp": f"2026-01-0{day}T00:00:00Z"}
            ),
        )
        for day, rate in enumerate((100, 103, 101, 77.7), 1)
    ]
    assert "77.7" in tbench("show", cwd=tmp_path).stdout
    assert "worse" in tbench("trend", cwd=tmp_path).stdout
    assert "worse" not in tbench("trend", *paths[:3], cwd=tmp_path).stdout.split("|", 1)[1]
    assert "no false alarm is 5%" in tbench("aa", "--from", *paths[:3], cwd=tmp_path).stdout
