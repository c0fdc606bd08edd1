"""These tests measure real emulators, on an X server of their own."""

import json
import shlex
import subprocess
import sys

import pytest

from support.cli import TBENCH
from support.programs import require
from support.terminals import QUICK, environment, rows_of, virtual_display

VALIDATE = [sys.executable, "-m", "terminalbench.cli.validate"]


@pytest.fixture(scope="module")
def display():
    with virtual_display() as name:
        yield environment(DISPLAY=name, LIBGL_ALWAYS_SOFTWARE="1")


def in_xterm(words, cwd, env):
    line = f"{shlex.join([*TBENCH, *words])} 2>said; echo $? >code"
    xterm = [require("xterm"), "-u8", "-geometry", "100x30", "-e", "sh", "-c", line]
    subprocess.run(xterm, cwd=cwd, env=env, check=True)
    assert (cwd / "code").read_text() == "0\n", (cwd / "said").read_text()
    return (cwd / "said").read_text()


@pytest.mark.exhaustive
def test_every_scenario_gives_a_conformant_row_in_xterm(display, tmp_path):
    require("zsh")
    flags = ["--workload=ascii", "--strict", "--output=results/report-a.json"]
    said = in_xterm(["run", *QUICK, *flags], tmp_path, display)
    subprocess.run([*VALIDATE, "validate", "results/report-a.json"], cwd=tmp_path, check=True)
    report = json.loads((tmp_path / "results/report-a.json").read_text())
    assert "Skipped" not in said and report["meta"]["terminal"].lower().startswith("xterm")
    rows = rows_of(report)
    assert rows["parse.throughput ascii MBps"]["median"] < rows["pty.ceiling raw MBps"]["median"]
    assert 2 < rows["resource.mem idle MB"]["median"] < 200


@pytest.mark.slow
def test_three_emulators_are_launched_checked_and_charted(display, tmp_path):
    apps = ["xterm", "alacritty", "kitty"]
    for app in apps:
        require(app)
    flags = ["--scenario=parsed-throughput", "--workload=ascii,unicode", "--repeats=1"]
    command = [*TBENCH, "orchestrate", "--apps", ",".join(apps), *QUICK, *flags, "--output-dir=out"]
    subprocess.run(command, cwd=tmp_path, env=display, check=True)
    page = (tmp_path / "out/comparison.html").read_text()
    for app in apps:
        report = json.loads((tmp_path / f"out/{app}.json").read_text())
        assert len(report["results"]) == 2 and report["meta"]["terminal"] in page
        assert report["extensions"]["org.terminalbench.suite"]["window"] == "100x30"


def test_a_launch_that_fails_is_explained(tmp_path):
    require("xterm")
    command = [*TBENCH, "orchestrate", "--apps=xterm", "--launch=other=xterm -e"]
    done = subprocess.run(command, cwd=tmp_path, env=environment(), capture_output=True, text=True)
    assert done.returncode == 1 and "There is no display" in done.stderr
