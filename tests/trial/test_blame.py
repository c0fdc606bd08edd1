"""Whatever the agent can cause counts against it, and nothing else does."""

import asyncio
import os

import pytest

from support.images import fetch, server
from support.tasks import (
    ANSWERED,
    OVERRUN,
    SOLVE,
    Script,
    Typist,
    attempt_task,
    harbor_task,
    put,
    reward_if,
    write_files,
)
from terminalbench.agents.reference import Nop, Oracle
from terminalbench.core.aio import Once
from terminalbench.core.errors import Party
from terminalbench.sandbox.limits import DEFAULT_MEMORY_MB, DEFAULT_STORAGE_MB, cores_here
from terminalbench.trial.outcome import StopReason

OFFLINE = 'network_mode = "no-network"\nworkdir = "/app"\n'
SCORER = """perl -e 'open F, "answer" or die; $x = <F>; print $x =~ /nan/ ? "nan" : 42 / $x' \
    > /logs/verifier/reward.txt"""


def burn(seconds):
    """A command that needs so much of one CPU."""
    return f"perl -e 'until ((times)[0] > {seconds}) {{ $x++ for 1..1e4 }}'"


async def test_an_answer_that_crashes_the_scorer_is_a_failure(backend, tmp_path):
    task, controls = harbor_task(tmp_path / "task", test=SCORER), Once()
    agents = [*map(Script, (SOLVE, "echo 0 > answer", "echo nan > answer")), Nop()]
    results = [await attempt_task(backend, task, agent, controls=controls) for agent in agents]
    assert [result.correct for result in results] == [True, False, False, False]
    assert "own solution" in results[1].reason


DOWNLOAD = "cat </dev/tcp/127.0.0.1/9 >/usr/local/bin/r || echo 'curl: (7) Failed to connect'\n"


@pytest.mark.parametrize("solve", [SOLVE, None])
async def test_tests_that_cannot_download_their_runner_give_no_verdict(native, tmp_path, solve):
    task = harbor_task(tmp_path / "task", test=DOWNLOAD + reward_if("pytest /tests"))
    if not solve:
        (task / "solution/solve.sh").unlink()
    result = await attempt_task(native, task, Script(SOLVE))
    assert (result.correct, result.raw_reward, result.fault.party) == (None, 0, Party.VERIFIER)
    assert "Failed to connect" in result.reason


async def test_a_failure_that_the_solution_does_not_meet_is_the_agents(native, tmp_path):
    harmless = harbor_task(tmp_path / "a", test=DOWNLOAD + ANSWERED)
    install = put("/usr/local/bin/pytest", "#!/bin/sh", 755)
    to_install = harbor_task(tmp_path / "b", test=reward_if("pytest"), solve=install)
    for task in (harmless, to_install):
        result = await attempt_task(native, task, Script("echo 7 > answer"))
        assert (result.reward, result.correct, result.fault) == (0, False, None)


async def test_a_download_that_failed_once_is_not_the_agents_failure(native, tmp_path):
    """The outage is a file that only the first sandbox has."""
    test = "[ -e /.tb-home ] && echo 'Could not resolve host: mirror' && exit 6\n"
    task = harbor_task(tmp_path / "task", test=test + ANSWERED)
    assert (await attempt_task(native, task, Script(f"mkdir /.tb-home; {SOLVE}"))).reward == 1
    faked = put("run.sh", "echo 'Could not resolve host: mirror'; [ ! -e /.tb-home ]")
    task = harbor_task(tmp_path / "code", test=reward_if("sh run.sh"), solve="echo > run.sh")
    assert (await attempt_task(native, task, Script(f"mkdir /.tb-home\n{faked}"))).reward == 0


async def test_after_an_outage_the_tests_still_reach_the_agents_server(native, tmp_path):
    outage = "rmdir /.tb-home 2>&- && echo 'Could not resolve host: mirror' && exit 6\n"
    serve = f"{server(8080)} &>/dev/null & {fetch(8080)}"
    reaches = reward_if("cat </dev/tcp/127.0.0.1/8080")
    task = harbor_task(tmp_path / "task", test=outage + reaches, solve=serve)
    assert (await attempt_task(native, task, Script(f"mkdir /.tb-home; {serve}"))).reward == 1


async def test_breaking_the_next_steps_set_up_is_a_failure(native, tmp_path):
    steps = '[[steps]]\nname = "one"\n[[steps]]\nname = "two"'
    files = {"steps/two/workdir/setup.sh": "[ ! -e spanner ]"}
    for name in ("one", "two"):
        files[f"steps/{name}/instruction.md"] = "Write 42."
        files[f"steps/{name}/solution/solve.sh"] = SOLVE
    task = harbor_task(tmp_path / "task", tables=steps, files=files)
    assert (await attempt_task(native, task, Script("touch spanner"))).fault.party is Party.AGENT
    write_files(task, {"steps/two/workdir/setup.sh": "false"})
    assert (await attempt_task(native, task, Script(SOLVE))).fault.party is Party.TASK


LATE = f"nohup sh -c 'until [ -e /tmp/testing ]; do :; done; {SOLVE}' >/dev/null 2>&1 &"
# No fixed wait would do, since the agent's clock leaves out its waits for a CPU.
JOB_RUNS = "grep -qs 'tmp/testin[g]' /proc/$(cat /tmp/job)/cmdline"
UNTIL_JOB_ENDS = f"for _ in {{1..300}}; do {JOB_RUNS} || break; sleep 0.1; done"
RELEASE_JOB = f"touch /tmp/testing; {UNTIL_JOB_ENDS}\n{ANSWERED}"
IDLE = "mkfifo ask; nohup sh -c 'read x < ask; echo $x > told' >/dev/null 2>&1 &"


@pytest.mark.slow
async def test_at_a_timeout_busy_jobs_stop_and_services_stay(backend, tmp_path):
    test = f"touch /tmp/testing; {fetch(8001)}; echo hi > ask; sleep 0.5; cat told\n{ANSWERED}"
    busy_server = server(8001).replace("listen(S,9);", "listen(S,9); fork or do { 1 while 1 };")
    agent = Typist(IDLE, f"{busy_server} &", fetch(8001), LATE, OVERRUN)
    result = await attempt_task(
        backend,
        harbor_task(tmp_path / "task", test=test),
        agent,
        agent_timeout=4,
        verifier_timeout=20,
    )
    assert (result.stop_reason, result.reward) == (StopReason.TIMEOUT, 0)
    assert result.steps[0].verdict.output.split()[:2] == ["served", "hi"]


@pytest.mark.slow
@pytest.mark.exhaustive_on_docker
async def test_handing_in_early_gives_a_job_no_more_time(backend, tmp_path):
    def attempt(name, wait, seconds):
        task = harbor_task(tmp_path / name, test=f"{wait}; {RELEASE_JOB}")
        agent = Script(f"{LATE} echo $! >/tmp/job")
        return attempt_task(backend, task, agent, agent_timeout=seconds)

    late, in_time = await asyncio.gather(
        attempt("late", UNTIL_JOB_ENDS, 1), attempt("in-time", "sleep 2.5", 60)
    )
    assert (late.reward, in_time.reward, late.stop_reason) == (0, 1, StopReason.COMPLETED)


@pytest.mark.slow
async def test_handing_in_early_gives_no_more_time_to_a_job_that_waits_for_the_disk(
    backend, tmp_path
):
    # After a clone with CLONE_VFORK, the parent is in that same state until its child ends.
    clone = {"x86_64": 56, "aarch64": 220}[os.uname().machine]
    child = "open F, q(>/tmp/begun); select undef, undef, undef, 0.2 until -e q(/tmp/testing); exit"
    job = f"perl -e 'syscall({clone}, 0x4011, 0, 0, 0, 0) or do {{ {child} }}'; {SOLVE}"
    begun = "until [ -e /tmp/begun ]; do sleep 0.1; done"
    agent = Script(f"{{ {job}; }} &>/dev/null & echo $! >/tmp/job; {begun}")
    task = harbor_task(tmp_path / "task", test=f"{UNTIL_JOB_ENDS}; {RELEASE_JOB}")
    result = await attempt_task(backend, task, agent, agent_timeout=2)
    assert (result.reward, result.stop_reason) == (0, StopReason.COMPLETED)


async def test_ending_the_sandbox_through_its_first_process_earns_no_new_try(backend, tmp_path):
    number = {"x86_64": 302, "aarch64": 261}[os.uname().machine]
    limit = f"""perl -e '$l = pack("QQ", 1, 1); print syscall({number}, 1, 0, $l, 0)'"""
    work = "timeout 10 yes '' > /proc/1/fd/0"
    agent = Script(f"[ $({limit}) = 0 ] && {work}")
    result = await attempt_task(backend, harbor_task(tmp_path / "task"), agent)
    assert result.correct is False


async def test_stopping_every_process_stalls_nothing(backend, tmp_path):
    task = harbor_task(tmp_path / "task")
    async with asyncio.timeout(100):  # Below the longest that we would wait for an answer.
        result = await attempt_task(backend, task, Script("kill -STOP -1"), agent_timeout=30)
    assert (result.correct, result.stop_reason) == (False, StopReason.COMPLETED)


@pytest.mark.slow
@pytest.mark.parametrize("phase", ["agent", "verifier"])
@pytest.mark.exhaustive_on_docker
async def test_waiting_for_a_neighbours_cpu_is_not_counted(backend, tmp_path, phase):
    test, work = (burn(1.5), "") if phase == "verifier" else ("", burn(1.5))
    task = harbor_task(
        tmp_path / "task", environment=f"{OFFLINE}cpus = 1", test=f"{test}\n{ANSWERED}"
    )
    limit = {f"{phase}_timeout": 4}
    trials = (
        attempt_task(backend, task, Script(f"{work}\n{SOLVE}"), **limit)
        for _ in range(4 * cores_here())
    )
    assert {result.reward for result in await asyncio.gather(*trials)} == {1}


async def test_an_agents_own_load_is_counted(backend, tmp_path):
    task = harbor_task(tmp_path / "task", environment=f"{OFFLINE}cpus = 1")
    work = f"for n in 1 2 3 4 5 6 7 8; do {burn(1)} & done; wait; {SOLVE}"
    result = await attempt_task(backend, task, Script(work), agent_timeout=2)
    assert (result.stop_reason, result.reward) == (StopReason.TIMEOUT, 0)


@pytest.mark.parametrize(
    "filling",
    [
        "cat /dev/zero > big",
        "dd if=/dev/zero of=big bs=1M count=30",
        "exec > big; rm big; cat /dev/zero",
        "seq 10000 | xargs touch",
    ],
    ids=["endless", "just over", "deleted", "empty files"],
)
async def test_a_disk_filler_fails_at_its_own_limit(backend, tmp_path, filling):
    task = harbor_task(tmp_path / "task", environment=f"{OFFLINE}storage_mb = 20")
    filler, neighbour = await asyncio.gather(
        attempt_task(backend, task, Script(f"{SOLVE}; {filling}"), agent_timeout=15),
        attempt_task(
            backend, task, Script(f"dd if=/dev/zero of=f bs=1M count=15; sleep 1; {SOLVE}")
        ),
    )
    assert (filler.correct, filler.metrics.limits_hit) == (False, ["storage"])
    assert "20 MB of storage" in filler.reason and neighbour.reward == 1


async def test_a_sandbox_that_declares_no_limits_gets_the_defaults(backend, tmp_path):
    result = await attempt_task(backend, harbor_task(tmp_path / "task"), Oracle())
    enforced = result.conditions.enforced
    assert enforced.storage_mb == DEFAULT_STORAGE_MB
    if backend.name == "docker" or "memory" in backend.machine.cgroups.parents:
        assert enforced.memory_mb == DEFAULT_MEMORY_MB
