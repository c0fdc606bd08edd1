"""Sandboxes that share a privileged sidecar stay as far apart as those with their own."""

import asyncio
import os

import pytest

from support.docker import docker, made_by
from support.images import BASE
from terminalbench.core.errors import Fault, Party
from terminalbench.sandbox.contract import sealed, sh, started
from terminalbench.sandbox.docker import shared_sidecar
from terminalbench.sandbox.protocol import Command
from terminalbench.tasks.network import NO_NETWORK, PUBLIC
from terminalbench.tasks.task import Environment, Resources
from terminalbench.tasks.tree import Entry, Tree

pytestmark = pytest.mark.parametrize("backend", ["docker"], indirect=True)

FILE_SERVER = "$(dirname $(grep -l 'f9[r]' /proc/[0-9]*/cmdline | head -n1))"


def containers(backend, purpose):
    owner = f"terminalbench.owner={backend.daemon.owner.folder.name}"
    labels = (f"--filter=label={label}" for label in (owner, f"terminalbench={purpose}"))
    return docker("ps", "--all", "--quiet", *labels).split()


async def test_a_sidecar_serves_so_many_and_goes_with_the_last(backend, monkeypatch):
    monkeypatch.setattr(shared_sidecar, "MAX_SANDBOXES", 2)
    one, two, three = await asyncio.gather(
        *(backend.start(Environment(BASE, network=PUBLIC)) for _ in range(3))
    )
    assert (len(containers(backend, "sidecar")), containers(backend, "router")) == (2, [])
    await asyncio.gather(one.close(), three.close())
    assert (await sealed(two, "echo alive"))[0].output == "alive\n"
    await two.close()
    assert made_by(os.getpid()) == []


async def test_each_sandboxs_tests_have_limits_of_their_own(backend):
    small = Resources(cpus=0.2, memory_mb=64)
    async with started(backend, BASE, resources=small) as one, started(backend, BASE) as two:
        greedy = "exec perl -e '$x = q(x) x 1e8'"
        assert [(await sealed(each, greedy))[0].exit_code for each in (one, two)] == [137, 0]
        assert [await each.oom_kills() for each in (one, two)] == [1, 0]

        before = [(await each.load()).cpu_seconds for each in (one, two)]
        burn = "perl -e 'until ((times)[0] > 0.2) { $x++ for 1..1e4 }'"
        took = (await sealed(one, f"TIMEFORMAT=%R; time {burn}"))[0].output
        assert float(took) > 0.7
        assert (await one.load()).cpu_seconds - before[0] > 0.2


async def test_the_tests_find_nothing_of_the_sidecar_but_read_only_folders(backend):
    async with started(backend, BASE, network=PUBLIC) as sandbox:
        script = f"""cd {FILE_SERVER}/fd; ls 7/../etc/passwd
            find 7/proc 7/sys 7/dev/shm 7/.tb -mindepth 1; touch 7/new; mkdir 5/new
            [ 5/.. -ef 5/. ] && echo closed; grep -l 'launche[r]\\|tunne[l]' /proc/*/cmdline
            for open in /proc/$$/fd/*; do [ -d $open ] && echo $open; done"""
        said = (await sealed(sandbox, script))[0].output.splitlines()
    assert said[0] == "7/../etc/passwd" and said[3:] == ["closed"]
    assert [line.rpartition(": ")[2] for line in said[1:3]] == ["Read-only file system"] * 2


async def test_a_job_that_reads_nothing_holds_up_no_other_sandbox(backend):
    data = os.urandom(5 * 2**20)
    async with started(backend, BASE) as one, started(backend, BASE) as two:
        deaf = await one.spawn_sealed(Command(["sleep", "100"]), Tree(), print)
        deaf.write(data)
        await two.upload(Tree((Entry("large", data),)), "/tmp")
        assert (await two.download("/tmp/large", len(data))).whole_file() == data
        await deaf.kill()
        assert await deaf.wait() == 137


async def test_a_sidecar_that_is_killed_is_no_agents_fault(backend, monkeypatch):
    monkeypatch.setattr("terminalbench.sandbox.remote.sandbox._EXIT_TIMEOUT", 0.1)
    async with started(backend, BASE, network=PUBLIC) as sandbox:
        tests = await sandbox.spawn_sealed(Command(["sleep", "100"]), Tree(), print)
        docker("kill", *containers(backend, "sidecar"))
        with pytest.raises(Fault) as raised:
            await tests.wait()
        assert raised.value.party is (await sandbox.cause_of_failure()).party is Party.SANDBOX
        async with started(backend, BASE) as later:
            assert (await sealed(later, "echo alive"))[0].output == "alive\n"


async def test_where_it_cannot_start_each_sandbox_has_its_own_containers(backend, monkeypatch):
    monkeypatch.setattr(shared_sidecar, "CAPABILITIES", ())
    async with started(backend, BASE, network=PUBLIC) as sandbox:
        assert [len(containers(backend, purpose)) for purpose in ("sidecar", "router")] == [1, 1]
        _, rewards = await sealed(sandbox, "wc -l < /proc/net/route > /logs/verifier/routes")
        assert int(rewards["routes"]) > 1
        await sandbox.set_network(NO_NETWORK)
        assert (await sh(sandbox, "wc -l < /proc/net/route")).output in ("0\n", "1\n")
    assert made_by(os.getpid()) == []


async def test_a_start_that_is_given_up_leaves_nothing(backend):
    for delay in (0.02, 0.1, 0.2):
        starting = asyncio.create_task(backend.start(Environment(BASE, network=PUBLIC)))
        await asyncio.wait([starting], timeout=delay)
        if not starting.cancel():
            await starting.result().close()
        await asyncio.wait([starting])
    assert made_by(os.getpid()) == []
