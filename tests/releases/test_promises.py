"""Each folder here is a release: its flags, and a run that it stored. None is ever edited."""

import csv
import json
import shutil
from pathlib import Path

import pytest

from support.cli import details, tbench
from terminalbench.cli.completion import all_actions
from terminalbench.cli.main import Parser, load
from terminalbench.runs.run import write_outputs
from terminalbench.runs.store import RunStore
from terminalbench.viewer.catalogue import WatchedRun

RELEASES = sorted(flags.parent for flags in Path(__file__).parent.glob("*/flags.txt"))

pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)


def flags_of(command):
    load(command).configure(parser := Parser())
    return {flag for action in all_actions(parser) for flag in action.option_strings}


def test_its_commands_still_take_its_flags(release):
    for command, *flags in map(str.split, (release / "flags.txt").read_text().splitlines()):
        assert set(flags) <= flags_of(command), command


def test_its_run_opens_whole(release, tmp_path):
    run = shutil.copytree(release / "run", tmp_path / "run")

    def said(*words):
        return tbench(*words, cwd=tmp_path).stdout

    shown = said("show", run, "edit-config", "--all")
    for part in ("fail, reward 0", "> echo colour = red", "+colour = red", "Tokens: 160 in"):
        assert part in shown
    rows = csv.DictReader(said("export", run, "--format=csv").splitlines())
    assert {row["task"]: row["outcome"] for row in rows} == {
        "edit-config": "fail",
        "hello-file": "pass",
    }
    assert "hello.txt" in json.loads(said("export", run))["messages"][1]["content"]
    assert "+colour = red" in json.dumps(WatchedRun(run).attempt_view(("edit-config", 1)))

    shutil.rmtree(run / "details")
    write_outputs(RunStore.open(run))
    [then], [now] = (details(at, "edit-config")["attempts"] for at in (release / "run", run))
    assert then.items() <= now.items()
    assert "50.0%" in said("compare", release / "run", run, "--output=-")
