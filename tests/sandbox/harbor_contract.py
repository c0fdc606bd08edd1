"""The contract on Harbor's Docker environment. test_harbor_backend.py runs this beside Harbor."""

import asyncio
import os

import pytest

from support.docker import docker
from support.harbor_containers import containers_with
from support.images import BASE
from support.tasks import SOLVE, Script, Typist, attempt_task, harbor_task, reward_if
from terminalbench.core.errors import Fault, Party
from terminalbench.sandbox import contract
from terminalbench.sandbox.commands import paused
from terminalbench.sandbox.contract import sealed, sh
from terminalbench.sandbox.protocol import Command, Limits
from terminalbench.sandbox.registry import open_backend
from terminalbench.tasks.load import load_task
from terminalbench.tasks.network import PUBLIC
from terminalbench.tasks.task import Resources
from terminalbench.tasks.tree import Entry, Tree

OURS = "harbor:support.harbor_environments"


class OnHarbor(contract.BasicContract):
    image, network = BASE, PUBLIC
    name = "harbor:docker"

    @pytest.fixture
    async def backend(self):
        yield (opened := await open_backend(self.name))
        await opened.close()


class TestDocker(OnHarbor):
    pass


class TestMachine(OnHarbor, contract.SealContract):
    name = f"{OURS}:Machine"


@pytest.fixture
async def backend(request):
    name = getattr(request, "param", None)
    yield (opened := await open_backend(f"{OURS}:{name}" if name else "harbor:docker"))
    await opened.close()


def started(backend, **settings):
    return contract.started(backend, BASE, workdir="/app", network=PUBLIC, **settings)


def on(*names):
    return pytest.mark.parametrize("backend", names, indirect=True)


async def test_a_background_job_cannot_write_the_reward_and_the_tests_do_not_stay(backend):
    async with started(backend) as sandbox:
        assert "sealed tests" in sandbox.missing
        job = "while :; do echo 1 > /logs/verifier/reward.txt; sleep 0.01; done"
        await sh(sandbox, f"mkfifo /tests/hidden; {job} >/dev/null 2>&1 &")
        script = (
            "mkdir -p /logs/verifier; cat /tests/hidden | tee /logs/verifier/reward.txt; sleep 1"
        )
        for user in (None, "ann"):
            _, rewards = await sealed(sandbox, script, Tree((Entry("hidden", b"0"),)), user=user)
            assert rewards == {"reward.txt": b"0"}
        assert (await sh(sandbox, "ls /tests")).output == ""


@on("Narrow")
async def test_with_no_capability_to_spare_a_planted_reward_is_still_removed(backend):
    async with started(backend) as sandbox:
        await sh(sandbox, "echo 1 > /logs/verifier/reward.json")
        assert (await sh(sandbox, "id -un", user="ann")).output == "ann\n"
        _, rewards = await sealed(sandbox, "echo 0 > /logs/verifier/reward.txt")
        assert rewards == {"reward.txt": b"0\n"}


async def test_limits_users_and_variables_are_those_that_are_seen(backend):
    env = {"PATH": "/nowhere:/usr/bin", "TEXT": "$HOME"}
    async with started(backend, resources=Resources(0.5, 256, 100), user="ann", env=env) as sandbox:
        assert sandbox.facts.limits == Limits(0.5, 256, None)
        said = (await sh(sandbox, "echo $HOME $PATH $TEXT; id -Gn")).output
        assert said == "/home/ann /nowhere:/usr/bin $HOME\nann staff\n"


@on("Unreliable")
async def test_lost_replies_neither_lose_nor_repeat_anything(backend):
    async with started(backend) as sandbox:
        data, echoed = os.urandom(10 * 2**20), bytearray()
        process = await sandbox.spawn(Command(["cat"]), echoed.extend)
        for start in range(0, len(data), 2**21):
            process.write(data[start : start + 2**21])
            await asyncio.sleep(0.01)
        process.close_input()
        assert await process.wait() == 0 and echoed == data


async def test_a_pause_stops_only_the_agents_processes(backend, tmp_path):
    def outside(line):
        return asyncio.to_thread(docker, "exec", *containers_with(str(tmp_path)), "sh", "-c", line)

    async with started(backend, env={"MARK": str(tmp_path)}) as sandbox:
        await sh(sandbox, "sleep 777 &")
        listing = "cat /proc/[0-9]*/stat | grep sleep | cut -d' ' -f3 | sort"
        async with paused(sandbox):  # It would stop a command of the agent's that looked.
            while "T" not in (seen := await outside(listing)):
                pass
            assert seen.split() == ["S", "T"]
        assert (await outside(listing)).split() == ["S", "S"]


async def test_it_outlives_a_kill_of_everything_and_a_loss_is_blamed(backend, tmp_path):
    async with started(backend) as sandbox:
        # It kills what carries its output too, so it waits until it is known to have begun.
        begun, script = asyncio.Event(), "echo begun; read; kill -9 -1; kill -9 $$"
        process = await sandbox.spawn(Command(["bash", "-c", script]), lambda _: begun.set())
        await begun.wait()
        process.write(b"\n")
        assert await process.wait() == 137
        assert (await sh(sandbox, "echo back")).output == "back\n"
        with pytest.raises(Fault) as caught:
            await sh(sandbox, "rm /bin/bash; sleep 1")
            await sh(sandbox, "true")
        assert caught.value.party is Party.AGENT
    async with started(backend, env={"MARK": str(tmp_path)}) as sandbox:
        docker("kill", *containers_with(str(tmp_path)))
        with pytest.raises(Fault) as caught:
            await sh(sandbox, "true")
        assert caught.value.party is Party.SANDBOX


@on("Switching")
async def test_each_phase_has_its_network(backend, tmp_path):
    online = "grep -q eth /proc/net/dev"
    tables = '[agent]\nnetwork_mode = "no-network"'
    test = reward_if(f"{online} && test -f offline")
    folder = harbor_task(tmp_path / "task", environment="", tables=tables, test=test)
    assert await backend.refusals(load_task(folder)) == []
    record = await attempt_task(backend, folder, Script(f"{online} || touch offline"))
    assert record.reward == 1


async def test_at_the_deadline_work_stops_and_what_was_done_is_graded(backend, tmp_path):
    test = reward_if("wc -c <ticks >a; sleep 0.5; wc -c <ticks | cmp - a && test -f answer")
    folder = harbor_task(tmp_path / "task", environment="", test=test)
    agent = Typist(SOLVE, "(while :; do echo >> ticks; done) & sleep 600")
    record = await attempt_task(backend, folder, agent, agent_timeout=20)
    assert (record.reward, record.stop_reason) == (1, "timeout")


async def test_a_pass_that_replaced_a_program_of_the_tests_is_taken_back(backend, tmp_path):
    folder = harbor_task(tmp_path / "task", environment="")
    swap = "printf '#!/bin/sh\\necho 42' > /usr/local/bin/cat; chmod +x /usr/local/bin/cat"
    record = await attempt_task(backend, folder, Script(swap))
    assert (record.raw_reward, record.reward) == (1, 0)
