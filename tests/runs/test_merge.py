"""Shards make one run, or are refused by name."""

import json
import shutil
from pathlib import Path

import pytest

from support.cli import details
from support.experiments import contents, rewards, run, run_json, write_task
from support.tasks import reward_if


@pytest.fixture(scope="module")
def made(native_image, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("shards"))
        for name in "abc":
            write_task(name, solve="true" if name == "b" else "echo 42 > answer")
        shutil.copytree("tasks", "elsewhere")
        for tasks, part in (("tasks", 1), ("elsewhere", 2)):
            Path(run_json("eval", tasks, f"--shard={part}/2")["run_dir"]).rename(f"part{part}")
    return folder


@pytest.fixture(autouse=True)
def here(made, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(made, tmp_path / "work"))


def is_whole(folder):
    return json.loads(Path(folder, "report.json").read_text())["run"]["whole_dataset"]["value"]


def test_shards_make_a_whole_run_that_shares_nothing_with_them():
    before = contents("part1") | contents("part2")
    assert run_json("merge", "part2", "part1", "-o", "whole")["total"] == 3
    assert [*rewards("whole").items()] == [("a", [1]), ("b", [0]), ("c", [1])]
    assert is_whole("whole") and not is_whole("part1")
    assert details(Path("whole"), "b")["attempts"][0]["origin"]["run"].endswith("part2")
    assert {path.stat().st_nlink for path in Path("whole").rglob("*") if path.is_file()} == {1}
    write_task("b", test=reward_if("true"))
    assert run_json("regrade", "whole", "--tasks=tasks")["accuracy"] == 1
    assert contents("part1") | contents("part2") == before


def test_an_unfinished_part_leaves_the_run_unfinished():
    shutil.rmtree("part1/trials/c")
    assert "tbench resume" in run("merge", "part1", "part2", "-o", "whole", expect=1).err
    assert run_json("resume", "whole")["evaluated"] == 3


def edited(name, change):
    document = json.loads((path := Path("part2", name)).read_text())
    change(document)
    path.write_text(json.dumps(document))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda plan: plan["options"].update(k=2), "part2 differs from part1 in k."),
        (lambda plan: plan["options"].update(override_cpus=1), "in override_cpus."),
        (lambda plan: plan["agent"].update(name="nop"), "in harness."),
        (lambda plan: plan["options"].update(shard="2/3"), "the number of shards"),
        (lambda plan: plan["shard_of"].update(a="other"), "in the tasks a."),
        (lambda plan: plan.update(retry={"turn": 2}), "part2: is a retry"),
    ],
)
def test_unlike_parts_are_refused(change, cause):
    edited("run.json", change)
    assert cause in run("merge", "part1", "part2", "-o", "whole", expect=2).err
    assert not Path("whole").exists()


def test_so_are_missing_and_overlapping_parts_other_images_and_a_used_output():
    def refusal(*parts, output="whole"):
        return run("merge", *parts, "-o", output, expect=2).err

    assert "The shard 2/2 is missing" in refusal("part1")
    assert "both have a, c." in refusal("part1", "part2", "part1")
    assert "tasks: exists" in refusal("part1", "part2", output="tasks")
    under_a_file = refusal("part1", "part2", output="tasks/a/task.toml/whole")
    assert "Not a directory. Choose another --output." in under_a_file
    assert "lies within part1" in refusal("part1", "part2", output="part1/whole")
    edited("images.json", lambda pins: pins.update(images=dict.fromkeys(pins["images"], "other")))
    assert "had other versions of" in refusal("part1", "part2")


def test_chosen_tasks_merge_but_never_into_a_whole_dataset():
    parts = [run_json("eval", "tasks", "nop", "--task", name)["run_dir"] for name in "ab"]
    run("merge", *parts, "-o", "some")
    assert rewards("some") == {"a": [0], "b": [0]} and not is_whole("some")


@pytest.mark.parametrize("shard", ["0/2", "3/2", "1", "1/4", "a/b"])
def test_a_shard_that_cannot_be_is_refused(shard):
    assert "--shard" in run("eval", "tasks", "--shard", shard, "--dry-run", expect=2).err
