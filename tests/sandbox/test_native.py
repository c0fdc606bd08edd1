"""These tests cover what is particular to the native sandbox."""

import asyncio
import os
import platform
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from support.cli import details, evaluate, tbench
from support.images import BASE
from support.programs import missing
from support.tasks import harbor_task, reward_if, write_files
from terminalbench.core.paths import cache_dir
from terminalbench.sandbox.commands import run
from terminalbench.sandbox.native import children
from terminalbench.sandbox.native.cgroups import Cgroups, Group
from terminalbench.sandbox.native.identity import Identity
from terminalbench.sandbox.native.supervisor import Supervisor
from terminalbench.sandbox.protocol import Command, Limits
from terminalbench.tasks.load import load_task
from terminalbench.tasks.network import NO_NETWORK
from terminalbench.tasks.task import Environment, Resources

MKNODAT = 259 if platform.machine() == "x86_64" else 33


def test_the_host_image_has_the_machines_programs_and_nothing_private(native, tmp_path):
    private = [Path.home(), tmp_path, cache_dir(), __file__, "/etc/shadow", "/etc/ssh", "/home/*/*"]
    test = f"""
        for path in {" ".join(map(str, private))}; do ls -A $path 2>/dev/null; done
        env | grep OF_THE_HOST; touch /usr/bin/mine 2>/dev/null && echo wrote
        {reward_if("[ -x /usr/bin/env ]")}
    """
    harbor_task(tmp_path / "task", image="host", test=test)
    done = evaluate("task", "--env=native", cwd=tmp_path, env={"OF_THE_HOST": "1"})
    [attempt] = details(done["run_dir"], "task")["attempts"]
    assert (attempt["reward"], attempt["verifier"]) == (1, "")
    assert not os.path.exists("/usr/bin/mine")


def test_doctor_tries_each_thing_and_gives_the_fix(native, tmp_path):
    no_daemon = {"DOCKER_HOST": f"unix://{tmp_path}/none", "COLUMNS": "1000"}
    lines = tbench("doctor", cwd=tmp_path, env=no_daemon).stdout.splitlines()
    findings = {line.split()[1]: line for line in lines}
    assert findings["native"].startswith("ok") and "a demo task passed" in findings["native"]
    assert findings["docker"].startswith("no") and "Start Docker" in findings["docker"]


async def test_a_sandbox_sees_its_own_limits_and_cannot_open_the_hosts_disk(native):
    resources = Resources(cpus=0.5, memory_mb=200)
    sandbox = await native.start(Environment(BASE, network=NO_NETWORK, resources=resources))
    if sandbox.facts.limits.memory_mb is None:
        missing("this machine grants us no memory controller")
    limits = "cat /sys/fs/cgroup/{memory.max,memory/memory.limit_in_bytes} 2>/dev/null"
    disk = os.stat(__file__).st_dev
    node = f"perl -e '$p = q(/dev/disk); syscall({MKNODAT}, -100, $p, 060600, {disk})'"
    result = await run(sandbox, Command(["bash", "-c", f"{limits}; {node}; head -c1 /dev/disk"]))
    assert result.output.startswith(f"{200 * 2**20}\nhead: cannot open")


def test_with_version_2_a_group_is_made_beside_ours_with_what_is_handed_down(tmp_path):
    """Plain files stand in for the kernel's, which a machine with version 1 does not have."""
    files = {
        "cgroup.controllers": "",
        "app.slice/cgroup.controllers": "cpu io memory",
        "app.slice/cgroup.subtree_control": "cpu io memory",
        "memberships": "0::/app.slice/ours.scope\n",
    }
    cgroups = Cgroups.discover(str(write_files(tmp_path, files)), f"{tmp_path}/memberships")
    group = Group(cgroups, "one", Limits(cpus=1.5, memory_mb=1))
    group.make()
    subprocess.run(group.joined(["true"]), check=True)
    made = {path.name: path.read_text() for path in (tmp_path / "app.slice/one").iterdir()}
    assert made == {"cpu.max": "150000", "memory.max": "1048576", "cgroup.procs": "0\n"}
    assert group.shown == {"/sys/fs/cgroup": f"{tmp_path}/app.slice/one"}


async def test_with_root_alone_a_task_that_names_another_user_is_refused(native, tmp_path):
    native.machine = replace(native.machine, identity=Identity(rootless=True, id_maps=[]))
    task = load_task(
        harbor_task(tmp_path / "task", tables='[agent]\nuser = "ann"\n[verifier]\nuser = "0:0"')
    )
    [refusal] = map(str, await native.refusals(task))
    assert refusal.startswith("the user ann: install newuidmap")


@pytest.mark.timeout(60)
async def test_thousands_of_calls_at_once_cannot_block_both_ends_of_the_supervisors_socket(native):
    supervisor = Supervisor(Identity.discover())
    try:
        await supervisor.started()
        child = await supervisor.call(children.spawn, ["true"], {})
        await supervisor.call(children.wait, child)
        codes = await asyncio.gather(*[supervisor.call(children.wait, child) for _ in range(5000)])
    finally:
        await supervisor.close()
    assert codes == [0] * 5000


async def test_a_process_that_the_supervisor_no_longer_remembers_counts_as_ended(native):
    supervisor = Supervisor(Identity.discover())
    try:
        await supervisor.started()
        living = await supervisor.call(children.spawn, ["sleep", "60"], {})
        former = living._replace(since=living.since - 1)  # An earlier holder of its id.
        await supervisor.call(children.end, former)
        assert await supervisor.call(children.is_running, living)
    finally:
        await supervisor.close()
