"""A build can neither harm the running trials, nor fail again for each of its own."""

import json
import uuid

import pytest

from support.cli import details, tbench
from support.images import BASE
from support.programs import missing
from support.tasks import harbor_task
from terminalbench.core.errors import Fault, Party
from terminalbench.sandbox.confinement import MAX_PROCESSES
from terminalbench.tasks.network import NO_NETWORK
from terminalbench.tasks.task import Build, Environment
from terminalbench.tasks.tree import Tree

SETTLE = "sleep 1;"
"""On Docker a step gets its limits as it starts, and these tests' are reached in no time."""
BUILDERS = pytest.mark.parametrize(
    ("backend", "last_line"),
    [
        ("native", ""),
        pytest.param("native", "ONBUILD LABEL by=buildah", marks=pytest.mark.slow),
        ("docker", ""),
    ],
    ids=["ours", "buildah", "docker"],
    indirect=["backend"],
)


@pytest.fixture
async def build(backend, last_line):
    """Builds an image of one step."""
    limits = (sandbox := await backend.start(Environment(BASE, network=NO_NETWORK))).facts.limits
    await sandbox.close()
    if not (limits.memory_mb and limits.processes):
        missing("it needs control groups")

    async def build(command):
        command = f"{SETTLE * (backend.name == 'docker')} {command} # {uuid.uuid4()}"
        text = f"FROM {BASE}\nRUN {command}\n{last_line}"
        return await backend.prepare(Environment(Build(Tree(), text)))

    return build


@BUILDERS
async def test_a_step_that_loses_a_process_for_memory_fails_even_if_it_goes_on(build, monkeypatch):
    monkeypatch.setenv("TBENCH_BUILD_MEMORY_MB", "200")
    with pytest.raises(Fault, match=r"200 MB of memory. TBENCH_BUILD_MEMORY_MB sets") as raised:
        await build("dd if=/dev/zero of=/dev/null bs=300M count=1; touch /went-on")
    assert raised.value.party is Party.TASK


@BUILDERS
async def test_a_step_that_writes_too_much_is_ended(build, monkeypatch):
    monkeypatch.setenv("TBENCH_BUILD_STORAGE_MB", "64")
    with pytest.raises(Fault, match=r"64 MB of storage. TBENCH_BUILD_STORAGE_MB sets") as raised:
        await build("head -c 200M /dev/zero > /large; sleep 60")
    assert raised.value.party is Party.TASK


@pytest.mark.exhaustive
@BUILDERS
async def test_a_step_has_a_limit_on_processes(backend, build):
    many = f"for (0..{MAX_PROCESSES}) {{ $p = fork // die qq(no more\\n); $p or sleep }}"
    named = "" if backend.name == "docker" else f".*limit of {MAX_PROCESSES} processes"
    with pytest.raises(Fault, match=f"(?s)no more\n{named}"):
        await build(f"perl -e '{many}'")


@pytest.mark.parametrize("backend", ["docker"], indirect=True)
def test_a_step_that_compose_builds_has_the_limits(env, tmp_path):
    step = f"RUN {SETTLE} dd if=/dev/zero of=/dev/null bs=300M count=1 # {uuid.uuid4()}"
    services = {"main": {"build": "."}, "other": {"image": BASE, "command": ["true"]}}
    files = {"environment/docker-compose.yaml": json.dumps({"services": services})}
    harbor_task(tmp_path / "task", dockerfile=step, files=files)
    limited = {"TBENCH_BUILD_MEMORY_MB": "200"}
    said = tbench("image", "pull", "task", *env, cwd=tmp_path, env=limited, expect=1)
    assert "200 MB of memory" in said.stderr


async def test_a_limit_that_is_no_size_is_refused(native, monkeypatch):
    monkeypatch.setenv("TBENCH_BUILD_MEMORY_MB", "8G")
    with pytest.raises(Fault, match=r"TBENCH_BUILD_MEMORY_MB is '8G'. Give a whole number of MB"):
        await native.prepare(Environment(Build(Tree(), f"FROM {BASE}\nRUN : {uuid.uuid4()}")))


def test_a_failed_build_is_tried_once_and_reported_to_each_trial(env, tmp_path):
    harbor_task(tmp_path / "set/broken", dockerfile="RUN cat /proc/sys/kernel/random/uuid; false")
    harbor_task(tmp_path / "set/sound")
    flags = ("--k=2", "--task-concurrency=1", "--json")
    said = tbench("eval", "set", *env, *flags, cwd=tmp_path, expect=1)
    attempts = details(tmp_path / json.loads(said.stdout)["run_dir"], "broken")["attempts"]
    first, second = (attempt["fault"] for attempt in attempts)
    assert first == second and first["party"] == "task" and "not be built" in first["message"]
    assert said.stderr.count("Building ") == 1
