"""Tasks with several services."""

import json
import os
import signal
import socket

import pytest

from support.cli import details, evaluate, processes_with, start, tbench, wait_until
from support.docker import docker, made_by, open_docker
from support.images import BASE, fetch, server
from support.tasks import ANSWERED, SOLVE, Typist, attempt_task, harbor_task, reward_if, write_files
from terminalbench.core.errors import Party
from terminalbench.tasks.load import load_task

pytestmark = [pytest.mark.parametrize("backend", ["docker"], indirect=True)]

IDLE = {"image": BASE, "command": ["sleep", "infinity"]}


def serving(text, before="true"):
    script = f"{before}; exec {server(8080, text)}".replace("$", "$$")
    return {"image": BASE, "command": ["bash", "-c", script]}


def compose_task(folder, services, top=None, files=None, environment='workdir = "/app"', **parts):
    text = json.dumps({"services": services, **(top or {})})
    files = {"environment/docker-compose.yaml": text, **(files or {})}
    return harbor_task(folder, environment=environment, files=files, **parts)


def run_and_check_nothing_is_left(*args, cwd):
    with start("eval", *args, "--fail-under=1", "--run-id=x", cwd=cwd) as harness:
        harness.wait()
    assert harness.returncode == 0
    assert made_by(harness.pid) == []
    return next(cwd.glob("*/*/oracle/x")), harness.said


def test_a_harbor_task_has_its_services_to_itself_in_each_trial(backend, tmp_path):
    healthy = {"test": ["CMD", "test", "-e", "/ready"], "interval": "200ms", "retries": 300}
    services = {
        "main": {
            "depends_on": {"db": {"condition": "service_healthy"}},
            "volumes": ["shared:/shared", "./notes:/notes:ro", "./one.txt:/etc/one.txt"],
            "environment": {"PRICE": "$$5 ${FROM_DOTENV}"},
        },
        "seed": {
            "image": BASE,
            "command": ["sh", "-c", "echo seeded >> /shared/rows; echo s > /out/from-seed"],
            "volumes": ["shared:/shared", "${HOST_ARTIFACTS_PATH}:/out"],
        },
        "db": {
            "build": "db",
            "command": serving("from db", "cat /built > /ready")["command"],
            "container_name": "fixed-name",
            "ports": ["8080:8080"],
            "healthcheck": healthy,
            "depends_on": {"seed": {"condition": "service_completed_successfully"}},
            "networks": ["default", "back"],
        },
        "vault": serving("from vault") | {"networks": ["back"]},
    }
    solve = f"""
        {{ {fetch(8080, "db")}; {fetch(8080, "fixed-name")}; echo "$PRICE"
        cat /shared/rows /notes/a.txt /etc/one.txt /logs/artifacts/from-seed
        touch /notes/b || echo read-only; }} > /logs/artifacts/seen 2>/dev/null
        echo changed > /etc/one.txt; echo mine >> /shared/rows; {SOLVE}
    """
    hook = f"bash -c '{fetch(8080, 'vault')}' > /tmp/dump"
    task = compose_task(
        tmp_path / "task",
        services,
        {"volumes": {"shared": {}}, "networks": {"back": {"internal": True}}},
        {
            "environment/db/Dockerfile": f"FROM {BASE}\nRUN echo built > /built\n",
            "environment/notes/a.txt": "a\n",
            "environment/one.txt": "one\n",
            "environment/.env": "FROM_DOTENV=each\n",
        },
        solve=solve,
        test=reward_if(f'[ "$(cat answer)" = 42 ] && {fetch(8080, "db")} >&2'),
        root='artifacts = [{source = "/tmp/dump", service = "db"}]',
        tables=f"[[verifier.collect]]\nservice = 'db'\ncommand = {json.dumps(hook)}",
    )
    run, said = run_and_check_nothing_is_left("task", "--k=2", cwd=tmp_path)
    assert "Sandbox: docker (" in said and "services" in said
    seen = "from db\nfrom db\n$5 each\nseeded\na\none\ns\nread-only\n"
    assert [path.read_text() for path in run.rglob("artifacts/seen")] == [seen] * 2
    assert [path.read_text() for path in run.rglob("tmp/dump")] == ["from vault\n"] * 2
    assert (task / "environment/one.txt").read_text() == "one\n"


def test_a_terminal_bench_1_task_gets_its_variables(backend, tmp_path):
    logs = "${T_BENCH_TASK_LOGS_PATH}:${T_BENCH_CONTAINER_LOGS_PATH}"
    services = {
        "work": {
            "build": {"dockerfile": "Dockerfile"},
            "image": "${T_BENCH_TASK_DOCKER_CLIENT_IMAGE_NAME}",
            "container_name": "${T_BENCH_TASK_DOCKER_CLIENT_CONTAINER_NAME}",
            "command": ["sh", "-c", "sleep infinity"],
            "environment": ["TEST_DIR=${T_BENCH_TEST_DIR}"],
            "volumes": [logs],
        },
        "api": serving("42", "echo up > /logs/api")
        | {"container_name": "${T_BENCH_TASK_DOCKER_NAME_PREFIX}__api", "volumes": [logs]},
    }
    passed = 'echo "== short test summary info =="; echo "$(bash $TEST_DIR/check.sh) t.py::it"'
    files = {
        "task.yaml": "instruction: Ask the API.\ndifficulty: easy\n",
        "docker-compose.yaml": json.dumps({"services": services}),
        "Dockerfile": f"FROM {BASE}\nUSER ann\nWORKDIR /home/ann\n",
        "solution.sh": f"{{ {fetch(8080, 'tb__old__api')}; id -un; cat /logs/api; }} > answer\n",
        "run-tests.sh": passed,
        "tests/check.sh": '[ "$(echo $(cat answer))" = "42 ann up" ] && echo PASSED || echo FAILED',
    }
    write_files(tmp_path / "old", files)
    run_and_check_nothing_is_left("old", "--env=docker", cwd=tmp_path)


@pytest.mark.parametrize(
    ("setting", "name"),
    [
        ({"privileged": True}, "services.other.privileged"),
        ({"network_mode": "host"}, "services.other.network_mode"),
        ({"volumes": ["/var/run/docker.sock:/var/run/docker.sock"]}, "/var/run/docker.sock"),
        ({"volumes": ["../../elsewhere:/data"]}, "../../elsewhere"),
    ],
)
async def test_reaching_the_host_is_refused_by_name_unless_allowed(
    backend, tmp_path, setting, name
):
    task = load_task(compose_task(tmp_path / "task", {"main": {}, "other": IDLE | setting}))
    [refusal] = map(str, await backend.refusals(task))
    assert name in refusal and "--allow-host-access" in refusal
    allowing = await open_docker(allow_host_access=True)
    try:
        assert await allowing.refusals(task) == []
    finally:
        await allowing.close()


@pytest.mark.slow
def test_an_allowed_host_folder_is_mounted_and_is_no_change_of_the_agents(backend, tmp_path):
    write_files(tmp_path, {"outside/given": "42\n"})
    services = {"main": {"volumes": [f"{tmp_path}/outside:/data"]}}
    compose_task(tmp_path / "task", services, solve="cp /data/given answer; touch /data/new")
    refused = tbench("eval", "task", cwd=tmp_path, expect=2).stderr
    assert f"{tmp_path}/outside" in refused and not (tmp_path / "outside/new").exists()
    result = evaluate("task", "--allow-host-access", cwd=tmp_path)
    assert result["accuracy"] == 1 and (tmp_path / "outside/new").exists()
    assert "/data/new" not in str(details(result["run_dir"], "task")["attempts"][0]["changes"])


@pytest.mark.slow
async def test_no_network_keeps_the_services_and_a_forged_reward_does_not_count(backend, tmp_path):
    forger = "while :; do echo 1 > /v/reward.txt; sleep 0.01; done &"
    other = serving("hello", f"({forger})") | {"volumes": ["${HOST_VERIFIER_LOGS_PATH}:/v"]}
    with socket.create_server(("", 0)) as outside:
        # The first address of the sandbox's own subnet is this machine's.
        own = "IFS=. read a b c d < <(awk '$2 == \"sandbox\" {print $1}' /etc/hosts | tail -n1)"
        knock = (
            f'timeout 1 bash -c ": </dev/tcp/$a.$b.$c.$((d & 224 | 1))/{outside.getsockname()[1]}"'
        )
        look = f"{own}; {knock} && out=open || out=closed; echo $out $({fetch(8080, 'other')})"
        task = compose_task(
            tmp_path / "task",
            {"main": {}, "other": other},
            environment='network_mode = "no-network"',
            tables='[verifier]\nnetwork_mode = "public"',
            test=f"{look}\n{ANSWERED}sleep 0.2",
        )
        agent = Typist(look)
        attempt = await attempt_task(backend, task, agent)
    assert "closed hello" in agent.text
    assert "closed hello" in attempt.steps[0].verdict.output  # Not even `public` reaches us.
    assert attempt.reward == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (IDLE | {"healthcheck": {"test": "false", "interval": "100ms"}}, "other is unhealthy"),
        (IDLE | {"command": ["sh", "-c", "echo its last words; exit 3"]}, "its last words"),
        (IDLE | {"command": ["no-such-program"]}, "no-such-program"),
        (IDLE | {"no_such_key": 1}, "no_such_key"),
    ],
)
async def test_a_service_that_cannot_start_is_the_tasks_fault(backend, tmp_path, other, cause):
    services = {"main": {"depends_on": {"other": {"condition": "service_healthy"}}}, "other": other}
    attempt = await attempt_task(backend, compose_task(tmp_path / "task", services), Typist())
    assert (attempt.reward, attempt.fault.party) == (None, Party.TASK)
    assert cause in attempt.fault.message
    assert made_by(os.getpid()) == []


@pytest.mark.slow
def test_trials_take_turns_on_a_subnet_that_the_task_fixes(backend, tmp_path):
    prefix = f"10.214.{os.getpid() % 256}"
    other = serving("42") | {"networks": {"default": {"ipv4_address": f"{prefix}.9"}}}
    top = {"networks": {"default": {"ipam": {"config": [{"subnet": f"{prefix}.0/24"}]}}}}
    solve = f"{fetch(8080, f'{prefix}.9')} > answer"
    compose_task(tmp_path / "task", {"main": {}, "other": other}, top, solve=solve)
    run_and_check_nothing_is_left("task", "--k=2", cwd=tmp_path)


def test_an_address_that_a_network_reserves_goes_to_no_service(backend, tmp_path):
    prefix = f"10.215.{os.getpid() % 256}"
    pool = {"subnet": f"{prefix}.0/24", "aux_addresses": {"printer": f"{prefix}.2"}}
    top = {"networks": {"default": {"ipam": {"config": [pool]}}}}
    test = reward_if(f"[[ $(</etc/hosts) == *{prefix}.3* ]]")
    compose_task(tmp_path / "task", {"main": {}}, top, test=test)
    assert evaluate("task", "--env=docker", cwd=tmp_path)["accuracy"] == 1


def test_after_sigkill_only_that_runs_leftovers_go(backend, tmp_path):
    mark = f"9100.{os.getpid()}"
    services = {"main": {}, "other": IDLE | {"volumes": ["data:/data"]}}
    compose_task(tmp_path / "task", services, {"volumes": {"data": {}}}, solve=f"sleep {mark}")
    harbor_task(tmp_path / "bystander", solve=f"sleep 1{mark}; {SOLVE}")
    # Not ours, though it is named as ours are.
    theirs = docker("volume", "create", f"tbench-{os.urandom(4).hex()}-1")
    with start("eval", "bystander", "--env=docker", "--fail-under=1", cwd=tmp_path) as bystander:
        with start("eval", "task", cwd=tmp_path) as harness:
            wait_until(lambda: processes_with(mark))
            [waiting] = wait_until(lambda: processes_with(f"1{mark}"))
            assert made_by(harness.pid).count("sandbox") == 7  # Two services, a network, 4 volumes.
            os.killpg(harness.pid, signal.SIGKILL)
        tbench("clean", cwd=tmp_path)
        wait_until(lambda: not made_by(harness.pid))  # Another test's start may be removing them.
        assert processes_with(mark) == []
        waiting.terminate()
    assert bystander.returncode == 0
    assert docker("volume", "rm", theirs) == theirs


@pytest.mark.slow
def test_the_agent_waits_for_a_service_that_is_slow_to_listen(backend, tmp_path):
    installing = "perl -e 'select undef, undef, undef, 0.5; 1 while time < $^T + 9'"
    solve = f"cat </dev/tcp/slow/8080 && {SOLVE}"
    compose_task(tmp_path / "task", {"slow": serving("up", installing)}, solve=solve)
    run, _ = run_and_check_nothing_is_left("task", cwd=tmp_path)
    assert details(run, "task")["correct"]
