"""What is particular to the Docker back end."""

import asyncio
import json
import subprocess
import sys
from pathlib import Path

import pytest

from support.cli import details, evaluate, start, tbench, wait_until
from support.docker import docker, docker_environ, made_by
from support.images import BASE, fetch, server
from support.tasks import SOLVE, harbor_task, reward_if
from terminalbench.core.errors import Fault, Party
from terminalbench.sandbox.docker.endpoint import DaemonEndpoint
from terminalbench.sandbox.protocol import Command
from terminalbench.tasks.load import load_task
from terminalbench.tasks.network import NO_NETWORK
from terminalbench.tasks.task import Environment
from terminalbench.tasks.tree import Tree

pytestmark = pytest.mark.parametrize("backend", ["docker"], indirect=True)

ONLINE = 'workdir = "/app"'


@pytest.mark.exhaustive
@pytest.mark.timeout(600)
def test_64_trials_at_once_all_listen_on_one_port_and_leave_nothing(backend, tmp_path):
    own_id = server(8080, "'$(cat id)'")
    solve = f"echo $RANDOM$RANDOM > id; {own_id} &\nuntil [ -e /tmp/go ]; do sleep 2; done"
    test = reward_if(f'[ "$({fetch(8080)})" = "$(cat id)" ]')
    harbor_task(tmp_path / "task", environment=ONLINE, solve=solve, test=test)
    flags = ("--env=docker", "--k=64", "--task-concurrency=64", "--max-retries=0", "--fail-under=1")
    with start("eval", "task", *flags, cwd=tmp_path) as harness:
        wait_until(lambda: len([*tmp_path.rglob("events.jsonl")]) == 65, 400)
        shape = '{{.Label "terminalbench.owner"}} {{.ID}}'
        lines = docker("ps", "--filter=label=terminalbench=sandbox", "--format", shape).splitlines()
        ours = [line.split()[1] for line in lines if f"-{harness.pid}-" in line]
        assert len(ours) == 64
        for container in ours:
            docker("cp", tmp_path / "task/instruction.md", f"{container}:/tmp/go")
        harness.wait(400)
    assert harness.returncode == 0 and made_by(harness.pid) == []


def test_a_context_is_followed_and_a_missing_one_is_named(backend, tmp_path):
    harbor_task(tmp_path / "task")
    host = docker_environ()["DOCKER_HOST"]
    variables = {"DOCKER_CONFIG": str(tmp_path / "config"), "DOCKER_HOST": ""}
    docker("context", "create", "ours", "--docker", f"host={host}", **variables)
    docker("context", "use", "ours", **variables)
    assert evaluate("task", "--env=docker", cwd=tmp_path, env=variables)["accuracy"] == 1
    lost = variables | {"DOCKER_CONTEXT": "lost"}
    said = tbench("eval", "task", "--env=docker", cwd=tmp_path, env=lost, expect=2).stderr
    assert "'lost'" in said and "docker context ls" in said


def test_the_container_does_not_see_the_users_proxy(backend, tmp_path):
    proxies = {"default": {"httpsProxy": "http://proxy.invalid:3128", "noProxy": "mine"}}
    (tmp_path / "config.json").write_text(json.dumps({"proxies": proxies}))
    test = "echo $https_proxy $HTTPS_PROXY $no_proxy $NO_PROXY; " + reward_if("true")
    harbor_task(tmp_path / "task", test=test, tables='[environment.env]\nNO_PROXY = "the task"')
    run = evaluate("task", "--env=docker", cwd=tmp_path, env={"DOCKER_CONFIG": str(tmp_path)})
    [attempt] = details(run["run_dir"], "task")["attempts"]
    assert attempt["verifier"] == "the task\n"


async def test_a_daemon_that_takes_no_more_requests_is_not_the_agents_fault(
    backend, tmp_path, monkeypatch
):
    backend.shared_sidecars.is_possible = False  # With one, the tests need no request.
    sandbox, command = await backend.start(Environment(BASE, network=NO_NETWORK)), Command(["true"])
    with monkeypatch.context() as outage:
        outage.setattr("terminalbench.sandbox.remote.sandbox._EXIT_TIMEOUT", 0.1)
        outage.setattr(backend.daemon.engine, "endpoint", DaemonEndpoint(f"unix://{tmp_path}/none"))
        for starting in (
            sandbox.spawn(command, print),
            sandbox.spawn_sealed(command, Tree(), print),
        ):
            with pytest.raises(Fault, match="no connection") as raised:
                await starting
            assert raised.value.party is Party.SANDBOX


def test_podman_gets_our_filter_by_path_which_compose_cannot_pass_on(backend, monkeypatch):
    daemon = backend.daemon
    with monkeypatch.context() as podman:
        podman.setitem(daemon.engine.version, "Components", [{"Name": "Podman Engine"}])
        [option] = daemon.security_options()
        assert json.loads(Path(option.removeprefix("seccomp=")).read_text())["syscalls"]
        assert daemon.security_options(for_compose=True) == []


def test_a_container_that_is_not_ours_is_left_alone(backend, tmp_path):
    theirs = docker("run", "--detach", "--rm", "--network=none", BASE, "sleep", "100")
    try:
        tbench("clean", cwd=tmp_path)
        assert docker("inspect", "--format={{.State.Running}}", theirs) == "true"
    finally:
        docker("rm", "--force", theirs)


def test_off_linux_it_is_chosen_and_nothing_of_the_native_sandbox_is_imported(backend, tmp_path):
    harbor_task(tmp_path / "task", solve=SOLVE)
    code = """if True:
        import sys
        from terminalbench.cli.main import main
        from terminalbench.sandbox import registry
        registry.sys = type("macOS", (), {"platform": "darwin"})
        code = main(["eval", "task", "--fail-under=1"])
        assert not [name for name in sys.modules if name.endswith(".native.backend")]
        sys.exit(code)
    """
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "Sandbox: docker (The native sandbox needs Linux)" in done.stderr


async def test_trials_with_gpus_take_turns_and_a_type_is_refused(backend, tmp_path):
    task = load_task(harbor_task(tmp_path / "task", environment='gpus = 1\ngpu_types = ["H100"]'))
    assert "gpu_types = ['H100']" in [one.setting for one in await backend.refusals(task)]
    async with backend.reserve(task):
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.01), backend.reserve(task):
                pass
