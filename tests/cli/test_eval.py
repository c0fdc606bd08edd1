import json
import os
import pty
import re
import shutil
import subprocess

import pytest

from support.atif import atif_errors
from support.cli import TBENCH, details, evaluate, tbench, with_model
from support.model_server import PROTOCOLS, ModelServer, types_then_finishes
from support.tasks import harbor_task
from support.trials import DEMO

pytestmark = pytest.mark.usefixtures("native")

GREET = "echo 'Hello, terminal!' > hello.txt\n"
SPEC = """\
id: {id}
title: Check a file
repo:
  kind: inline
  files:
    src/value: "{value}"
goal: Make src/value say yes.
acceptanceCommand: grep -q yes src/value
timeoutSeconds: 20
difficulty: trivial
"""


@pytest.mark.parametrize("sandbox", ["auto", "inproc"])
def test_the_demo_passes_with_oracle_and_fails_with_nop(tmp_path, sandbox):
    solved = evaluate("demo", "--env", sandbox, cwd=tmp_path)
    untouched = evaluate("demo", "nop", "--env", sandbox, cwd=tmp_path)
    total = len(list(DEMO.glob("*/task.toml")))
    assert total >= 6
    counts = {"total": total, "evaluated": total, "errors": 0}
    assert solved == {"run_dir": solved["run_dir"], **counts, "accuracy": 1, "accuracy_all": 1}
    assert untouched.items() >= (counts | {"accuracy": 0}).items()
    assert solved["run_dir"].parent == tmp_path / "results/demo/oracle"


def test_a_run_holds_what_the_contract_names(tmp_path):
    run = evaluate("demo", "--task", "hello-*", "--k", 2, "--run-id", "x", cwd=tmp_path)["run_dir"]
    assert run == tmp_path / "results/demo/oracle/x"
    record = details(run, "hello-file")
    assert (record["task_id"], record["correct"], record["status"]) == (
        "hello-file",
        True,
        "completed",
    )
    assert len(record["attempts"]) == 2
    for attempt in record["attempts"]:
        assert (attempt["reward"], attempt["correct"], attempt["fault"]) == (1, True, None)
        assert attempt["stop_reason"] == "completed" and attempt["metrics"]["seconds"]["agent"] > 0
        assert attempt["verifier"] == "ok   hello.txt holds the greeting\n"
        assert attempt["trajectory"]["schema_version"].startswith("ATIF")
        assert attempt["changes"]["files"][0] == {"path": "/app/hello.txt", "kind": "added"}
        assert (run / attempt["folder"] / "terminal.cast").exists()
    summary = (run / "summary.md").read_text()
    for line in ("**Model:**", "**Total:** 2", "**Evaluated:** 2", "**Error:** 0", "accuracy"):
        assert line in summary
    for path in (*run.rglob("*.json"), *run.rglob("*.jsonl"), *run.rglob("*.cast")):
        first = path.read_text() if path.suffix == ".json" else path.read_text().split("\n")[0]
        assert {"format", "version", "schema_version", "wire_version"} & json.loads(first).keys(), (
            path
        )
    again = tbench("eval", "demo", "--run-id", "x", cwd=tmp_path, expect=2)
    assert "tbench resume" in again.stderr


def test_terminus2_solves_a_task_on_each_protocol_and_harbor_accepts_the_record(tmp_path):
    trajectories = []
    for protocol in PROTOCOLS:
        with ModelServer(types_then_finishes(GREET, duration=0.5), key="made-up-key") as server:
            access = ["--model-api-protocol", protocol, "--model-api-key", "made-up-key"]
            result = evaluate(
                "demo", *with_model(server), "--task=hello-file", *access, cwd=tmp_path
            )
        assert result["accuracy"] == 1 and result["run_dir"].parent.name == "scripted"
        assert {request.protocol for request in server.requests} == {protocol}
        [attempt] = details(result["run_dir"], "hello-file")["attempts"]
        assert (attempt["metrics"]["prompt_tokens"], attempt["metrics"]["turns"]) == (240, 3)
        trajectories.append(attempt["trajectory"])
    for agent in ("oracle", "nop"):
        run = evaluate("demo", agent, "--task=hello-file", cwd=tmp_path)["run_dir"]
        trajectories.append(details(run, "hello-file")["attempts"][0]["trajectory"])
    assert atif_errors(trajectories, tmp_path) == [[]] * 5


@pytest.mark.parametrize(("value", "code"), [("yes", 0), ("no", 1)])
def test_a_taskspec_file_exits_with_its_verdict(tmp_path, value, code):
    (tmp_path / "task.yaml").write_text(SPEC.format(id="../a/b", value=value))
    result = evaluate("task.yaml", command="run", cwd=tmp_path, expect=code)
    [stored] = (result["run_dir"] / "details").iterdir()
    assert json.loads(stored.read_text())["task_id"] == "../a/b"
    assert result["run_dir"].is_relative_to(tmp_path / "results")
    tbench("run", "task.yaml", "--sandbox", "inproc", cwd=tmp_path, expect=code)


def test_a_task_saved_on_windows_beside_stray_files_gives_the_same_verdicts(tmp_path):
    task = shutil.copytree(DEMO / "join-orders", tmp_path / "my tasks" / "tâche un")
    for path in (path for path in task.rglob("*") if path.suffix in (".toml", ".md", ".sh")):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
        path.chmod(0o644)
    (task.parent / "__MACOSX").mkdir()
    (task.parent / "Thumbs.db").write_bytes(b"\0")
    result = evaluate("my tasks", cwd=tmp_path)
    assert details(result["run_dir"], "tâche un")["correct"] is True
    assert evaluate("my tasks", "nop", cwd=tmp_path)["accuracy"] == 0
    data = next(task.rglob("*.csv"))
    data.write_bytes(data.read_bytes().replace(b"\n", b"\r\n"))
    said = tbench("eval", "my tasks", cwd=tmp_path).stderr
    assert data.name in said and "dos2unix" in said


def test_a_broken_or_refused_task_stops_everything_before_any_model_call(tmp_path):
    harbor_task(tmp_path / "tasks/good")
    harbor_task(tmp_path / "tasks/odd", environment='cpus = "many"')
    with ModelServer([]) as server:
        broken = tbench("eval", "tasks", *with_model(server), cwd=tmp_path, expect=2)
        assert "odd/task.toml" in broken.stderr and "environment.cpus" in broken.stderr
        harbor_task(tmp_path / "tasks/odd", environment="gpus = 1")
        refused = tbench("eval", "tasks", *with_model(server), cwd=tmp_path, expect=2)
        assert "odd: native refuses" in refused.stderr and "gpus" in refused.stderr
    assert server.count == 0 and not (tmp_path / "results").exists()


def test_more_cpus_than_exist_is_a_warning_and_both_limits_are_recorded(tmp_path, env):
    greedy = 'network_mode = "no-network"\nworkdir = "/app"\ncpus = 4096'
    harbor_task(tmp_path / "task", environment=greedy)
    result = tbench("eval", "task", *env, "--k", 2, "--run-id", "x", cwd=tmp_path)
    assert len(re.findall("warning: .*cpus", result.stderr)) == 1
    conditions = details(tmp_path / "results/task/oracle/x", "task")["attempts"][0]["conditions"]
    assert conditions["declared"]["cpus"] == 4096 != conditions["enforced"]["cpus"]


def test_flags_win_over_the_config_file_key_by_key(tmp_path):
    (tmp_path / "config.yaml").write_text(
        "benchmark:\n  params:\n    sample_ids: [hello-file]\n    execute_timeout_multiplier: 2\n"
        "    verifier_timeout_multiplier: 3\nharness:\n  params: {max_turns: 1, timeout: 50}\n"
        "model_api_key: ${MY_KEY}\n"
    )
    with ModelServer(
        types_then_finishes("true\n", "true\n", "true\n"), key="made-up-key"
    ) as server:
        result = evaluate(
            *("demo", *with_model(server), "--config", "config.yaml"),
            *("--benchmark-params", '{"verifier_timeout_multiplier": 8}'),
            *("--harness-params", '{"max_turns": 2}'),
            cwd=tmp_path,
            env={"MY_KEY": "made-up-key"},
        )
    [attempt] = details(result["run_dir"], "hello-file")["attempts"]
    assert (result["total"], attempt["stop_reason"], server.count) == (1, "max_turns", 2)
    conditions = attempt["conditions"]
    assert (conditions["agent_timeouts"], conditions["verifier_timeouts"]) == ([100], [240])


def test_fail_under_sets_the_exit_code(tmp_path):
    tbench("eval", "demo", "nop", "--task=hello-file", "--fail-under", 0.5, cwd=tmp_path, expect=1)


def test_a_dry_run_says_what_would_run_and_writes_nothing(tmp_path):
    result = tbench("eval", "demo", "--dry-run", "--k", 3, "--task", "h*", cwd=tmp_path)
    assert result.stdout.startswith("hello-file\tnative\thost\t300\t30\nWould run 3 trials")
    assert list(tmp_path.iterdir()) == []


def test_a_pipe_gets_plain_lines_and_a_terminal_a_table(tmp_path):
    test = r"printf 'FAIL \033]0;title\007[bold]no answer\n'; echo 0 > /logs/verifier/reward.txt"
    harbor_task(tmp_path / "task", test=test)
    piped = tbench("eval", "task", cwd=tmp_path).stdout
    assert re.match(r"\[1/1\] fail  task \(\d+\.\d s\)  FAIL \[bold\]no answer\n", piped)
    assert "0.0% of evaluated (0/1), 0.0% of all (0/1)" in piped

    ours, theirs = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    variables = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    with subprocess.Popen([*TBENCH, "eval", "task"], cwd=tmp_path, env=variables, **streams):
        os.close(theirs)
        shown = b""
        with open(ours, "rb", buffering=0) as screen, pytest.raises(OSError, match="Input/output"):
            while True:
                shown += screen.read(4096)
    text = re.sub(r"\x1b\[[\d;?]*\w", "", shown.decode())
    assert "0 passed" in text and "title" not in text
    assert re.search(r"task +fail +0 +\d+\.\d s +FAIL \[bold\]no answer", text)
