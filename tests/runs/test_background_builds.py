"""A task that waits for its image holds no place that a ready task could use."""

import json
import uuid

import pytest

from support.cli import evaluate
from support.tasks import harbor_task

pytestmark = pytest.mark.usefixtures("native_image")


def finished(run_dir):
    events = map(json.loads, (run_dir / "events.jsonl").read_text().splitlines())
    return [(one["task"], one["fault"]) for one in events if "fault" in one]


@pytest.mark.parametrize(
    ("flags", "order"), [((), ["b-ready", "a-built"]), (("--max-cost", 1), ["a-built", "b-ready"])]
)
def test_a_ready_task_goes_first_unless_a_budget_may_end_the_run(tmp_path, flags, order):
    harbor_task(tmp_path / "tasks/a-built", dockerfile=f"RUN echo {uuid.uuid4()} > /new")
    harbor_task(tmp_path / "tasks/b-ready")
    harbor_task(tmp_path / "tasks/c-broken", dockerfile="RUN false")
    result = evaluate("tasks", "oracle", "--task-concurrency", 1, *flags, cwd=tmp_path, expect=None)
    assert finished(result["run_dir"]) == [*((task, None) for task in order), ("c-broken", "task")]
