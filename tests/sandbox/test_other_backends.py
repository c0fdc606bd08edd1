"""A back end in a package of its own, found by its entry point."""

import ast
import importlib
import json
import re
import tomllib
from pathlib import Path

import pytest

from support.cli import details, evaluate, tbench
from support.programs import require
from support.tasks import harbor_task, write_files
from terminalbench import backend as public
from terminalbench.sandbox.contract import BasicContract, SealContract

PACKAGE = Path(__file__).with_name("bubblewrap_backend")
PAGE = (Path(__file__).parents[2] / "docs/backends.md").read_text()


@pytest.fixture
def installed(tmp_path):
    """The variables under which the package is as pip would have left it."""
    require("bwrap")
    [(group, points)] = tomllib.loads((PACKAGE / "pyproject.toml").read_text())["project"][
        "entry-points"
    ].items()
    listed = f"[{group}]\n" + "".join(f"{name} = {value}\n" for name, value in points.items())
    site = write_files(
        tmp_path / "site",
        {
            "tbench_bubblewrap.py": (PACKAGE / "tbench_bubblewrap.py").read_text(),
            "tbench_bubblewrap-1.0.dist-info/METADATA": "Name: tbench-bubblewrap",
            "tbench_bubblewrap-1.0.dist-info/entry_points.txt": listed,
        },
    )
    (tmp_path / "tmp").mkdir()
    return {"cwd": tmp_path, "env": {"PYTHONPATH": str(site), "TMPDIR": str(tmp_path / "tmp")}}


class TestBubblewrap(BasicContract, SealContract):
    @pytest.fixture
    async def backend(self, monkeypatch):
        require("bwrap")
        monkeypatch.syspath_prepend(PACKAGE)
        kind = importlib.import_module("tbench_bubblewrap").BubblewrapBackend
        yield (opened := await kind.open(public.BackendContext(kind.Settings())))
        await opened.close()


def test_it_uses_only_documented_names():
    tree = ast.parse((PACKAGE / "tbench_bubblewrap.py").read_text())
    modules = {node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)}
    assert {name for name in modules if "terminalbench" in name} == {"terminalbench.backend"}
    assert [name for name in public.__all__ if not re.search(rf"`(await )?{name}[`(]", PAGE)] == []


def test_it_runs_the_demo_with_the_right_verdicts(installed):
    printed = json.loads(
        tbench("eval", "demo", "oracle,nop", "--env=bubblewrap", "--json", **installed).stdout
    )
    assert [(run["accuracy"], run["errors"]) for run in printed["runs"]] == [(1, 0), (0, 0)]


def test_its_settings_reach_it_and_only_those_that_can_change_a_score_are_controls(
    installed, tmp_path
):
    harbor_task(tmp_path / "task", image="host", solve="cat /proc/sys/kernel/hostname > answer")

    def run(**params):
        flags = ("--env=bubblewrap", "--env-params", json.dumps(params))
        return evaluate("task", *flags, **installed)

    usual, moved, named = run(), run(folder=str(tmp_path)), run(hostname="42")
    assert (usual["accuracy"], named["accuracy"]) == (0, 1)
    [attempt] = details(named["run_dir"], "task")["attempts"]
    assert attempt["conditions"]["backend"] == 'bubblewrap {"hostname": "42"}'
    tbench("compare", usual["run_dir"], moved["run_dir"], **installed)
    assert (
        "backend"
        in tbench("compare", usual["run_dir"], named["run_dir"], expect=None, **installed).stderr
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--env=bubblewrap", '--env-params={"hostnme": "a"}'], "Did you mean 'hostname'?"),
        (["--env=bubblewrap", '--env-params={"hostname": []}'], "hostname: Input should be"),
        (['--env-params={"hostname": "a"}'], "Name that with --env"),
        (["--env=bubblewrp"], "Did you mean 'bubblewrap'?"),
        (["--env=bubblewrap", "--image=debian"], "bubblewrap refuses its image"),
    ],
)
def test_a_mistake_is_named(installed, flags, message):
    assert message in tbench("eval", "demo", *flags, expect=2, **installed).stderr


def test_doctor_and_clean_ask_it(installed, tmp_path):
    (left := tmp_path / "tmp/bubblewrap-99999999-x").mkdir()
    assert re.search(r"ok +bubblewrap a demo task passed", tbench("doctor", **installed).stdout)
    assert "bubblewrap: removed 1 leftover" in tbench("clean", **installed).stdout
    assert not left.exists()
