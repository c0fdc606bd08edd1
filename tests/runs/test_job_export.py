"""A run that is exported as Harbor's job opens in Harbor, and keeps its score."""

import json
import os
import shutil
import socket
import subprocess
from contextlib import suppress
from urllib.request import ProxyHandler, build_opener

import pytest

from support import harbor
from support.cli import evaluate, tbench, wait_until, with_model
from support.model_server import ModelServer, types_then_finishes
from support.programs import require
from support.tasks import ANSWERED, SOLVE, harbor_task
from terminalbench.runs.jobs.job_folder import write_job
from terminalbench.runs.store import RunStore

PRICES = json.dumps({"prices": {"input": 1000, "output": 2000}})


@pytest.fixture(scope="module")
def runs(native_image, tmp_path_factory):
    """A pass, a failure, a timeout, a fault and an attempt that never ran; then `nop`."""
    top = tmp_path_factory.mktemp("runs")
    named = """echo '{"reward": 0.5, "style": 0.25}' > /logs/verifier/reward.json"""
    harbor_task(top / "tasks/passes", test=f"echo checked\n{ANSWERED}", root='artifacts=["answer"]')
    harbor_task(top / "tasks/partly", test=named)
    harbor_task(top / "tasks/slow", test=named, tables="[agent]\ntimeout_sec = 0.01")
    harbor_task(top / "tasks/broken", test="true")
    harbor_task(top / "tasks/unrun")
    with ModelServer(types_then_finishes(SOLVE + "\n")) as server:
        first = evaluate("tasks", *with_model(server, PRICES), cwd=top, expect=1)["run_dir"]
    shutil.rmtree(first / "trials/unrun")
    return first, evaluate("tasks", "nop", "--task", "passes", "--k", 2, cwd=top)["run_dir"]


@pytest.fixture(scope="module")
def job(runs, tmp_path_factory):
    top = tmp_path_factory.mktemp("exported")
    tbench("export", *runs, "--format", "harbor", "-o", "jobs/both", cwd=top)
    return top / "jobs/both"


def read(path):
    return json.loads(path.read_text())


def test_trials_keep_their_rewards_faults_usage_and_files(runs, job):
    results = {path.parent.name: read(path) for path in job.glob("*/result.json")}
    assert {
        name: (result["verifier_result"], (result["exception_info"] or {}).get("exception_type"))
        for name, result in results.items()
    } == {
        "passes__1": ({"rewards": {"reward": 1, "raw_reward": 1}}, None),
        "passes__2": ({"rewards": {"reward": 0, "raw_reward": 0}}, None),
        "passes__3": ({"rewards": {"reward": 0, "raw_reward": 0}}, None),
        "partly__1": ({"rewards": {"reward": 0.5, "raw_reward": 0.5, "style": 0.25}}, None),
        "slow__1": (results["partly__1"]["verifier_result"], "AgentTimeoutError"),
        "broken__1": (None, "RewardFileNotFoundError"),
        "unrun__1": (None, "CancelledError"),
    }
    passed, ours = results["passes__1"], runs[0] / "trials/passes/attempt-1/try-1"
    metrics = read(ours / "result.json")["metrics"]
    assert passed["agent_result"]["cost_usd"] == metrics["cost_usd"] > 0
    assert passed["agent_result"]["n_input_tokens"] == metrics["prompt_tokens"] > 0
    assert passed["started_at"] < passed["agent_execution"]["finished_at"] < passed["finished_at"]
    assert read(job / "passes__1/agent/trajectory.json") == read(ours / "trajectory.json")
    assert "checked" in (job / "passes__1/verifier/test-stdout.txt").read_text()
    assert (job / "passes__1/artifacts/answer").read_text() == "42\n"


def test_means_leave_out_trials_with_no_verdict(runs, job, tmp_path):
    def means(job):
        return read(job / "result.json")["stats"]["evals"]["terminus2__scripted__tasks"]["metrics"]

    assert means(job) == [{"reward": 2 / 3, "raw_reward": 2 / 3, "style": 0.5 / 3}]
    run = shutil.copytree(runs[0], tmp_path / "run")
    for name in ("passes", "partly", "slow"):
        shutil.rmtree(run / "trials" / name)
    write_job([RunStore.open(run)], tmp_path / "job")
    assert means(tmp_path / "job") == []


def test_import_reads_it_back_to_the_same_accuracy(job, tmp_path):
    lines = tbench("import", job, "--json", cwd=tmp_path).stdout.splitlines()
    names = ("total", "evaluated", "accuracy", "accuracy_all")
    figures = [[json.loads(line)[name] for name in names] for line in lines]
    assert figures == [[5, 3, pytest.approx(1 / 3, abs=1e-4), 0.2], [2, 2, 0, 0]]


def test_a_pass_that_was_taken_back_is_a_failure_and_no_link_is_followed(runs, tmp_path):
    run = shutil.copytree(runs[0], tmp_path / "run")
    folder = run / "trials/passes/attempt-1/try-1"
    (folder / "result.json").write_text(json.dumps(read(folder / "result.json") | {"reward": 0}))
    (tmp_path / "private").write_text("mine")
    (folder / "artifacts/link").symlink_to(tmp_path / "private")
    tbench("export", run, "--format", "harbor", "-o", "job", cwd=tmp_path)
    rewards = read(tmp_path / "job/passes__1/result.json")["verifier_result"]["rewards"]
    assert rewards == {"reward": 0, "raw_reward": 1}
    assert os.listdir(tmp_path / "job/passes__1/artifacts") == ["answer"]


def test_nothing_is_written_over(runs, job):
    for flags, message in [(["-o", job], "exists"), ([], "--output jobs/my-job")]:
        said = tbench("export", runs[0], "--format", "harbor", *flags, cwd=job, expect=2)
        assert message in said.stderr
    assert os.listdir(job.parent) == ["both"]


READ_BY_HARBOR = """
import sys
from pathlib import Path
from harbor.metrics.mean import Mean
from harbor.models.job.config import JobConfig
from harbor.models.job.result import JobResult, JobStats
from harbor.models.trajectories import Trajectory
from harbor.models.trial.config import TrialConfig
from harbor.models.trial.result import TrialResult

def read(model, pattern):
    files = sorted(Path(sys.argv[1]).glob(pattern))
    return [model.model_validate_json(file.read_text()) for file in files]

assert read(JobConfig, "config.json") and read(TrialConfig, "*/config.json")
assert read(Trajectory, "*/agent/trajectory.json")
print(read(JobResult, "result.json")[0].stats.model_dump_json())
stats = JobStats.from_trial_results(trials := read(TrialResult, "*/result.json"))
for name, group in stats.evals.items():
    judged = [t for t in trials if t.reward_valid and name.startswith(t.agent_info.name)]
    group.metrics.append(Mean().compute([t.verifier_result.rewards for t in judged]))
print(stats.model_dump_json())
"""


@pytest.mark.slow
def test_harbors_models_read_it_and_count_alike(job):
    said = subprocess.check_output([harbor.python(), "-c", READ_BY_HARBOR, job], env=harbor.ENVIRON)
    ours, theirs = map(json.loads, said.splitlines())
    assert ours == theirs | {"cost_usd": pytest.approx(theirs["cost_usd"])}


@pytest.mark.slow
def test_harbors_viewer_serves_it(job, tmp_path):
    def get(path):
        with suppress(OSError), build_opener(ProxyHandler({})).open(f"{url}/api/{path}") as reply:
            return json.load(reply)

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    argv = [require("harbor"), "view", job.parent, "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(
        [*argv, "--no-build"], env=harbor.ENVIRON | {"HOME": str(tmp_path)}
    ) as viewer:
        try:
            wait_until(lambda: get("health"))
            [listed] = get("jobs")["items"]
            assert (listed["name"], listed["n_total_trials"]) == ("both", 7)
            assert (listed["agents"], listed["datasets"]) == (["nop", "terminus2"], ["tasks"])
            rewards = {one["name"]: one["reward"] for one in get("jobs/both/trials")["items"]}
            assert (len(rewards), rewards["passes__1"], rewards["partly__1"]) == (7, 1, 0.5)
            assert len(get("jobs/both/tasks")["items"]) == 6
            trial = "jobs/both/trials/passes__1"
            assert get(trial)["reward_valid"] is True
            assert SOLVE in json.dumps(get(f"{trial}/trajectory")["steps"])
            assert "checked" in get(f"{trial}/verifier-output")["stdout"]
        finally:
            viewer.terminate()
