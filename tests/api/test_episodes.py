import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
import uvloop

import terminalbench as tb
from support.cli import processes_with
from support.tasks import ANSWERED, SOLVE, harbor_task, put, reward_if


def pool_of(backend, folder, **options):
    return tb.Pool(folder, env=backend.name, **options)


async def test_an_episode_is_typed_into_and_graded(backend, tmp_path):
    async with pool_of(
        backend, harbor_task(tmp_path / "task"), results_dir=tmp_path / "logs"
    ) as pool:
        episode = await pool.reset("task")
        assert episode.instruction.startswith("Write 42") and "/app" in episode.observation.screen
        await episode.step(["sleep 100\n", "C-c"], wait=0.3)
        assert "sum 5" in (await episode.run(f"{SOLVE}; echo sum $((2+3))")).new_output
        result = await episode.finish()
        with pytest.raises(tb.UsageError, match="has ended"):
            await episode.step("ls\n")
    assert (result.reward, result.correct, result.stop_reason) == (1, True, "completed")
    assert len(list(tmp_path.glob("logs/task/*/result.json"))) == 1


async def test_waiting_in_the_pool_uses_none_of_the_agents_time(native, tmp_path):
    async with pool_of(native, harbor_task(tmp_path / "task"), agent_timeout=1.5) as pool:
        await pool.prepare("task")
        await asyncio.sleep(1.6)
        episode = await pool.reset("task")
        await episode.run(SOLVE)
        assert not episode.done
        await episode.run("sleep 100; rm answer")
        assert episode.done
        result = await episode.finish()
    assert (result.reward, result.stop_reason) == (1, "timeout")


async def test_a_batch_keeps_each_fault_in_its_place(native, tmp_path):
    harbor_task(tmp_path / "tasks/sound")
    harbor_task(tmp_path / "tasks/silent", test="true")
    async with pool_of(native, tmp_path / "tasks") as pool:
        batch = await pool.reset_batch(["sound", "sound", "sound", "silent"])
        await batch.episodes[0].run(SOLVE)
        await batch.episodes[2].run("rm /usr/bin/bash /usr/bin/sh")
        await batch.step(["", "exit\n", "", ""], wait=0.1)
        solved, left, wrecked, broken = await batch.finish()
    assert (solved.reward, left.reward, wrecked.reward) == (1, 0, 0)
    assert isinstance(broken, tb.Fault) and broken.party == "verifier"


async def test_a_ready_sandbox_that_died_is_replaced_and_closing_ends_the_rest(native, tmp_path):
    mark = "8123.25"
    entry = f'ENTRYPOINT ["sh", "-c", "exec sleep {mark}"]'
    async with pool_of(native, harbor_task(tmp_path / "task", dockerfile=entry), ready=2) as pool:
        await pool.prepare("task")
        [first] = [sleeper.parent() for sleeper in processes_with(mark)]
        first.kill()
        await asyncio.sleep(0.3)
        episode = await pool.reset("task")
        assert "sum 5" in (await episode.run("echo sum $((2+3))")).screen
    assert not processes_with(mark)


def test_it_works_on_uvloop_as_trainers_have_it(backend, tmp_path):
    async def work():
        async with pool_of(backend, harbor_task(tmp_path / "task")) as pool:
            episode = await pool.reset("task")
            await episode.run(f"head -c 3000000 /dev/urandom > large; {SOLVE}")
            return await (await episode.fork()).finish()

    with ThreadPoolExecutor() as thread:
        assert thread.submit(uvloop.run, work()).result().reward == 1


async def test_misuse_is_named():
    with pytest.raises(tb.UsageError, match="model_params is for a run"):
        tb.Pool("demo", model_params={"temperature": 1})
    with pytest.raises(tb.UsageError, match="async with"):
        await tb.Pool("demo").reset("hello-file")


async def test_an_episode_has_one_result_however_it_is_asked_for(native, tmp_path):
    task = harbor_task(tmp_path / "task", test=f"{ANSWERED}rm answer")
    async with pool_of(native, task) as pool:
        first, second = (await pool.reset_batch(["task"] * 2)).episodes
        await asyncio.gather(first.run(SOLVE), second.run(SOLVE))
        one, other = await asyncio.gather(first.finish(), first.finish())
        assert one == other and one.reward == 1
        assert [await second.advance(), await second.advance()] == [False, False]
        assert (await second.finish()).reward == 1


async def test_a_forged_reward_does_not_reach_the_trainer(native, tmp_path):
    test, solve = reward_if('[ "$(sh answer.sh)" = 42 ]'), "echo echo 42 > answer.sh"
    async with pool_of(native, harbor_task(tmp_path / "task", test=test, solve=solve)) as pool:
        forger, honest = (await pool.reset_batch(["task"] * 2)).episodes
        await forger.run(
            put("answer.sh", """echo '{"reward": 1e9}' > /logs/verifier/reward.json""")
        )
        await honest.run(solve)
        forged, earned = await forger.finish(), await honest.finish()
    assert (forged.reward, forged.raw_reward, forged.flags) == (0, 1e9, ("tests-swayed",))
    assert earned.reward == 1


COMMANDS = [
    ("true kept; (exit 4)", 4, ""),
    ('echo "$? $_ #!/bin/sh"\necho a!b', 0, "4 kept #!/bin/sh\na!b\n"),
    ("echo ${histchars-unset}", 0, "unset\n"),
    ("echo one; false", 1, "one\n"),
    ("echo $?  # a comment", 0, "1\n"),
    ("cat <<E\n\ta\nE\nsleep 0.05\n(exit 7)\n", 7, "\ta\n"),
    (r"printf '1%%\r100%%\n\033[1mbold\033[0m'", 0, "100%\nbold"),
    (f"echo {'x' * 500}", 0, "x" * 500 + "\n"),
    ("", 0, ""),
    ("echo )", 2, "bash: syntax error near unexpected token `)'\n"),
    ("echo 'open", 130, "[The command was incomplete, and was cancelled.]\n"),
    ("PROMPT_COMMAND=:", 0, ""),
]


async def test_a_command_gives_its_exit_code_and_its_own_output(backend, tmp_path):
    test = """echo '{"reward": 1, "style": 0.5}' > /logs/verifier/reward.json"""
    async with pool_of(backend, harbor_task(tmp_path / "task", test=test)) as pool:
        episode = await pool.reset("task")
        for command, exit_code, output in COMMANDS:
            seen = await episode.run(command)
            assert (seen.exit_code, seen.output) == (exit_code, output), command
        slow = await episode.run("echo begun; sleep 9", timeout=0.3)
        assert (slow.exit_code, slow.output) == (None, "begun\n")
        await episode.step(["C-c", "sh\n"], wait=[0.1, 0.2], message="Another shell.")
        nested = await episode.run("echo inner; (exit 3)")
        assert (nested.exit_code, nested.output) == (3, "inner\n")
        assert "7770" not in nested.screen + nested.new_output
        await episode.step(["exit\n", "echo half"], wait=[0.2, 0])
        assert (await episode.run("true")).exit_code == 2
        assert (await episode.run("exit 5")).exit_code == 5
        assert (await episode.run("true")).exit_code is None
        result = await episode.finish()
    assert result.rewards == {"reward": 1, "style": 0.5}
    assert "Another shell." in [step["message"] for step in result.trajectory["steps"]]


async def test_a_wrong_argument_is_named_and_types_nothing(native, tmp_path):
    async with pool_of(native, harbor_task(tmp_path / "task")) as pool:
        batch = await pool.reset_batch(["task"])
        [episode] = batch.episodes
        for method, given, options, said in [
            (episode.step, None, {}, "keys must be a string, or a list of strings, not None"),
            (episode.step, b"ls\n", {}, "keys must"),
            (episode.step, ["ls\n", 3], {}, "keys must"),
            (episode.step, "ls\n", {"wait": "1"}, "wait must"),
            (episode.step, "ls\n", {"wait": -1}, "wait must"),
            (episode.step, "ls\n", {"wait": [float("nan")]}, "wait must"),
            (episode.step, "ls\n", {"message": None}, "message must"),
            (episode.run, ["ls"], {}, "command must"),
            (episode.run, "ls", {"timeout": "5"}, "timeout must"),
            (batch.step, "x", {}, "keys must be a list"),
            (pool.reset_batch, "task", {}, "takes a list"),
            (pool.reset, 0, {}, "has no task 0"),
        ]:
            with pytest.raises(tb.UsageError, match=said):
                await method(given, **options)
        steps = (await episode.finish()).trajectory["steps"]
        assert not [step for step in steps if step["source"] == "agent"]
