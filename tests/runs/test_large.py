"""What a run keeps in memory, and writes, when it has many trials."""

import json
import os
import shutil
import sys
import tracemalloc
from dataclasses import replace

import pytest

from support.cli import evaluate, tbench
from support.tasks import harbor_task
from terminalbench.core.disk_list import DiskList
from terminalbench.reports.validation import load_report
from terminalbench.runs.run import write_outputs
from terminalbench.runs.store import RunStore

TASKS = 20


@pytest.fixture
def failed_run(native, tmp_path):
    harbor_task(tmp_path / "task")
    return tmp_path / evaluate("task", "nop", "--env=native", cwd=tmp_path)["run_dir"]


def multiplied(run, k):
    store, folder = RunStore.open(run), run.with_name(f"of-{k}")
    [task] = store.plan.tasks
    tasks = tuple(replace(task, id=f"task-{number}") for number in range(TASKS))
    larger = RunStore(
        folder, replace(store.plan, tasks=tasks, options=store.plan.options | {"k": k})
    )
    folder.mkdir()
    larger.save_plan(larger.plan)
    for task_id, attempt in larger.slots():
        copy = folder / f"trials/{task_id}/attempt-{attempt}/try-1"
        copy.mkdir(parents=True)
        shutil.copy(run / "trials/task/attempt-1/try-1/result.json", copy)
    return folder


def peak_of_rewriting(run):
    tracemalloc.start()
    try:
        write_outputs(RunStore.open(run))
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.exhaustive
def test_memory_does_not_follow_the_number_of_trials(failed_run, monkeypatch):
    # Paths intern their parts, and Python now and then rebuilds that table of several megabytes.
    monkeypatch.setattr(sys, "intern", str)
    small, large = multiplied(failed_run, 51), multiplied(failed_run, 101)
    peak = peak_of_rewriting(small)
    assert (peak_of_rewriting(large) - peak) / (TASKS * 50) < 500
    assert load_report(large / "report.json")["results"][0]["figures"]["evaluated"] == 2020
    assert "And 1020 more" in (large / "summary.md").read_text()
    details = json.loads((large / "details/task-3.json").read_text())
    assert (details["correct"], details["status"]) == (False, "completed")
    assert [attempt["attempt"] for attempt in details["attempts"]] == [*range(1, 102)]


@pytest.mark.parametrize("room", [0, 300_000, 10**9])
def test_a_spool_gives_all_back_however_little_of_it_fits_the_disk(room, monkeypatch):
    def write(file, content, offset, real=os.pwrite):
        if offset >= room:
            raise OSError(28, "No space left on device")
        return real(file, content[: room - offset], offset)

    monkeypatch.setattr(os, "pwrite", write)
    items = [str(number) * 10_000 for number in range(60)]
    assert list(DiskList(items)) == items


def test_more_runs_than_can_be_compared_are_refused_before_the_first(tmp_path):
    models = ",".join(f"model-{number}" for number in range(101))
    assert "101 runs" in tbench("eval", "demo", "terminus2", models, cwd=tmp_path, expect=2).stderr
    assert not (tmp_path / "results").exists()
