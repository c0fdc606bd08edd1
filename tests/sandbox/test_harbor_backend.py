"""`--env harbor:NAME`, on Harbor's real Docker environment. No hosted service is ever reached."""

import json
import os
import signal
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest

from support import harbor
from support.cli import TBENCH, details, evaluate, tbench, wait_until, with_model
from support.docker import docker_environ
from support.harbor_containers import containers_with
from support.model_server import ModelServer, calls, calls_then_finishes, types_then_finishes
from support.tasks import SOLVE, harbor_task, write_files
from terminalbench.sandbox.harbor import definition
from terminalbench.tasks.task import Build, Environment
from terminalbench.tasks.tree import Tree

TESTS = Path(__file__).parents[1]
OURS = "harbor:support.harbor_environments"
ONLINE = 'workdir = "/app"'  # Harbor's Docker would pull images to close the network.
on_docker = pytest.mark.parametrize("backend", ["docker"], indirect=True)


def beside_harbor(**variables):
    path = os.pathsep.join([harbor.ENVIRON["PYTHONPATH"], str(TESTS)])
    return harbor.with_harbor(docker_environ(PYTHONPATH=path, **variables))


def results(run):
    return [json.loads(path.read_text()) for path in sorted(run["run_dir"].rglob("result.json"))]


@pytest.mark.skipif(bool(find_spec("harbor")), reason="Harbor is installed")
def test_without_harbor_the_extra_is_named(tmp_path):
    said = tbench("eval", "demo", "oracle", "--env", "harbor:modal", cwd=tmp_path, expect=2).stderr
    assert "--env harbor:modal needs Harbor" in said and "'.[harbor]'" in said


def test_what_harbor_cannot_be_told_is_refused_by_name():
    build = Build(Tree(), "FROM base", {"A": "1"})
    environment = Environment(build, command=("serve",), hostname="db", tmpfs={"/t": ()})
    refused = [one.setting for one in definition.refusals(environment)]
    assert refused == ["its own entrypoint or command", "build arguments", "hostname", "tmpfs"]
    assert not definition.refusals(Environment("base", command=("sh", "-c", "sleep infinity")))


@pytest.mark.slow
@on_docker
def test_a_program_solves_a_task_through_the_gateway(backend, tmp_path):
    task = harbor_task(tmp_path / "task", environment=f'{ONLINE}\nenv = {{MARK = "{tmp_path}"}}')
    request = r"POST /v1/chat/completions HTTP/1.0\r\nAuthorization: Bearer %s\r\n"
    command = f"""
        body='{{"model": "scripted", "messages": [{{"role": "user", "content": "hi"}}]}}'
        port=${{OPENAI_BASE_URL##*:}}; exec 3<>/dev/tcp/127.0.0.1/${{port%%/*}}
        printf '{request}Content-Length: %d\\r\\n\\r\\n%s' $OPENAI_API_KEY ${{#body}} "$body" >&3
        grep -o 'is 42' <&3 | cut -c4- > answer; echo $OPENAI_API_KEY > key
    """
    with ModelServer(["It is 42"], key="made-up-key") as server:
        printed = tbench(
            *("eval", task, "command", "scripted", "--env", "harbor:docker", "--json"),
            *("--model-base-url", server.url, "--model-api-key", "made-up-key"),
            *("--harness-params", json.dumps({"command": command})),
            cwd=tmp_path,
            **beside_harbor(),
        )
    [result] = results({"run_dir": Path(json.loads(printed.stdout)["run_dir"])})
    assert (result["reward"], result["metrics"]["turns"]) == (1, 1)
    assert [file["path"] for file in result["changes"]["files"]] == ["/app/answer", "/app/key"]
    assert result["changes"]["kept"] and result["changes"]["processes"] == []
    assert result["conditions"]["backend"].startswith("harbor:docker without sealed tests, closed")
    assert printed.stderr.count("runs without sealed tests") == 1
    assert not containers_with(str(tmp_path))


@pytest.mark.exhaustive
@pytest.mark.timeout(3600)
@on_docker
def test_the_contract_and_what_is_left_of_the_seal(backend):
    argv = [harbor.python(), "-m", "pytest", "-q", Path(__file__).with_name("harbor_contract.py")]
    assert subprocess.run(argv, env=beside_harbor()["env"]).returncode == 0


@pytest.mark.exhaustive
@on_docker
@pytest.mark.parametrize("agent", ["oracle", "terminus2", "tools", "mine.py:Mine"])
def test_each_agent_passes_and_is_regraded(backend, tmp_path, agent):
    task = harbor_task(tmp_path / "task", environment="", dockerfile="WORKDIR /work")
    mine = f"class Mine:\n    async def run(self, context):\n        await context.run({SOLVE!r})\n"
    write_files(tmp_path, {"mine.py": mine})
    tools = calls_then_finishes(calls("bash", command=SOLVE))
    with ModelServer(tools if agent == "tools" else types_then_finishes(f"{SOLVE}\n")) as server:
        model = with_model(server)[1:] if agent in ("terminus2", "tools") else ()
        options = {"cwd": tmp_path, **beside_harbor()}
        run = evaluate(task, agent, *model, "--env", "harbor:docker", **options)
    [result] = results(run)
    assert result["reward"] == 1
    assert {"path": "/work/answer", "kind": "added"} in result["changes"]["files"]
    if agent == "tools":
        write_files(task, {"tests/unused": ""})
        evaluate(run["run_dir"], command="regrade", **options)
        [again] = details(run["run_dir"], "task")["attempts"]
        assert (again["reward"], again["conditions"]["regraded"]) == (1, "replay")


@pytest.mark.exhaustive
@on_docker
def test_ctrl_c_removes_the_sandbox(backend, tmp_path):
    environment = f'{ONLINE}\nenv = {{MARK = "{tmp_path}"}}'
    task = harbor_task(tmp_path / "task", environment=environment, solve="sleep 600")
    argv = [harbor.python(), *TBENCH[1:], "eval", task, "oracle", "--env", "harbor:docker"]
    for has_come_far in (lambda: containers_with(str(tmp_path)), lambda: began(tmp_path)):
        options = {"cwd": tmp_path, "env": beside_harbor()["env"], "start_new_session": True}
        with subprocess.Popen(argv, **options) as process:
            wait_until(has_come_far)
            os.killpg(process.pid, signal.SIGINT)
        assert process.returncode == 130 and not containers_with(str(tmp_path))


def began(folder):
    return any('"began"' in path.read_text() for path in folder.rglob("events.jsonl"))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "params", "variables", "tables", "message"),
    [
        ("harbor:daytna", {}, {}, "", "Harbor has no such environment. Did you mean"),
        ("harbor:absent:Mine", {}, {}, "", "cannot be imported"),
        ("harbor:json:JSONDecoder", {}, {}, "", "BaseEnvironment"),
        ("harbor:e2b", {}, {"E2B_API_KEY": ""}, "", "E2B requires E2B_API_KEY"),
        ("harbor:e2b", {}, {"E2B_API_KEY": "made-up"}, "", "pip install 'harbor[e2b]'"),
        ("harbor:docker", {"keep": 1}, {}, "", "Unknown option 'keep'"),
        ("harbor:docker", {"api_key": "made-up"}, {}, "", "would be stored with the run"),
        (f"{OURS}:Changed", {}, {}, 'network_mode = "no-network"', "'no-network' is not supported"),
        (f"{OURS}:Offline", {}, {}, '[agent]\nnetwork_mode = "no-network"', "after start"),
    ],
)
def test_errors_come_before_anything_runs(tmp_path, name, params, variables, tables, message):
    task = harbor_task(tmp_path / "task", environment=ONLINE, tables=tables)
    flags = ("--env", name, "--env-params", json.dumps(params))
    options = beside_harbor(**variables)
    assert (
        message in tbench("eval", task, "oracle", *flags, cwd=tmp_path, expect=2, **options).stderr
    )
    assert not list(tmp_path.rglob("run.json"))


@pytest.mark.exhaustive
@on_docker
def test_doctor_tries_it_and_says_what_it_lacks(backend, tmp_path):
    said = tbench("doctor", "--env", f"{OURS}:Machine", cwd=tmp_path, **beside_harbor()).stdout
    assert "a demo task passes" in said and "lacks     a seccomp filter" in said
