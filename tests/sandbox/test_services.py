"""A task's services behave alike on the native sandbox and on Docker."""

import asyncio
import json
import os
import socket

import pytest

from support.cli import details, evaluate, start
from support.compose import IDLE, compose_task, serving
from support.docker import made_by
from support.images import BASE, fetch
from support.tasks import (
    ANSWERED,
    SOLVE,
    Script,
    Typist,
    attempt_task,
    reward_if,
    write_files,
)
from terminalbench.core.errors import Party


def run_and_check_nothing_is_left(backend, *args, cwd):
    with start(
        "eval", *args, f"--env={backend.name}", "--fail-under=1", "--run-id=x", cwd=cwd
    ) as harness:
        harness.wait()
    assert harness.returncode == 0, harness.said
    assert backend.name == "native" or made_by(harness.pid) == []
    return next(cwd.glob("*/*/oracle/x"))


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
    run = run_and_check_nothing_is_left(backend, "task", "--k=2", cwd=tmp_path)
    seen = "from db\nfrom db\n$5 each\nseeded\na\none\ns\nread-only\n"
    assert [path.read_text() for path in run.rglob("artifacts/seen")] == [seen] * 2
    assert [path.read_text() for path in run.rglob("tmp/dump")] == ["from vault\n"] * 2
    assert (task / "environment/one.txt").read_text() == "one\n"


@pytest.mark.other_users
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
    run_and_check_nothing_is_left(backend, "old", cwd=tmp_path)


@pytest.mark.slow
@pytest.mark.exhaustive_on_docker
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
    ],
)
async def test_a_service_that_cannot_start_is_the_tasks_fault(backend, tmp_path, other, cause):
    services = {"main": {"depends_on": {"other": {"condition": "service_healthy"}}}, "other": other}
    attempt = await attempt_task(backend, compose_task(tmp_path / "task", services), Typist())
    assert (attempt.reward, attempt.fault.party) == (None, Party.TASK)
    assert cause in attempt.fault.message
    assert backend.name == "native" or made_by(os.getpid()) == []


@pytest.mark.slow
def test_each_trial_gets_the_subnet_that_the_task_fixes(backend, tmp_path):
    prefix = f"10.214.{os.getpid() % 256}"
    other = serving("42") | {"networks": {"default": {"ipv4_address": f"{prefix}.9"}}}
    top = {"networks": {"default": {"ipam": {"config": [{"subnet": f"{prefix}.0/24"}]}}}}
    solve = f"{fetch(8080, f'{prefix}.9')} > answer"
    compose_task(tmp_path / "task", {"main": {}, "other": other}, top, solve=solve)
    run_and_check_nothing_is_left(backend, "task", "--k=2", cwd=tmp_path)


def test_an_address_that_a_network_reserves_goes_to_no_service(backend, tmp_path):
    prefix = f"10.215.{os.getpid() % 256}"
    pool = {"subnet": f"{prefix}.0/24", "aux_addresses": {"printer": f"{prefix}.2"}}
    top = {"networks": {"default": {"ipam": {"config": [pool]}}}}
    test = reward_if(f"[[ $(</etc/hosts) == *{prefix}.3* ]]")
    compose_task(tmp_path / "task", {"main": {}}, top, test=test)
    assert evaluate("task", f"--env={backend.name}", cwd=tmp_path)["accuracy"] == 1


@pytest.mark.slow
@pytest.mark.exhaustive_on_docker
def test_the_agent_waits_for_a_service_that_is_slow_to_listen(backend, tmp_path):
    installing = "perl -e 'select undef, undef, undef, 0.5; 1 while time < $^T + 9'"
    solve = f"cat </dev/tcp/slow/8080 && {SOLVE}"
    compose_task(tmp_path / "task", {"slow": serving("up", installing)}, solve=solve)
    run = run_and_check_nothing_is_left(backend, "task", cwd=tmp_path)
    assert details(run, "task")["correct"]


@pytest.mark.slow
async def test_services_have_dockers_names_volumes_and_restarts(backend, tmp_path):
    once = "[ -e /tried ] || { touch /tried; exit 1; }"
    recipe = f"""FROM {BASE}
        RUN mkdir /data && echo seed > /data/seed
        HEALTHCHECK --interval=5s --retries=12 CMD test -e /data/ready"""
    services = {
        "main": {
            "depends_on": {"built": {"condition": "service_healthy"}},
            "links": ["flaky:linked"],
            "volumes": ["data:/data", "./files/inner:/inner"],
            "secrets": ["word"],
        },
        "built": {
            "build": "built",
            "image": "the-tasks-own",
            "command": ["sh", "-c", "sleep 0.3; echo $$$$ > /data/ready; exec sleep infinity"],
            "volumes": ["data:/data"],
        },
        "same": serving("beside", "cp /data/seed /files/inner")
        | {"image": "the-tasks-own", "network_mode": "service:main", "volumes": ["./files:/files"]}
        | {"healthcheck": {"disable": True}},
        "flaky": serving("again", once) | {"restart": "on-failure"},
        "hidden": serving("hidden") | {"networks": ["apart"]},
        "unused": {"image": "no/such:image", "profiles": ["debug"]},
    }
    top = {
        "volumes": {"data": {}},
        "networks": {"apart": {}},
        "secrets": {"word": {"file": "word.txt"}},
    }
    files = {
        "environment/built/Dockerfile": recipe,
        "environment/files/inner/given": "given\n",
        "environment/word.txt": "word\n",
    }
    agent = Script(
        f"""{fetch(8080)}; {fetch(8080, "linked")}; cat /data/* /inner/* /run/secrets/word
        (: </dev/tcp/hidden/8080) 2>/dev/null || echo apart; grep nameserver /etc/resolv.conf"""
    )
    attempt = await attempt_task(
        backend, compose_task(tmp_path / "task", services, top, files), agent
    )
    assert not attempt.fault
    seen = "beside again 1 seed given seed word apart nameserver 127.0.0.11"
    assert agent.result.output.split() == seen.split()


async def test_a_mounted_file_is_shared_or_refused(backend, tmp_path):
    mount = {"volumes": ["./note:/note"]}
    services = {"main": mount, "writer": serving("up", "echo new > /note") | mount}
    task = compose_task(tmp_path / "task", services, files={"environment/note": "old"})
    attempt = await attempt_task(backend, task, agent := Script("cat /note"))
    if backend.name == "native":
        assert agent.result.output == "new\n"
    else:
        assert "main and writer cannot share the file" in attempt.fault.message


@pytest.mark.slow
async def test_a_frequent_health_check_is_not_taken_for_a_services_own_work(
    backend, tmp_path, monkeypatch
):
    monkeypatch.setattr("terminalbench.sandbox.commands._LISTEN_SECONDS", 3600)
    often = {"test": ["CMD", "sleep", "0.3"], "interval": "100ms"}
    task = compose_task(tmp_path / "task", {"worker": IDLE | {"healthcheck": often}})
    async with asyncio.timeout(100):
        assert (await attempt_task(backend, task, Script(SOLVE))).reward == 1
