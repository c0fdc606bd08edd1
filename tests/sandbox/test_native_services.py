"""What the native sandbox does with several services, and what it leaves to Docker."""

import os
import subprocess

import pytest

from support.cli import TBENCH, details, evaluate, processes_with, tbench
from support.compose import IDLE, compose_task, serving
from support.images import BASE, fetch
from support.tasks import SOLVE, Script, attempt_task, reward_if, write_files
from terminalbench.core.errors import Party
from terminalbench.tasks.load import load_task

pytestmark = [pytest.mark.parametrize("backend", ["native"], indirect=True)]


@pytest.mark.parametrize(
    ("other", "top", "named"),
    [
        ({"ulimits": {"nofile": 9}}, {}, "services.other.ulimits"),
        ({"deploy": {"replicas": 2}}, {}, "services.other.deploy.replicas"),
        ({"extends": "main"}, {}, "services.other.extends"),
        ({"depends_on": ["nobody"]}, {}, "waits for 'nobody'"),
        ({"depends_on": ["other"]}, {}, "wait for each other"),
        ({"networks": ["back"]}, {}, "networks.back is used and not declared"),
        ({"networks": {"default": {"ipv4_address": "1.2.3.4"}}}, {}, "is not an address in"),
        ({"build": "missing"}, {}, "missing/Dockerfile"),
        ({}, {"networks": {"default": {"ipam": {"options": {"a": 1}}}}}, "ipam.options"),
        ({"privileged": True}, {}, "services.other.privileged"),
    ],
)
async def test_what_it_cannot_apply_is_refused_by_name(backend, tmp_path, other, top, named):
    task = load_task(compose_task(tmp_path / "task", {"main": {}, "other": IDLE | other}, top))
    assert named in "\n".join(map(str, await backend.refusals(task)))


def test_the_services_end_with_the_trial_and_artifacts_outlive_them(backend, tmp_path):
    mark = f"9200.{os.getpid()}"
    services = {
        "lasting": serving("up", f"sleep {mark} & :"),
        "brief": {
            "image": BASE,
            "command": ["sh", "-c", "echo own > /own; echo shared > /data/shared"],
            "volumes": ["data:/data"],
        },
    }
    wanted = (f'{{source = "{path}", service = "brief"}}' for path in ("/own", "/data/shared"))
    root = f"artifacts = [{', '.join(wanted)}]"
    compose_task(tmp_path / "task", services, {"volumes": {"data": {}}}, root=root)
    assert "Sandbox: native" in tbench("eval", "task", "--fail-under=1", cwd=tmp_path).stderr
    assert [path.read_text() for path in tmp_path.rglob("artifacts/own")] == ["own\n"]
    assert [path.read_text() for path in tmp_path.rglob("artifacts/data/shared")] == ["shared\n"]
    assert processes_with(mark) == []


async def test_a_link_in_a_shared_folder_brings_no_folder_of_the_host(backend, tmp_path):
    write_files(tmp_path, {"outside/secret": "secret\n"})
    services = {"main": {"volumes": ["./files:/files", "./files/inner:/inner"]}, "other": IDLE}
    files = {"environment/files/inner/given": "given\n"}
    task = compose_task(
        tmp_path / "task", services, files=files, test=f"cat /inner/*; {reward_if('false')}"
    )
    agent = Script(f"mv /files/inner /files/moved; ln -s {tmp_path}/outside /files/inner")
    attempt = await attempt_task(backend, task, agent)
    assert attempt.steps[0].verdict.output.strip() == "given"


async def test_a_read_only_mount_holds_with_one_service(backend, tmp_path):
    services, files = {"main": {"volumes": ["./data:/data:ro"]}}, {"environment/data/x": "given\n"}
    test = f"cat /data/*; {reward_if('false')}"
    task = compose_task(tmp_path / "task", services, files=files, test=test)
    attempt = await attempt_task(backend, task, Script("echo edited | tee /data/x /data/y"))
    assert attempt.steps[0].verdict.output.strip() == "given"


async def test_a_service_that_fills_the_disk_is_ended(backend, tmp_path, monkeypatch):
    monkeypatch.setattr("terminalbench.sandbox.limits.DEFAULT_STORAGE_MB", 10)
    filling = "until [ -e /data/go ]; do sleep 0.05; done; yes > /big"
    other = serving("up", f"({filling}) & :") | {"volumes": ["data:/data"]}
    services = {"main": {"volumes": ["data:/data"]}, "other": other}
    task = compose_task(tmp_path / "task", services, {"volumes": {"data": {}}})
    agent = Script("touch /data/go; while cat </dev/tcp/other/8080; do sleep 0.1; done")
    attempt = await attempt_task(backend, task, agent)
    assert attempt.fault.party is Party.AGENT and "10 MB of storage" in attempt.fault.message


def test_files_alone_regrade_no_task_with_other_services(backend, tmp_path):
    compose_task(tmp_path / "task", {"api": serving("42")}, solve=SOLVE, test=reward_if("false"))
    run = evaluate("task", cwd=tmp_path)["run_dir"]
    write_files(tmp_path / "task", {"tests/test.sh": reward_if("true")})
    done = tbench("regrade", run, cwd=tmp_path, expect=1)
    assert details(run, "task")["correct"] is None
    assert "may need its other services" in done.stdout + done.stderr


def test_a_shell_has_the_other_services(backend, tmp_path):
    compose_task(tmp_path / "task", {"api": serving("forty-two")}, solve=SOLVE)
    typed = f"{fetch(8080, 'api')}\n"
    argv = [*TBENCH, "shell", "task"]
    done = subprocess.run(argv, input=typed, cwd=tmp_path, capture_output=True, text=True)
    assert "forty-two" in done.stdout, done.stderr
