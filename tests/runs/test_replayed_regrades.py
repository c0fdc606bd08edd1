"""An attempt whose files are not enough for the new tests is replayed, with no model call."""

import json
from pathlib import Path

import pytest

from support.cli import details
from support.compose import IDLE, compose_task
from support.experiments import CountingModel, rewards, run, run_json, write_task
from support.gateway import ASK
from support.images import fetch, server
from support.model_server import OVERFLOW, Answer, ModelServer, calls, json_reply
from support.tasks import ANSWERED, SOLVE, reward_if

pytestmark = pytest.mark.usefixtures("native_image")

BROKEN = reward_if("false")
SERVED = reward_if('[ "$(cat </dev/tcp/127.0.0.1/8080)" = served ]')
RANDOM = "cat /proc/sys/kernel/random/uuid"
NO_FILES = "--keep-changes-mb=0"


def serving(text="served"):
    return f"{server(8080, text)} &>/dev/null & {fetch(8080)}"


def bash(command):
    return calls("bash", command=command)


def does(command):
    return lambda messages: "Done." if messages[-1]["role"] == "tool" else bash(command)


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def model():
    with CountingModel() as counting:
        yield counting


@pytest.fixture
def mended(monkeypatch):
    """Runs a script, calls `mend`, and gives the attempt of `--from` with its model `requests`."""
    # An edited mount stands in for whatever may differ unnoticed, such as a remote server.
    monkeypatch.setattr("terminalbench.runs.agent_inputs.mount_digest", lambda _: "unchanged")

    def again(harness, script, mend, *flags, expect=0):
        with ModelServer(script) as model:
            priced = '--model-params={"prices": {"input": 1000, "output": 1000}, "max_retries": 0}'
            words = ("eval", "tasks", harness, "m", "--model-base-url", model.url, priced, *flags)
            first = Path(run_json(*words, "--run-id=first")["run_dir"])
            mend()
            before = model.count
            said = run(*words, "--run-id=second", "--from", first, expect=expect).err
        [was], [now] = (details(r, "a")["attempts"] for r in (first, first.with_name("second")))
        return now | {"was": was, "requests": model.count - before, "said": said}

    return again


def assert_replayed(attempt, reward=1):
    how = [verdict.get("regraded") for verdict in attempt["verdicts"]]
    assert (attempt["requests"], how) == (0, [None, "replay"]), attempt["said"]
    assert attempt["reward"] == reward
    for name in ("metrics", "stop_reason", "trajectory"):
        assert attempt[name] == attempt["was"][name]


def assert_no_verdict(attempt, cause):
    assert (attempt["requests"], attempt["reward"]) == (0, None) and cause in attempt["said"]


def test_a_server_is_brought_back_for_the_mended_tests_and_no_call_is_repeated(model):
    write_task("a", test=BROKEN)
    model.work["a"] = [serving(), serving("wrong"), "true"]
    first = model.evaluate("first", "--k=3")
    write_task("a", solve=serving(), test=SERVED)
    flags = ("--k=3", "--from", first)

    dry = run_json(*model.words("second", *flags, "--dry-run"))
    assert [dry[name] for name in ("regrade", "replay", "run", "cost_usd")] == [1, 2, 0, 0]
    assert "Would also replay 2" in run(*model.words("second", *flags, "--dry-run")).out

    said = run(*model.words("second", *flags)).out
    second = first.with_name("second")
    assert (rewards(second), model.count) == ({"a": [1, 0, 0]}, 6)
    assert "Cost: $0.6000, of which $0" in said
    was, now = (details(one, "a")["attempts"] for one in (first, second))
    assert [one["conditions"]["regraded"] for one in now] == ["replay", "replay", "files"]
    assert [one["metrics"] for one in now] == [one["metrics"] for one in was]

    assert "a #1: fail -> pass" in run("regrade", first).out
    assert (rewards(first), model.count) == ({"a": [1, 0, 0]}, 6)


def test_a_job_that_only_bash_runs_is_brought_back(mended):
    job = "mkfifo /tmp/pipe; { while :; do echo served >/tmp/pipe; done; } &>/dev/null &"
    test = reward_if('[ "$(timeout 5 head -1 /tmp/pipe)" = served ]')
    write_task("a", test=BROKEN)
    assert_replayed(mended("tools", does(job), lambda: write_task("a", solve=job, test=test)))


@pytest.mark.slow
def test_an_attempt_whose_replay_differs_gets_no_second_chance(model):
    write_task("a", test=BROKEN)
    model.work["a"] = [serving(), f"{serving()}; {RANDOM}"]
    first = model.evaluate("first", "--k=2")
    write_task("a", solve=serving(), test=SERVED)
    model.attempts()
    said = run(*model.words("second", "--k=2", "--from", first), expect=1).err
    assert model.attempts() == {} and "Turn 1 differs" in said
    assert rewards(first.with_name("second")) == {"a": [1, None]}

    said = run("regrade", first, expect=1).out
    assert "#1: fail -> pass" in said and "#2: cannot be regraded, and has no verdict" in said
    write_task("a", solve=serving(), test=SERVED, tables="[agent]\ntimeout_sec = 77")
    assert "limits, network or variables" in run("regrade", first, expect=1).out
    assert model.attempts() == {}


@pytest.mark.exhaustive
def test_terminus2_is_replayed_with_its_summary(mended):
    write_task("a", test=BROKEN)
    done, asides = json_reply(done=True), ["Summary", "Questions", "Answers"]
    typed = [json_reply(f"{keys}\n", duration=5) for keys in ("date", "ls", serving())]
    script = [*typed[:2], OVERFLOW, *asides, typed[2], done, done]
    idle = '--harness-params={"wait": "idle"}'
    assert_replayed(
        mended("terminus2", script, lambda: write_task("a", solve=serving(), test=SERVED), idle)
    )


LIMITS = {
    "max_turns": ([], "--max-turns=1"),
    "max_cost": ([], "--max-trial-cost=0.09"),
    "context_limit": ([OVERFLOW], "--k=1"),
    "timeout in a command": ([bash("sleep 9; pkill perl")], "--agent-timeout=1"),
    "timeout in a reply": ([Answer("Very, very slowly.", pace=0.6)], "--agent-timeout=1"),
}


@pytest.mark.parametrize(
    "ending",
    [
        pytest.param(n, marks=pytest.mark.exhaustive if " " in n else pytest.mark.slow)
        for n in LIMITS
    ],
)
def test_an_attempt_that_met_a_limit_ends_there_again(mended, ending):
    write_task("a", test=BROKEN)
    later, flag = LIMITS[ending]
    now = mended(
        "tools",
        [bash(serving()), *later],
        lambda: write_task("a", solve=serving(), test=SERVED),
        flag,
    )
    assert_replayed(now)
    assert now["stop_reason"] == ending.split()[0]


@pytest.mark.parametrize(
    ("command", "flag", "cause"),
    [
        pytest.param("cat /pause", "--max-turns=1", "It showed '9'", marks=pytest.mark.slow),
        pytest.param(
            "sleep $(cat /pause)", "--agent-timeout=1", "nothing more", marks=pytest.mark.exhaustive
        ),
        pytest.param(
            "if grep -q 9 /pause; then sleep 99 &>/dev/null & fi",
            "--k=1",
            "processes",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_an_ending_that_differs_gives_no_verdict(mended, tmp_path, command, flag, cause):
    def mend():
        write_task("a")
        pause.write_text("0")

    write_task("a", test=BROKEN)
    (pause := tmp_path / "pause").write_text("9")
    flags = (flag, NO_FILES, f"--mount={pause}:/pause")
    assert_no_verdict(mended("tools", does(f"{SOLVE}; {command}"), mend, *flags, expect=1), cause)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("before", "after", "steps"),
    [(ANSWERED, ANSWERED, 2), (ANSWERED, BROKEN, 1), (BROKEN, ANSWERED, 0)],
    ids=["all", "fewer", "more"],
)
def test_steps_are_replayed_as_far_as_the_new_tests_let_them(mended, before, after, steps):
    def write(one, two):
        tables = '[[steps]]\nname = "one"\nmin_reward = 1\n[[steps]]\nname = "two"'
        files = {f"steps/{name}/instruction.md": f"Do {name}." for name in ("one", "two")}
        files |= {"steps/one/tests/test.sh": one, "steps/two/tests/test.sh": two}
        (write_task("a", tables=tables, files=files) / "instruction.md").unlink()

    write(before, BROKEN)
    counts = reward_if("grep -q '\"total_prompt_tokens\": *160' /logs/agent/trajectory.json")
    now = mended("tools", does(SOLVE), lambda: write(after, counts), expect=int(not steps))
    if steps:
        assert_replayed(now, reward=steps - 1)
        assert len(now["steps"]) == steps
    else:
        assert_no_verdict(now, "goes on after step 1")


@pytest.mark.exhaustive
@pytest.mark.parametrize("asks_for_more", [False, True])
def test_a_program_reaches_no_model_whatever_it_asks(mended, tmp_path, asks_for_more):
    def mend():
        write_task("a")
        more.write_text("x" * asks_for_more)

    write_task("a", test=BROKEN)
    (more := tmp_path / "more").touch()
    count = "ask \"$HELLO\" '' /v1/messages/count_tokens"
    command = f'{ASK}\n{count}; ask "$HELLO"; {SOLVE}; [ ! -s /more ] || ask "$HELLO"'
    flags = ("--harness-params", json.dumps({"command": command}), f"--mount={more}:/more")
    now = mended("command", lambda _: "Hi.", mend, NO_FILES, *flags, expect=int(asks_for_more))
    if asks_for_more:
        assert_no_verdict(now, "replay is not exact")
    else:
        assert_replayed(now)


@pytest.mark.exhaustive
def test_terminus2_runs_out_of_time_in_the_same_command(mended):
    write_task("a", test=BROKEN)
    script = [json_reply(f"{serving()}\n", duration=1), json_reply("sleep 60\n", duration=60)]
    now = mended(
        "terminus2",
        script,
        lambda: write_task("a", solve=serving(), test=SERVED),
        "--agent-timeout=3",
    )
    assert_replayed(now)
    assert now["stop_reason"] == "timeout"


@pytest.mark.exhaustive
def test_another_service_has_what_it_was_told(mended, env):
    listen = "socket(S,2,1,0); bind(S,pack('Sna4x8',2,8080,'')); listen(S,9);"
    count = "while (accept(C,S)) { print C ++$$n, qq(\\n); close C }"
    services = {"main": IDLE, "counter": {**IDLE, "command": ["perl", "-e", listen + count]}}
    ask = fetch(8080, "counter")

    def write(test):
        compose_task(Path("tasks/a"), services, test=test)

    write(BROKEN)
    assert_replayed(
        mended("tools", does(ask), lambda: write(reward_if(f"[ $( {ask}) = 2 ]")), *env)
    )


@pytest.mark.slow
def test_with_no_model_to_replay_only_the_oracle_is_run_again():
    write_task("a", solve=serving(), test=BROKEN)
    first = run_json("eval", "tasks")["run_dir"]
    write_task("a", solve=serving(), test=SERVED)
    [row] = run_json("eval", "tasks", "--from", first, "--dry-run")["tasks"]
    assert (row["replay"], row["run"]) == (0, 1) and "live processes" in row["why"]

    # Its files alone would pass. To count only those that do would drop only failures.
    work = ("command", "--harness-params", json.dumps({"command": f"{SOLVE}; {serving()}"}))
    first = Path(run_json("eval", "tasks", *work)["run_dir"])
    write_task("a")
    dry = run_json("eval", "tasks", *work, "--from", first, "--dry-run")
    assert (dry["no_verdict"], dry["run"]) == (1, 0)
    run("regrade", first, expect=1)
    assert rewards(first) == {"a": [None]}
