import dataclasses
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import terminalbench as tb
from support.cli import evaluate, processes_with, wait_until
from support.git_server import GitServer
from support.images import BASE
from support.model_server import ModelServer, Status, calls, calls_then_finishes
from support.tasks import harbor_task

PAGE = (Path(__file__).parents[2] / "docs/library.md").read_text()
GREET = "echo 'Hello, terminal!' > hello.txt"
DOCUMENT = {
    "id": "value",
    "title": "Check a file",
    "repo": {"kind": "inline", "files": {"src/value": "no", "old": ""}},
    "goal": "Make src/value say yes.",
    "acceptanceCommand": "cat src/value; touch tested; grep -q yes src/value || exit 3",
    "timeoutSeconds": 20,
    "difficulty": "trivial",
}
SPEC = tb.parse_task_spec(DOCUMENT)


@pytest.fixture
def task():
    with tb.materialize_task(SPEC) as loaded:
        yield loaded
    assert not loaded.workspace_root.exists()


@pytest.mark.parametrize(("number", "start"), [(0, "1.0 /"), (1, "1.0\n"), (2, "failed aligned\n")])
def test_the_examples_of_the_docs_run(native, tmp_path, number, start):
    examples = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    assert len(examples) == 3
    script = [GREET] if number == 1 else calls_then_finishes(calls("bash", command=GREET))
    with ModelServer(script) as server:
        env = os.environ | {"OPENAI_BASE_URL": server.url}
        argv = [sys.executable, "-c", examples[number]]
        assert subprocess.check_output(argv, cwd=tmp_path, env=env, text=True).startswith(start)


def test_a_spec_is_the_same_from_text_data_and_a_file(tmp_path):
    (tmp_path / "spec.json").write_text("\ufeff" + json.dumps(DOCUMENT))
    with tb.load_task(tmp_path / "spec.json") as loaded:
        assert loaded.spec == SPEC == tb.parse_task_spec(json.dumps(DOCUMENT))
        assert (loaded.workspace_root / "src/value").read_text() == "no"


def test_data_is_read_as_its_file_would_be():
    files = {404: "gone"}
    spec = tb.parse_task_spec(DOCUMENT | {"repo": {"kind": "inline", "files": files}})
    files.clear()
    assert spec.repo["files"] == {"404": "gone"}
    with pytest.raises(tb.UsageError, match="half of a character"):
        tb.parse_task_spec(DOCUMENT | {"goal": "\ud800"})
    with pytest.raises(tb.UsageError, match="Give a file to load_task"):
        tb.parse_task_spec(Path("spec.yaml"))


def test_a_bad_spec_is_refused_also_when_made_by_hand():
    with pytest.raises(tb.UsageError, match="timeoutSeconds"):
        tb.parse_task_spec(DOCUMENT | {"timeoutSeconds": 0})
    escaping = dataclasses.replace(SPEC, repo={"kind": "inline", "files": {"../out": ""}})
    with pytest.raises(tb.UsageError, match="inside the workspace"):
        tb.materialize_task(escaping)


def test_a_repository_is_fetched_when_materialized_and_not_before(tmp_path):
    with GitServer(tmp_path) as server:
        server.commit("repo", {"a": "first"})
        server.commit("repo", {"a": "second"}, branch="other")
        repo = {"kind": "git", "url": f"{server.url}/repo", "ref": "other"}
        spec = tb.parse_task_spec(DOCUMENT | {"repo": repo})
        assert not server.requests
        with tb.materialize_task(spec) as loaded:
            assert (loaded.workspace_root / "a").read_text() == "second"


@pytest.mark.parametrize(
    ("backend", "mode"),
    [("native", "native"), ("docker", "harbor"), ("native", "inproc")],
    indirect=["backend"],
)
async def test_a_session_leaves_the_agents_work_in_the_workspace(backend, task, mode):
    place = {"sandbox_mode": mode, "image": None if mode == "inproc" else BASE}
    root = task.workspace_root
    before = await tb.run_acceptance(SPEC, root, **place)
    assert (before.verdict.kind, before.exit_code, before.output) == ("failed", 3, "no")
    assert not (root / "tested").exists()

    (root / "src/private").touch(0o600)
    work = "echo yes > src/value; rm old; ln -s src/value near; ln -s /etc/passwd far"
    with ModelServer(calls_then_finishes(calls("bash", command=work))) as server:
        provider = tb.Provider("scripted", server.url)
        session, agent = tb.make_terminal_bench_blueprint(SPEC, root, provider, **place)
        result = await session.run(agent)
    assert (result.verdict.kind, result.exit_code, result.stop_reason) == (
        "aligned",
        0,
        "completed",
    )
    assert sorted(os.listdir(root)) == ["near", "src", "tested"]
    assert (root / "src/private").stat().st_mode & 0o777 == 0o600
    assert (await tb.make_acceptance_evaluator(SPEC, root, **place)()).kind == "aligned"


@pytest.mark.parametrize(
    ("command", "reason"), [("sleep 30", "within 1 s"), ("head -c 4200000 /dev/zero", "4 MiB")]
)
async def test_acceptance_past_a_limit_fails(native, task, command, reason):
    spec = dataclasses.replace(
        SPEC, acceptance_command=command, timeout_seconds=1 + 9 * ("MiB" in reason)
    )
    result = await tb.run_acceptance(spec, task.workspace_root)
    assert result.verdict.kind == "failed" and result.exit_code and reason in result.verdict.reason


async def test_a_session_with_no_verdict_raises(native, task):
    with ModelServer([Status(401)]) as server, pytest.raises(tb.Fault) as raised:
        await tb.build_session(SPEC, task.workspace_root, tb.Provider("m", server.url)).run()
    assert raised.value.party == "model"


async def test_the_blocking_call_works_inside_a_running_loop(native, tmp_path):
    run = tb.evaluate(harbor_task(tmp_path / "task"), "nop", results_dir=tmp_path, k=2)
    assert (run.total, run.accuracy, run.stopped) == (2, 0, None)
    assert [(trial.attempt, trial.correct) for trial in run.trials] == [(1, False), (2, False)]
    assert run.details("task")["status"] == "completed"
    with pytest.raises(tb.UsageError, match="Did you mean 'task_concurrency'"):
        await tb.evaluate_async("demo", concurrency=2)
    with pytest.raises(tb.UsageError, match="no option 'fail_under'"):
        await tb.evaluate_async("demo", fail_under=1)


def test_interrupting_the_blocking_call_leaves_a_run_to_resume(native, tmp_path):
    task = harbor_task(tmp_path / "task", solve="sleep 2.71828; echo 42 > answer")
    code = "import terminalbench; terminalbench.evaluate('task', run_id='x')"
    with subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path) as child:
        wait_until(lambda: processes_with("2.71828"))
        child.send_signal(signal.SIGINT)
    assert child.returncode == -signal.SIGINT and not processes_with("2.71828")
    run = tmp_path / "results" / task.name / "oracle/x"
    assert evaluate(run, command="resume", cwd=tmp_path)["accuracy"] == 1
