"""What counts, what is tried again, and what stops a run."""

import gzip
import json
import os
import socket
from pathlib import Path

import pytest

from support.cli import details, evaluate, start, tbench, wait_until, with_model
from support.model_server import HANG, Answer, ModelServer, Status, json_reply, types_then_finishes
from support.tasks import SOLVE, harbor_task
from terminalbench.runs.config import RunConfig
from terminalbench.runs.executors import local_concurrency
from terminalbench.runs.loading import load_tasks
from terminalbench.runs.setup import set_up_run

PRICED = json.dumps({"prices": {"input": 10_000, "output": 10_000}})  # A dollar a call.


def test_an_image_that_cannot_be_had_is_one_fault_in_every_output(tmp_path, env):
    with socket.socket() as closed:  # Bound and not listening, so it refuses.
        closed.bind(("127.0.0.1", 0))
        for name in "abc":
            harbor_task(tmp_path / "tasks" / name)
        harbor_task(tmp_path / "tasks/d", image=f"127.0.0.1:{closed.getsockname()[1]}/absent:1")
        result = tbench(
            "eval", "tasks", *env, "--max-retries=0", "--run-id=x", cwd=tmp_path, expect=1
        )
    run = tmp_path / "results/tasks/oracle/x"
    assert "100.0% of evaluated (3/3), 75.0% of all (3/4)" in result.stdout
    record = details(run, "d")
    [attempt] = record["attempts"]
    assert (record["correct"], record["status"], attempt["reward"]) == (None, "error", None)
    assert attempt["fault"]["party"] == "sandbox" and "absent" in attempt["fault"]["message"]
    assert "**Error:** 1" in (run / "summary.md").read_text()


def test_both_denominators_are_given_and_labelled(tmp_path, env):
    for number, reward in enumerate(["1"] * 4 + ["0"] * 2 + ["nan"] * 4):
        harbor_task(
            tmp_path / f"tasks/t{number}", test=f"echo {reward} > /logs/verifier/reward.txt"
        )
    result = evaluate("tasks", "nop", *env, cwd=tmp_path, expect=1)
    assert (result["total"], result["evaluated"], result["errors"]) == (10, 6, 4)
    assert (result["accuracy"], result["accuracy_all"]) == (pytest.approx(2 / 3), 0.4)
    summary = (result["run_dir"] / "summary.md").read_text()
    assert "66.7% of evaluated" in summary and "40.0% of all" in summary


def test_a_flag_is_named_in_the_details_and_the_summary(tmp_path, native):
    harbor_task(tmp_path / "task", solve=f"{SOLVE}; cp /bin/cat /usr/local/bin/cat")
    run = evaluate("task", cwd=tmp_path)["run_dir"]
    assert details(run, "task")["attempts"][0]["flags"][0]["path"] == "/usr/local/bin/cat"
    assert "/usr/local/bin/cat" in (run / "summary.md").read_text()


@pytest.mark.exhaustive_on_docker
def test_tokens_survive_a_slow_reply_and_no_request_follows_the_deadline(tmp_path, env):
    harbor_task(tmp_path / "task")
    with ModelServer(
        [*[Answer(json_reply("true\n"))] * 3, Answer("late", delay=5, pace=0.5)]
    ) as server:
        result = evaluate("task", *with_model(server), *env, "--agent-timeout=4", cwd=tmp_path)
    [attempt] = details(result["run_dir"], "task")["attempts"]
    metrics = attempt["metrics"]
    assert (metrics["prompt_tokens"] + metrics["completion_tokens"], metrics["cost_usd"]) == (
        300,
        None,
    )
    assert (attempt["stop_reason"], attempt["reward"], server.count) == ("timeout", 0, 4)


def test_an_outage_that_outlasts_the_deadline_is_not_the_agents_failure(tmp_path, native):
    harbor_task(tmp_path / "task")
    with ModelServer(lambda _: Status(503)) as server:
        patient = with_model(server, '{"retry_delay": 0.1, "max_retries": 50}')
        args = ("task", *patient, "--agent-timeout=0.3", "--max-retries=0")
        result = evaluate(*args, cwd=tmp_path, expect=1)
    assert details(result["run_dir"], "task")["attempts"][0]["fault"]["party"] == "model"


def test_a_fault_of_the_model_is_tried_again_and_each_try_stays_on_record(tmp_path, native):
    harbor_task(tmp_path / "task")
    script = [Status(500), json_reply(SOLVE + "\n", duration=0.5), *[json_reply(done=True)] * 2]
    with ModelServer(script) as server:
        result = evaluate("task", *with_model(server), cwd=tmp_path)
    [attempt] = details(result["run_dir"], "task")["attempts"]
    assert attempt["reward"] == 1
    assert [one["fault"] and one["fault"]["party"] for one in attempt["tries"]] == ["model", None]


@pytest.mark.parametrize("refusal", [{"key": "the-right-key"}, {"model": "another"}])
def test_a_bad_key_or_model_stops_the_run_at_the_first_trial(tmp_path, native, refusal):
    harbor_task(tmp_path / "task")
    with ModelServer(types_then_finishes(), **refusal) as server:
        args = ("task", *with_model(server), "--k=445", "--task-concurrency=1")
        result = tbench("eval", *args, "--model-api-key=a-wrong-key", cwd=tmp_path, expect=1)
    assert server.count == 1 and "The run stopped" in result.stderr
    assert "No verdict: 445, of which 444 did not finish" in result.stdout


def test_a_trials_cost_limit_ends_the_agent_and_the_work_is_graded(tmp_path, native):
    harbor_task(tmp_path / "task")
    with ModelServer(lambda _: json_reply(SOLVE + "\n", duration=0.2)) as server:
        result = evaluate("task", *with_model(server, PRICED), "--max-trial-cost=2.5", cwd=tmp_path)
        unpriced = tbench(
            "eval", "task", *with_model(server), "--max-cost=1", cwd=tmp_path, expect=2
        )
    [attempt] = details(result["run_dir"], "task")["attempts"]
    assert (attempt["stop_reason"], attempt["reward"], server.count) == ("max_cost", 1, 3)
    assert "none is known" in unpriced.stderr


def test_a_runs_cost_limit_holds_across_resuming_until_it_is_raised(tmp_path, native):
    harbor_task(tmp_path / "task")
    with ModelServer(types_then_finishes()) as server:  # Two calls a trial.
        args = ("task", *with_model(server, PRICED), "--k=3", "--task-concurrency=1")
        result = evaluate(*args, "--max-cost=2.5", cwd=tmp_path, expect=1)
        assert (result["evaluated"], server.count) == (1, 3)
        assert "--max-cost" in tbench("resume", result["run_dir"], cwd=tmp_path, expect=1).stderr
        assert server.count == 3
        finished = tbench("resume", result["run_dir"], "--max-cost=50", cwd=tmp_path)
    assert server.count == 7 and "Cost: $7.0000" in finished.stdout


def test_a_key_is_in_no_stored_file_or_process_list_and_resume_still_works(tmp_path, env):
    key, tasks_key = "zq81-model-0f3a9c77d1", "mx52-task-" + "7be1" * 45
    harbor_task(
        tmp_path / "task",
        tables='[environment.env]\nSERVICE_TOKEN = "${MY_TOKEN}"',
        test="env; env > /logs/verifier/env.txt; echo 1 > /logs/verifier/reward.txt",
    )
    show = "env; env > /app/dump; cp /app/dump /logs/artifacts; touch /app/$SERVICE_TOKEN\n"
    solving = types_then_finishes(show, duration=0.5)
    variables = {"MY_TOKEN": tasks_key}
    with ModelServer(lambda m: HANG if server.count == 1 else solving(m), key=key) as server:
        args = (
            "task",
            *with_model(server),
            *env,
            "--run-id=x",
            "--model-api-key",
            key,
            "--pass-env=MY_TOKEN",
        )
        with start("eval", *args, cwd=tmp_path, env=variables) as harness:
            wait_until(lambda: server.count)
            listed = b""
            for path in Path("/proc").glob("[0-9]*/cmdline"):
                listed += path.read_bytes() if path.exists() else b""
            harness.terminate()
        assert b"--model-api-key" in listed
        assert key.encode() not in listed and tasks_key.encode() not in listed
        run = tmp_path / "results/task/scripted/x"
        tbench("resume", run, cwd=tmp_path, env=variables | {"OPENAI_API_KEY": key})
    assert "SERVICE_TOKEN=[redacted]" in details(run, "task")["attempts"][0]["verifier"]
    for path in filter(Path.is_file, run.rglob("*")):
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        assert key.encode() not in content and tasks_key[:30].encode() not in content, path


@pytest.mark.parametrize(("free_mb", "expected"), [(100, 1), (3500, 3), (10**9, None)])
async def test_concurrency_follows_the_free_memory(
    native, tmp_path, monkeypatch, free_mb, expected
):
    task = harbor_task(
        tmp_path / "task", environment='memory_mb = 1000\nnetwork_mode = "no-network"'
    )
    options = RunConfig(str(task), env="native")
    async with set_up_run(options, load_tasks(options)) as setup:
        monkeypatch.setattr(type(native), "free_memory_mb", lambda _: free_mb)
        assert local_concurrency(setup) == (expected or max(4, os.cpu_count()))
