"""The demo tasks, run as plain processes in a temporary folder."""

import os
import subprocess

import pytest

from terminalbench.tasks.datasets.resolve import resolve_tasks
from terminalbench.tasks.grading import grade
from terminalbench.tasks.network import NO_NETWORK
from terminalbench.tasks.tree import Tree

# For each task, edits that turn its solution into a mistake that one could really make.
MISTAKES = {
    "count-server-errors": [("$9 ~ /^5/", "/ 50[0-9]/"), ("$9 ~ /^5/", "$9 == 500")],
    "edit-config": [("/^\\[database\\]/,/^\\[replica\\]/", "")],
    "fix-backup-script": [("[[ -f $file ]] || continue", ""), ("mkdir -p", "mkdir")],
    "hello-file": [("terminal!", "terminal")],
    "join-orders": [('$5 != "cancelled"', ""), ("id in name", "id in total")],
    "order-services": [("service < first", "service > first"), ("exit 1", "break")],
    "pack-release": [("chmod +x", "ls"), ("=cache", "='cache*'"), ("-czf", "-cf")],
    "remove-duplicates": [("| sort", "| sort -r"), ('sha256sum < "$file"', 'wc -c < "$file"')],
}


@pytest.fixture(scope="module")
def demo():
    return {task.id: task for task in resolve_tasks("demo").tasks}


def attempt(task, script, folder):
    task.environment.files.get(".", Tree()).write_to(folder / "app")
    task.steps[0].verifier.files.write_to(folder / "tests")
    (folder / "verifier").mkdir()
    variables = {"PATH": os.defpath, "TBENCH_LOGS": str(folder), "TMPDIR": str(folder)}
    where = {"cwd": folder / "app", "env": variables, "text": True}
    subprocess.run(["bash", "-c", script], check=True, **where)
    output = subprocess.check_output([folder / "tests/test.sh"], **where)
    reward = (folder / "verifier/reward.txt").read_bytes()
    return grade("reward-file", output=output, exit_code=0, reward_files={"reward.txt": reward})


def test_they_need_nothing(demo):
    assert set(demo) == set(MISTAKES)
    for task in demo.values():
        assert (task.environment.image, task.environment.network) == ("host", NO_NETWORK)
        assert (task.requirements, task.warnings) == ((), ())


@pytest.mark.parametrize("name", MISTAKES)
def test_only_the_right_answer_passes(demo, name, tmp_path):
    task = demo[name]
    solution = task.steps[0].solution.files.entries[0].content.decode()
    assert attempt(task, solution, tmp_path / "the oracle").reward == 1
    for number, script in enumerate(["", *(solution.replace(*edit) for edit in MISTAKES[name])]):
        result = attempt(task, script, tmp_path / str(number))
        assert result.reward == 0, script
        assert result.reason.startswith("FAIL ")
