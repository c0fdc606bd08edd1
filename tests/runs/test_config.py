"""A setting is declared once, and means the same however it is given."""

import json
import shutil
import subprocess
import sys

import pytest

from support.cli import details, evaluate, tbench
from support.images import BASE
from support.tasks import harbor_task

pytestmark = pytest.mark.usefixtures("native")

DECLARED = """
import dataclasses, sys
from terminalbench.core.settings import Effect, positive, setting
from terminalbench.trial import config

@dataclasses.dataclass(frozen=True, kw_only=True)
class TrialConfig(config.TrialConfig):
    patience: float = setting(1.0, positive, "limits --patience X", "a new one", Effect.OVERRIDE)

config.TrialConfig = TrialConfig
import terminalbench
from terminalbench.cli.main import main

if __name__ == "__main__":
    if sys.argv[1] == "library":
        print(terminalbench.evaluate("task", "nop", patience=2).run_dir)
    else:
        sys.exit(main())
"""


def stored(run):
    return json.loads((run / "run.json").read_text())["options"]


def test_one_declaration_gives_a_flag_a_key_an_option_and_a_control(tmp_path):
    def run(*words):
        argv = [sys.executable, "declared.py", *map(str, words)]
        return subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True)

    harbor_task(tmp_path / "task")
    (tmp_path / "declared.py").write_text(DECLARED)
    (tmp_path / "config.yaml").write_text("patience: 2")
    usual, by_flag, by_key = (
        json.loads(run("eval", "task", "nop", "--json", *flags).stdout)["run_dir"]
        for flags in ([], ["--patience=2"], ["--config=config.yaml"])
    )
    assert run("compare", by_flag, by_key, run("library").stdout.strip()).returncode == 0
    assert "/run/overrides/patience" in run("compare", usual, by_flag).stderr
    assert "--patience is not expected" in run("resume", by_flag, "--patience=3").stderr


def test_parameters_from_a_file_and_from_repeated_flags_are_merged(tmp_path):
    harbor_task(tmp_path / "task")
    (tmp_path / "config.yaml").write_text("max_turns: 5\nharness_params: {timeout: 50}")
    flags = ['--harness-params={"command": "true"}', '--harness-params={"args": ["a"]}']
    run = evaluate("task", "command", "--config=config.yaml", *flags, cwd=tmp_path)["run_dir"]
    expected = {"max_turns": 5, "timeout": 50, "command": "true", "args": ["a"]}
    assert stored(run)["harness_params"] == expected
    flags.append('--harness-params={"max_turns": 9}')
    run = evaluate("task", "command", "--config=config.yaml", *flags, cwd=tmp_path)["run_dir"]
    assert stored(run)["harness_params"]["max_turns"] == 9


def test_a_separate_verifier_follows_the_chosen_image_unless_it_has_its_own(tmp_path):
    def attempt(tables, *flags):
        task = harbor_task(tmp_path / "task", image="nowhere.test/absent", tables=tables)
        run = evaluate(task, "nop", "--image", BASE, *flags, cwd=tmp_path, expect=None)["run_dir"]
        [entry] = json.loads((run / "report.json").read_text())["tasks"]
        return details(run, "task")["attempts"][0], entry["controls"]["image"]["value"]

    following, image = attempt('[verifier]\nenvironment_mode = "separate"')
    assert (following["correct"], following["conditions"]["verifier_images"]) == (False, [image])
    _, images = attempt('[verifier.environment]\ndocker_image = "host"')
    assert images.startswith(f"{image} + host")


def test_a_folder_with_the_datasets_name_does_not_mislead_a_resume(tmp_path):
    (tmp_path / "demo").mkdir()
    run = evaluate("demo", "--task=hello-file", cwd=tmp_path)["run_dir"]
    shutil.rmtree(run / "trials")
    harbor_task(tmp_path / "demo/hello-file", solve="false")
    assert "100.0%" in tbench("resume", run, cwd=tmp_path).stdout


def test_a_resume_names_the_tasks_that_were_added_and_leaves_them_out(tmp_path):
    harbor_task(tmp_path / "tasks/first")
    harbor_task(tmp_path / "tasks/first-old")
    run = evaluate("tasks", "--exclude=*-old", cwd=tmp_path)["run_dir"]
    for name in ("second", "third-old"):
        harbor_task(tmp_path / "tasks" / name)
    resumed = tbench("resume", run, cwd=tmp_path)
    assert "(1/1)" in resumed.stdout and "are not part of it: second." in resumed.stderr
