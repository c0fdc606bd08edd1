"""What is particular to the Prime back end. The contract suite covers the rest."""

import signal

import pytest

import terminalbench
from support.cli import details, evaluate, start, tbench, wait_until
from support.images import write_rootfs
from support.prime import LOSE_OUTPUT, REFUSE_INPUT
from support.tasks import SOLVE, Typist, attempt_task, harbor_task
from terminalbench.core.errors import Fault, Party
from terminalbench.sandbox.commands import run
from terminalbench.sandbox.protocol import Change, Command
from terminalbench.tasks.network import NO_NETWORK
from terminalbench.tasks.task import Environment

pytestmark = pytest.mark.parametrize("backend", ["prime"], indirect=True)

SIZED = """network_mode = "no-network"\nworkdir = "/app"\ncpus = 2\nmemory_mb = 3072
storage_mb = 7168\n[agent]\ntimeout_sec = 7200\n[verifier]\ntimeout_sec = 1800"""


@pytest.mark.slow
def test_an_image_is_pushed_once_and_the_machine_is_as_the_task_says(backend, prime, tmp_path):
    recipe = f"ENV GREETING=hello\nRUN echo {tmp_path} > /built"
    solve = f'[ "$GREETING" = hello -a -e /built ] && {SOLVE}'
    harbor_task(
        tmp_path / "é t", image=prime.base, dockerfile=recipe, environment=SIZED, solve=solve
    )
    said = tbench("eval", "é t", "--env=prime", cwd=tmp_path, expect=2).stderr
    assert "its Dockerfile" in said and "--push-to" in said

    flags = ("--env=prime", f"--push-to={prime.registry.host}/built", "--k=2", "--fail-under=1")
    assert tbench("eval", "é t", *flags, cwd=tmp_path).stderr.count("Pushing") == 1
    assert "Pushing" not in tbench("eval", "é t", *flags, cwd=tmp_path).stderr
    made = prime.sandboxes()[-1]
    assert made["dockerImage"].startswith(f"{prime.registry.host}/built:__t-")
    facts = [made[name] for name in ("cpuCores", "memoryGB", "diskSizeGB", "timeoutMinutes")]
    assert facts == [2, 3, 7, 230] and not prime.sandboxes("RUNNING")


@pytest.mark.exhaustive
async def test_a_fork_has_what_the_entrypoint_made(backend, prime, tmp_path):
    recipe = 'ENTRYPOINT ["bash", "-c", "echo $SRANDOM > /key; exec sleep infinity"]'
    task = harbor_task(tmp_path / "task", image=prime.base, dockerfile=recipe)
    async with terminalbench.Pool(
        task, env="prime", push_to=f"{prime.registry.host}/keyed"
    ) as pool:
        first = await pool.reset("task")
        keys = [(await one.run("cat /key")).output for one in (first, await first.fork())]
    assert keys[0] == keys[1] and keys[0].strip().isdigit()


async def test_the_terminal_works_where_the_disk_cannot_hold_an_overlay(backend, prime, tmp_path):
    image = prime.registry.push("on-overlay:1", write_rootfs(tmp_path / "image.tar"))
    agent = Typist("rm /bin/sh", "grep -c ' / overlay' /proc/mounts", SOLVE)
    result = await attempt_task(backend, harbor_task(tmp_path / "task", image=image), agent)
    assert result.reward == 1 and Change("/usr/bin/sh", "deleted") in result.changes.files


@pytest.mark.parametrize(("because", "party"), [("", Party.SANDBOX), ("OOM_KILLED", Party.AGENT)])
async def test_a_lost_machine_is_blamed_by_its_cause(backend, prime, tmp_path, because, party):
    class Loses(Typist):
        async def run(self, trial):
            prime.ask(f"/{prime.sandboxes('RUNNING')[-1]['id']}?because={because}", "DELETE")
            return await super().run(trial)

    task = harbor_task(tmp_path / "task", image=prime.base)
    assert (await attempt_task(backend, task, Loses(SOLVE))).fault.party is party


async def test_a_command_whose_streams_the_service_loses_is_not_taken_for_killed(backend, prime):
    sandbox = await backend.start(Environment(prime.base, network=NO_NETWORK))
    for text, said in ((LOSE_OUTPUT, "replay unavailable"), (REFUSE_INPUT, "stdin RPC failed")):
        with pytest.raises(Fault, match=said) as lost:
            await run(sandbox, Command(["cat"]), stdin=text.encode(), timeout=20)
        assert lost.value.party is Party.SANDBOX


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_sandboxes_are_deleted_however_the_harness_ends(backend, prime, tmp_path, number):
    harbor_task(tmp_path / "task", image=prime.base, solve="sleep 100")
    with start("eval", "task", "--env=prime", "--k=2", cwd=tmp_path) as harness:
        wait_until(lambda: len(prime.sandboxes("RUNNING")) == 2)
        harness.send_signal(number)
    if number == signal.SIGKILL:
        assert "prime: removed 2 leftovers" in tbench("clean", cwd=tmp_path).stdout
    assert not prime.sandboxes("RUNNING")


@pytest.mark.slow
def test_a_missing_or_refused_key_and_a_missing_image_are_named(backend, prime, tmp_path):
    harbor_task(tmp_path / "task", image=prime.base)
    words = ("eval", "task", "--env=prime", "--max-retries=0")
    said = tbench(*words, cwd=tmp_path, env={"PRIME_API_KEY": ""}, expect=2).stderr
    assert "Set PRIME_API_KEY" in said
    said = tbench(*words, "--k=9", cwd=tmp_path, env={"PRIME_API_KEY": "wrong"}, expect=1).stderr
    assert "The run stopped. Prime:" in said
    run = evaluate(*words[1:], f"--image={prime.registry.host}/absent", cwd=tmp_path, expect=1)
    assert "not in its registry" in details(run["run_dir"], "task")["attempts"][0]["reason"]
