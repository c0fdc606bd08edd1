import asyncio
import os
import pickle
from dataclasses import replace

import pytest

import terminalbench as tb
from support.compose import IDLE, compose_task
from support.tasks import SOLVE, harbor_task, reward_if

SHELL_STATE = """
mkdir -p 'a b'/c; cd /tmp; pushd '/app/a b' >/dev/null; export MINE='one
two'; plain=2; declare -A table=([k]=v); declare -r fixed=3; unset HOSTNAME; alias hi='echo hi'
twice() { echo "$1$1"; }; umask 027; shopt -s extglob; set -o pipefail -u; set -- x 'y z'
trap 'echo bye' EXIT; PS1='mine> '; hash -p /bin/cat remembered
"""
SHOW = (
    'echo "$? $_ $PWD $(dirs) $MINE $plain ${table[k]} ${HOSTNAME-unset} $2"; hi; twice a; umask;'
    "printenv MINE; declare -p fixed; trap; hash -t remembered; shopt extglob; echo $SHELLOPTS;"
    "history | cut -c8-"
)
COUNTER = """cat > count.py <<E
import http.server
class Counter(http.server.BaseHTTPRequestHandler):
    count = START
    def do_GET(self):
        Counter.count += 1
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"count %d\\n" % Counter.count)
http.server.HTTPServer(("127.0.0.1", 8000), Counter).serve_forever()
E
python3 -SB count.py > log 2>&1 & echo $! > pid"""
ASK = r"(exec 3<>/dev/tcp/127.0.0.1/8000 && printf 'GET / HTTP/1.0\n\n' >&3 && tail -1 <&3) 2>&-"
UNTIL_UP = f"until {ASK}; do sleep 0.02; done"


def pool_of(backend, folder, **options):
    return tb.Pool(folder, env=backend.name, **options)


async def test_a_fork_has_the_shell_the_screen_and_the_trajectory(backend, tmp_path):
    async with pool_of(backend, harbor_task(tmp_path / "task")) as pool:
        first = await pool.reset("task")
        await first.run(SHELL_STATE)
        before = await first.run("printf unended; (exit 3)")
        second = await first.fork()
        third = await pool.reset(pickle.loads(pickle.dumps(await second.snapshot())))
        episodes = (first, second, third)
        for each in episodes:
            assert each.observation == before
            look = await each.step()
            assert (look.screen, look.new_output) == (before.screen, None)
        shown = [(await each.run(SHOW)).output for each in episodes]
        assert shown[0].startswith(
            "3 unended /app/a b /app/a b /tmp one\ntwo 2 v unset y z\nhi\naa\n0027"
        )
        assert shown[0] == shown[1] == shown[2]
        results = [await each.finish() for each in episodes]
    steps = [result.trajectory["steps"] for result in results]
    assert steps[0][:2] == steps[1][:2] == steps[2][:2] and len(steps[2]) == 4


async def test_neither_sees_what_the_other_does_next(backend, tmp_path):
    task = harbor_task(tmp_path / "task")
    async with pool_of(backend, task, ready=1) as pool:
        first = await pool.reset("task")
        await first.run("echo 4 > half; rm /etc/group; ln -s half link")
        second = await first.fork()
        await first.run("echo 5 > half")
        await second.run("[ -e /etc/group ] || echo $(cat link)2 > answer")
        snapshot = await second.snapshot()
        third = await pool.reset(snapshot)
        assert [(await each.finish()).reward for each in (first, second, third)] == [0, 1, 1]

    harbor_task(tmp_path / "task", instruction="Another task.")
    async with pool_of(backend, task) as pool:
        with pytest.raises(tb.UsageError, match="has changed"):
            await pool.reset(snapshot)


async def test_a_fork_keeps_links_times_and_shared_memory(backend, tmp_path):
    test = reward_if("[ a -ef b -a -s b -a c -nt e -a -e /dev/shm/d ]")
    async with pool_of(backend, harbor_task(tmp_path / "task", test=test)) as pool:
        episode = await pool.reset("task")
        await episode.run("touch -d @9.1 a e; ln a b; touch -d @9.2 c")
        episode = await episode.fork()
        await episode.run("echo more >> a; touch /dev/shm/d")
        assert (await (await episode.fork()).finish()).reward == 1


async def test_a_folder_that_was_made_anew_stays_empty(native, tmp_path):
    async with pool_of(native, harbor_task(tmp_path / "task")) as pool:
        episode = await pool.reset("task")
        await episode.run("rm -r /etc; mkdir /etc; echo root:x:0:0::/root:/bin/sh > /etc/passwd")
        for copy in (await pool.reset(await episode.snapshot()), await episode.fork()):
            assert (await copy.run("ls /etc")).output == "passwd\n"


async def test_shared_files_behave_and_count_as_if_there_had_been_no_fork(native, tmp_path):
    work = [
        "mkdir -p d/e old; echo 1 > d/e/f; echo 2 > gone; echo 3 > old/x; rm /etc/group",
        'python3 -SBc \'import os; os.rename("d", "moved")\'; rm -r gone old; mkdir old',
        f"echo 4 >> moved/e/f; chmod 700 moved; echo x > /tests/t; ! mv /logs /l && {SOLVE}",
    ]
    listing = "find /app /tests -printf '%p %m %y\\n' | sort; cat moved/e/f"
    task = harbor_task(tmp_path / "task", image="host")
    async with pool_of(native, task, results_dir=tmp_path / "logs") as pool:
        plain, original = await pool.reset("task"), await pool.reset("task")
        forked = original
        for command in work:
            assert (await plain.run(command)).exit_code == 0
            assert (await forked.run(command)).exit_code == 0
            parent, forked = forked, await forked.fork()
            await parent.close()
        copied = await pool.reset(await forked.snapshot())
        episodes = (plain, forked, copied)
        assert len({(await each.run(listing)).output for each in episodes}) == 1
        assert [(await each.finish()).reward for each in episodes] == [1, 1, 1]
    lists = [(each.directory / "changes.json").read_text() for each in (plain, forked)]
    assert len({text[text.index('"files"') :] for text in lists}) == 1


@pytest.mark.skipif(os.geteuid() != 0, reason="an ordinary user's forks copy their files")
async def test_files_are_shared_until_their_last_episode_ends(native, tmp_path):
    async with pool_of(native, harbor_task(tmp_path / "task")) as pool:
        first = await pool.reset("task")
        inode = (await first.run("echo 42 > answer; ls -i answer")).output
        forks = await asyncio.gather(first.fork(), first.fork())
        assert {(await each.run("ls -i answer")).output for each in forks} == {inode}
        # The first process still stands in the old root.
        assert (await first.run("echo 0 > /proc/1/cwd/answer")).exit_code == 1
        shared = first._trial.sandbox._directory.parent / "shared"
        await first.close()
        assert [(await each.finish()).reward for each in forks] == [1, 1]
        assert not list(shared.iterdir())


async def test_shared_files_count_against_the_storage_limit(native, tmp_path):
    async with pool_of(native, harbor_task(tmp_path / "task"), override_storage_mb=20) as pool:
        first = await pool.reset("task")
        await first.run(f"head -c 12000000 /dev/zero > one; {SOLVE}")
        second = await first.fork()
        await first.run("echo >> one")
        await second.run("cp one two")
        assert [(await each.finish()).reward for each in (first, second)] == [1, 0]


async def test_a_fork_has_the_time_that_was_left(native, tmp_path):
    async with pool_of(native, harbor_task(tmp_path / "task"), agent_timeout=1.5) as pool:
        first = await pool.reset("task")
        await first.run("sleep 1")
        second = await first.fork()
        await second.run(f"sleep 1; {SOLVE}")
        third = await second.fork()
        assert second.done and third.done
        results = [await each.finish() for each in (second, third)]
    assert [(one.reward, one.stop_reason) for one in results] == [(0, "timeout")] * 2


async def test_a_server_is_forked_with_what_it_remembers(native, tmp_path):
    test = reward_if(f'[ "$( {ASK})" = "count 4" ] && kill -0 $(cat pid) && [ -s key ]')
    async with pool_of(native, harbor_task(tmp_path / "task", image="host", test=test)) as pool:
        first = await pool.reset("task")
        # This ends before the server begins, so it need not repeat.
        await first.run("od -An -N8 /dev/urandom | tee key; touch name$RANDOM$RANDOM; sleep 0.1")
        await first.run(COUNTER.replace("START", "0"))
        await first.run(UNTIL_UP)
        await first.run(f"date +%T > when; {ASK}; sleep 1")
        second = await first.fork()
        assert (await second.step()).screen == first.observation.screen
        seen = [await each.run(f"ls; cat key when log; {ASK}") for each in (first, second)]
        assert seen[0].output == seen[1].output and seen[0].output.endswith("count 3\n")
        assert [(await each.finish()).reward for each in (first, second)] == [1, 1]


async def test_a_replayed_fork_is_forked_again(native, tmp_path):
    async with pool_of(native, harbor_task(tmp_path / "task")) as pool:
        episode = await pool.reset("task")
        key = (await episode.run("echo $SRANDOM > key; cat key; sleep 0.1")).output
        await episode.run("sleep 99 & printf unended")
        await (await episode.fork()).close()
        for _ in range(2):
            episode = await episode.fork()
        assert (await episode.run("kill -0 %1 && cat key")).output == key


@pytest.mark.parametrize("number", ["4", "$SRANDOM"])
async def test_a_copy_is_replayed_while_its_shell_is_busy(native, tmp_path, number):
    async with pool_of(native, harbor_task(tmp_path / "task")) as pool:
        episode = await pool.reset("task")
        await episode.run(f"n={number}; printf '%s\\n' {{1..99}} $SRANDOM")
        now = await episode.snapshot()
        actions = tuple(replace(one, began=one.began - 3600) for one in now.actions)
        episode = await pool.reset(replace(now, actions=actions, taken=now.taken - 3600))
        await episode.step("read -r m; echo $n$m > answer\n", wait=0.1)
        async with asyncio.timeout(60):  # And not the hour for which the snapshot was kept.
            if number == "4":
                second = await episode.fork()
                await second.step("2\n", wait=20, until_idle=True)
                assert (await second.finish()).reward == 1
            else:
                with pytest.raises(tb.ForkError, match="shell: `declare -- n="):
                    await episode.fork()


async def test_a_replay_that_cannot_be_checked_is_an_error(native, tmp_path, monkeypatch):
    monkeypatch.setattr("terminalbench.trial.terminal.cast.MAX_RECORDED", 1000)
    async with pool_of(native, harbor_task(tmp_path / "task")) as pool:
        episode = await pool.reset("task")
        await episode.run("echo {1..999}; sleep 99 & echo $SRANDOM")
        with pytest.raises(tb.ForkError, match="printed too much"):
            await episode.fork()


def task_with_entrypoint(folder, then):
    script = f"#!/bin/bash\necho $SRANDOM > /app/key; touch /app/same /app/at$SRANDOM; {then}\n"
    return harbor_task(
        folder,
        dockerfile='COPY start /start\nENTRYPOINT ["bash", "/start"]',
        files={"environment/start": script},
    )


async def test_what_an_entrypoint_made_is_forked(backend, tmp_path):
    task = task_with_entrypoint(tmp_path / "task", 'exec "$@"')
    async with pool_of(backend, task, results_dir=tmp_path / "logs") as pool:
        first = await pool.reset("task")
        shown = (await first.run("ls; cat key")).output
        shared = await first.fork()
        copied = await pool.reset(await shared.snapshot())
        await first.run("sleep 99 &")
        for each in (shared, copied, await first.fork()):
            assert (await each.run("ls; cat key")).output == shown
            await each.finish()
            assert "/app/same" not in (each.directory / "changes.json").read_text()


async def test_an_entrypoint_that_runs_on_must_repeat_its_files(backend, tmp_path):
    async with pool_of(backend, task_with_entrypoint(tmp_path / "task", "sleep 99")) as pool:
        episode = await pool.reset("task")
        with pytest.raises(tb.ForkError, match="differ in /app/at"):
            await episode.fork()


@pytest.mark.parametrize(
    ("commands", "difference"),
    [
        ([COUNTER.replace("START", "$RANDOM$RANDOM + 0"), UNTIL_UP, "rm count.py"], "output"),
        (["sleep 99 &", "echo $RANDOM$RANDOM > secret"], "/app/secret"),
        (["sleep 99 &", "secret=$RANDOM$RANDOM"], "shell"),
        (["sleep 99$RANDOM$RANDOM &"], "what runs"),
    ],
)
async def test_what_does_not_repeat_is_an_error(native, tmp_path, commands, difference):
    async with pool_of(native, harbor_task(tmp_path / "task", image="host")) as pool:
        episode = await pool.reset("task")
        for command in ("RANDOM=$$$SRANDOM", *commands):
            await episode.run(command)
        with pytest.raises(tb.ForkError, match=difference) as raised:
            await episode.fork()
        assert difference in str(pickle.loads(pickle.dumps(raised.value)))
        await episode.run(SOLVE)
        assert (await episode.finish()).reward == 1


@pytest.mark.parametrize(
    ("begin", "end"),
    [
        ("read -r n; echo ${n}2 > answer\n", "4\n"),
        ("echo 4", "2 > answer\n"),
        ("exec 3> answer\n", "echo 42 >&3\n"),
        ("ulimit -n 42\n", "ulimit -n > answer\n"),
        ("(sleep 1.5; echo 42 > answer) &\n", "wait\n"),
    ],
)
@pytest.mark.exhaustive_on_docker
async def test_work_under_way_is_forked(backend, tmp_path, begin, end):
    async with pool_of(backend, harbor_task(tmp_path / "task")) as pool:
        first = await pool.reset("task")
        await first.step(begin, wait=0.2)
        second = await first.fork()
        await second.step(end, wait=20, until_idle=True)
        assert (await second.finish()).reward == 1


@pytest.mark.parametrize("meanwhile", ["true", "sleep 99 &"])
@pytest.mark.exhaustive_on_docker
async def test_a_later_step_is_forked_with_the_earlier_verdict(backend, tmp_path, meanwhile):
    files = {
        "steps/one/instruction.md": "First.",
        "steps/one/workdir/given": "",
        "steps/one/tests/test.sh": reward_if("[ -e one ]"),
        "steps/two/instruction.md": "Second.",
        "steps/two/tests/test.sh": reward_if("[ -e two -a ! -e given ]"),
    }
    steps = '[[steps]]\nname = "one"\n[[steps]]\nname = "two"'
    async with pool_of(backend, harbor_task(tmp_path / "task", tables=steps, files=files)) as pool:
        first = await pool.reset("task")
        await first.run(f"touch one; rm given; {meanwhile}")
        assert await first.advance()
        await first.run("rm one")
        for copy in (await first.fork(), await pool.reset(await first.snapshot())):
            assert (copy.instruction, copy.steps_left) == ("Second.", 0)
            await copy.run("touch two")
            assert (await copy.finish()).reward == 1
        assert (await first.finish()).reward == 0.5


@pytest.mark.exhaustive_on_docker
async def test_other_services_are_forked_with_what_they_were_told(backend, tmp_path):
    listen = "socket(S,2,1,0); bind(S,pack('Sna4x8',2,8080,'')); listen(S,9);"
    count = "while (accept(C,S)) { print C ++$$n, qq(\\n); close C }"
    services = {"main": IDLE, "counter": {**IDLE, "command": ["perl", "-e", listen + count]}}
    ask = "cat < /dev/tcp/counter/8080"
    task = compose_task(tmp_path / "task", services, test=reward_if(f'[ "$({ask})" = 3 ]'))
    async with pool_of(backend, task) as pool:
        first = await pool.reset("task")
        assert (await first.run(ask)).output == "1\n"
        second = await first.fork()
        assert (await second.run(ask)).output == "2\n"
        assert [(await each.finish()).reward for each in (first, second)] == [0, 1]
