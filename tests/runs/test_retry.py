"""`tbench retry`, as a user runs it: real sandboxes and agents, and a scripted model."""

import json
import shutil
import threading
from pathlib import Path

import pytest

from support.cli import QUICK_MODEL, details
from support.gateway import ASK
from support.model_server import (
    OVERFLOW,
    Answer,
    ModelServer,
    Status,
    json_reply,
)
from support.tasks import harbor_task, reward_if
from terminalbench.agents.replay.outputs import Outputs
from terminalbench.cli.main import main
from terminalbench.runs.mounts import mount_digest
from terminalbench.runs.retry.start import find_starting_point, retry_config
from terminalbench.runs.store import RunStore

pytestmark = pytest.mark.usefixtures("native_image")

PRICED = json.dumps(json.loads(QUICK_MODEL) | {"prices": {"input": 1000, "output": 1000}})
DONE = json_reply(done=True)


def typed(keys):
    return json_reply(f"{keys}\n", duration=5)


def bash(command, **more):
    return Answer("", calls=(("bash", {"command": command}),), **more)


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs a command in this process, which saves loading the model's client each time."""
    monkeypatch.chdir(tmp_path)

    def run(*words, expect=0):
        code = main([*map(str, words)])
        said = "".join(capsys.readouterr())
        assert code == expect, said
        return said

    return run


@pytest.fixture
def store(cli, tmp_path):
    def run(harness, script, *flags, **params):
        if not (tmp_path / "task").exists():
            harbor_task(tmp_path / "task")
        params = {"wait": "idle"} | params if harness == "terminus2" else params
        with ModelServer(script) as server:
            model = ("first", "--model-base-url", server.url, "--model-params", PRICED)
            own = ("--harness-params", json.dumps(params), "--run-id=run")
            cli("eval", "task", harness, *model, *own, *flags)
        return tmp_path / "results/task/first/run"

    return run


@pytest.fixture
def retry(cli, tmp_path):
    """Gives the first attempt, with the live model's `requests` and what was `said`."""

    def run(stored, turn, script, *flags, expect=0, protocols=("openai-chat",)):
        output = tmp_path / f"retry-{len([*tmp_path.glob('retry-*')])}"
        with ModelServer(script, protocols=protocols) as server:
            place = (stored, "task", "--turn", turn, "--output", output)
            said = cli("retry", *place, "--model-base-url", server.url, *flags, expect=expect)
        found = details(output, "task")["attempts"][0] if output.exists() else {}
        return found | {"requests": server.requests, "said": said, "run": output}

    return run


def turns_of(attempt):
    return [step for step in attempt["trajectory"]["steps"] if step["source"] == "agent"]


def test_another_model_goes_on_in_the_same_shell_and_it_is_no_score(store, retry, cli, tmp_path):
    script = [typed("N=42; sleep 99 & date"), typed("echo 7 > answer"), DONE, DONE]
    run = store("terminus2", script)
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    live = [typed("jobs | grep -q sleep && echo $N > answer"), DONE, DONE]
    flags = ("--model=second", "--model-params", PRICED)
    again = retry(run, 1, live, *flags, protocols=["anthropic"])

    assert (again["reward"], again["flags"], len(again["requests"])) == (1, [], 3)
    assert [m["content"] for m in again["requests"][0].messages][1] == script[0]
    metrics = again["metrics"]
    assert (metrics["turns"], metrics["calls"], metrics["prompt_tokens"]) == (4, 3, 240)
    assert metrics["cost_usd"] == pytest.approx(0.3)
    marks = [(s.get("is_copied_context"), s["model_name"], "metrics" in s) for s in turns_of(again)]
    assert marks == [(True, "first", False), *[(None, "second", True)] * 3]
    assert before == {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}

    new = again["run"]
    origin = json.loads((new / "run.json").read_text())["retry"]
    assert origin.items() >= {"run": str(run), "task": "task", "attempt": 1, "turn": 1}.items()
    told = (again["said"], (new / "summary.md").read_text(), cli("show", new), cli("regrade", new))
    for text in told:
        assert "no score" in text and "ccuracy" not in text and "%" not in text
    assert "Turn 4 of 4" in cli("show", new, "task")
    assert json.loads(cli("resume", new, "--json").splitlines()[0]).keys() == {"run_dir", "retry"}
    assert not (new / "report.json").exists()
    assert "no score" in cli("merge", run, new, "--output=merged", expect=2)
    assert "no score" in cli("eval", "task", "tools", "second", "--from", new, expect=2)
    assert "no score" in cli("compare", run, new, "--threshold=5", expect=3)
    for kind in ("csv", "junit", "harbor"):
        assert "is a retry" in cli("export", run, new, "--format", kind, "-o", "out", expect=2)
    cli("export", new, "-o", "chat.jsonl")
    chat = json.loads((tmp_path / "chat.jsonl").read_text())
    assert chat["retry"] == origin
    assert [m.get("weight") for m in chat["messages"][1::2]] == [0, None, None, None]

    # A retry is a stored attempt like any other, with the same numbers.
    third = retry(new, 2, [DONE, DONE])
    assert (third["reward"], third["metrics"]["calls"]) == (1, 2)


def test_a_difference_stops_it_before_any_model_call_unless_allowed(store, retry):
    run = store("tools", [bash("cat /proc/sys/kernel/random/uuid"), bash("true"), "Done."])
    for turn in (1, 2):
        stopped = retry(run, turn, [], expect=1)
        assert (stopped["requests"], stopped["correct"]) == ([], None)
        assert "Turn 1 differs. It showed" in stopped["reason"]
    allowed = retry(run, 2, [bash("echo 42 > answer"), "Done."], "--allow-differences")
    assert (allowed["reward"], [f["kind"] for f in allowed["flags"]]) == (1, ["inexact-replay"])
    assert "another state than the stored one: 1" in allowed["said"]


@pytest.mark.slow
def test_the_clock_and_the_limits_stand_and_only_background_work_is_waited_for(store, retry):
    script = [
        bash("true"),
        bash("(sleep 0.2; echo 42 > answer) &> /dev/null &"),
        bash("cat answer", delay=0.5),
        "Done.",
    ]
    run = store("tools", script, "--max-trial-cost=0.45", "--agent-timeout=9000")
    # As if its first reply had taken an hour, with nothing going on in the sandbox.
    log = run / "trials/task/attempt-1/try-1/events.jsonl"
    events = [*map(json.loads, log.read_text().splitlines())]
    for event in events:
        if event.get("event") == "turn" and event["step"]["source"] == "agent":
            event["clock"] += 3600
    log.write_text("".join(f"{json.dumps(event)}\n" for event in events))
    again = retry(run, 3, lambda _: bash("true"))
    assert again["requests"][0].messages[-1]["content"] == "42\n"
    assert again["metrics"]["seconds"]["agent"] > 3600.5
    assert (again["stop_reason"], again["metrics"]["calls"]) == ("max_cost", 2)


@pytest.mark.slow
def test_replies_that_were_cut_or_malformed_are_replayed_as_such(store, retry):
    odd = [bash("echo 1"), Answer("Half", truncated=True), Answer("", calls=(("bash", "{"),))]
    again = retry(store("tools", [*odd, "Done."]), 3, ["Done."], protocols=["openai-responses"])
    [request] = again["requests"]
    roles = [message["role"] for message in request.messages[2:]]
    assert (roles, again["flags"]) == (["assistant", "tool", "user", "assistant", "tool"], [])


def test_a_summary_is_replayed_and_not_paid_for_again(store, retry):
    asides = ["THE SUMMARY", "THE QUESTIONS", "THE ANSWERS"]
    script = [typed("A=4"), typed("B=2"), OVERFLOW, *asides, typed("echo $A$B"), DONE, DONE]
    again = retry(store("terminus2", script), 3, [typed("echo $A$B > answer"), DONE, DONE])
    assert (again["reward"], len(again["requests"])) == (1, 3)
    opening, questions, answers, *rest = (m["content"] for m in again["requests"][0].messages)
    assert asides[0] in opening and questions == asides[1] and asides[2] in answers
    assert rest[0] == script[6] and "\n42\n" in rest[1]


@pytest.mark.exhaustive
def test_a_look_that_catches_a_command_at_another_point_is_no_difference(store, retry, tmp_path):
    pause = tmp_path / "pause"
    slow = json_reply("echo one; sleep $(cat /pause); echo two\n", duration=1)
    script = [slow, json_reply("", duration=2), typed("echo 42 > answer"), DONE, DONE]
    for stored, now in ((1.5, 0), (0, 1.5)):
        shutil.rmtree(tmp_path / "results", ignore_errors=True)
        pause.write_text(str(stored))
        run = store("terminus2", script, "--mount", f"{pause}:/pause")
        pause.write_text(str(now))
        plan = json.loads((run / "run.json").read_text())
        plan["agent"]["inputs"]["mounts"]["/pause"] = mount_digest(pause)  # Or it is refused.
        (run / "run.json").write_text(json.dumps(plan))
        again = retry(run, 3, [DONE, DONE])
        assert (again["reward"], again["flags"]) == (1, [])


@pytest.mark.slow
def test_it_goes_on_in_a_later_step_after_one_that_ran_out_of_time(store, retry, tmp_path):
    steps = '[[steps]]\nname = "one"\n[steps.agent]\ntimeout_sec = 1.2\n[[steps]]\nname = "two"'
    files = {f"steps/{name}/instruction.md": f"Do {name}." for name in ("one", "two")}
    files |= {"steps/one/tests/test.sh": f"#!/bin/bash\n{reward_if('[ -f one ]')}"}
    harbor_task(tmp_path / "task", tables=steps, files=files)
    (tmp_path / "task/instruction.md").unlink()
    run = store("tools", [bash("touch one"), Answer("Slowly.", pace=0.6), bash("ls"), "Done."])
    stored = details(run, "task")["attempts"][0]
    again = retry(run, stored["metrics"]["turns"] - 1, [bash("echo 42 > answer"), "Done."])
    assert [step["stop_reason"] for step in again["steps"]] == ["timeout", "completed"]
    assert again["reward"] == 1 and again["requests"][0].messages[-1]["content"] == "one\n"


AGENT = """
import asyncio, json, urllib.error, urllib.request

class Team:
    async def run(self, context):
        self.context = context
        await asyncio.gather(self.work("left"), self.work("right"))

    async def work(self, side):
        messages = [{"role": "user", "content": side}]
        while True:
            try:
                said = await asyncio.to_thread(self.ask, messages)
            except urllib.error.HTTPError:
                messages = [{"role": "user", "content": f"{side}, in short"}]
                continue
            if said == "Done.":
                return
            shown = (await self.context.run(said)).output
            messages += [{"role": "assistant", "content": said}, {"role": "user", "content": shown}]

    def ask(self, messages):
        request = urllib.request.Request(
            f"{self.context.base_url}/v1/chat/completions",
            json.dumps({"messages": messages}).encode(),
            {"authorization": f"Bearer {self.context.api_key}"},
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            return json.load(reply)["choices"][0]["message"]["content"]
"""


def test_a_python_agents_parallel_conversations_are_replayed_in_their_order(store, retry, tmp_path):
    (tmp_path / "team.py").write_text(AGENT)
    answers = {
        "left": "printf 4 >> answer; echo wrote four",
        "right": "until [ -s answer ]; do :; done; echo 2 >> answer; echo wrote two",
        "wrote two\n": OVERFLOW,
        "right, in short": "cat answer",
    }
    waits_for = {"right": "wrote four\n", "wrote four\n": "42\n"}
    asked = {text: threading.Event() for text in (*answers, "wrote four\n", "42\n")}

    def script(messages):
        asked[text := messages[-1]["content"]].set()
        asked[waits_for.get(text, text)].wait(30)
        return answers.get(text, "Done.")

    run = store("team.py:Team", script)
    again = retry(run, 3, lambda _: "Done.")
    assert (again["reward"], again["flags"], again["metrics"]["turns"]) == (1, [], 5)
    assert {one.messages[-1]["content"] for one in again["requests"]} == {"wrote four\n", "42\n"}


def test_a_replayed_command_waits_for_one_that_had_ended_before_it(store, retry, tmp_path):
    # While the left side dawdles outside the sandbox, nothing there shows that it has work to do.
    running = "            shown = "
    dawdles = f"            await asyncio.sleep(0.3 * (side == 'left'))\n{running}"
    (tmp_path / "slow_team.py").write_text(AGENT.replace(running, dawdles))
    answers = {"left": "printf 4 >> answer; echo four", "right": "echo 2 >> answer; echo two"}
    asked = {"four\n": threading.Event(), "two\n": threading.Event()}
    waits_for = {"right": "four\n", "four\n": "two\n"}

    def script(messages):
        if (text := messages[-1]["content"]) in asked:
            asked[text].set()
        if text in waits_for:
            asked[waits_for[text]].wait(30)
        return answers.get(text, "Done.")

    again = retry(store("slow_team.py:Team", script), 2, lambda _: "Done.")
    assert (again["reward"], again["flags"]) == (1, [])


@pytest.mark.slow
def test_a_retry_is_resumed_as_one_when_the_stored_run_is_gone(store, retry, cli):
    run = store("tools", [bash("echo 42 > answer"), "Done."])
    new = retry(run, 1, lambda _: Status(401), "--k=2", expect=1)["run"]
    shutil.rmtree(run)
    with ModelServer(lambda _: "Done.") as server:
        assert "2 of 2 attempts" in cli("resume", new, "--model-base-url", server.url)
    assert [request.messages[-1]["role"] for request in server.requests] == ["tool", "tool"]


@pytest.mark.slow
def test_masks_and_edited_tasks_work_or_are_refused(store, retry, cli, tmp_path, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", secret := "made-up-4f1c9e")
    task = harbor_task(tmp_path / "task", tables='[environment.env]\nMY_TOKEN = "${MY_TOKEN}"')
    script = [bash("echo $MY_TOKEN"), bash(f"echo {secret}"), "Done."]
    run = store("tools", script, "--pass-env=MY_TOKEN")
    assert "Turn 2 has [redacted]" in retry(run, 2, [], expect=2)["said"]
    assert "from 0 to 3" in retry(run, 4, [], expect=2)["said"]

    (task / "tests/test.sh").write_text(f"#!/bin/bash\n{reward_if('true')}")
    again = retry(run, 1, ["Done."])
    assert (again["reward"], again["flags"]) == (1, [])
    assert secret in again["requests"][0].messages[-1]["content"]
    (task / "instruction.md").write_text("Do something else.")
    assert "instruction or environment" in retry(run, 1, [], expect=2)["said"]

    cli("eval", "task", "nop", "--run-id=none", "--pass-env=MY_TOKEN")
    assert "no model" in retry("results/task/nop/none", 1, [], expect=2)["said"]
    (run / "trials/task/attempt-1/try-1/events.jsonl").write_text("")
    assert "damaged" in retry(run, 1, [], expect=2)["said"]


@pytest.mark.exhaustive
def test_terminus2_goes_on_in_a_later_step_of_an_interrupted_attempt(store, retry, tmp_path, env):
    files = {f"steps/{name}/instruction.md": f"Do {name}." for name in ("one", "two")}
    steps = '[[steps]]\nname = "one"\n[[steps]]\nname = "two"'
    (harbor_task(tmp_path / "task", tables=steps, files=files) / "instruction.md").unlink()
    run = store("terminus2", [typed("A=4"), DONE, DONE, typed("B=2"), DONE, DONE], *env)
    for name in ("result.json", "trajectory.json"):
        (run / "trials/task/attempt-1/try-1" / name).unlink()
    again = retry(run, 4, [typed("echo $A$B > answer"), DONE, DONE])
    assert ([step["reward"] for step in again["steps"]], again["flags"]) == ([0, 1], [])


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("body", "reply", "cause"),
    [
        ('{"input": "On", "previous_response_id": "r"}', "Yes.", "previous_response"),
        (
            '{"input": [{"role": "user", "content": "Hi"}, {"type": "compaction_trigger"}]}',
            "",
            "compact",
        ),
        (
            '{"input": "Look", "tools": [{"type": "file_search"}]}',
            Answer("", calls=(("search", {}),)),
            "own tool search",
        ),
    ],
)
def test_what_the_provider_did_is_refused_by_name(store, retry, body, reply, cause):
    script = f"{ASK}\nask \"$HELLO\"; ask '{body}' '' /v1/responses; ask \"$HELLO\""
    refused = retry(store("command", ["Hi.", reply, "Bye."], command=script), 2, [], expect=1)
    assert cause in refused["reason"] and refused["requests"] == []


def test_a_stored_key_goes_to_no_other_server():
    stored = RunStore.open(Path(__file__).parents[1] / "releases/0.1.0/run")
    start = find_starting_point(stored, ("hello-file", 1), 1, allows_differences=False)
    stored.plan.options["model_api_key"] = "${MY_KEY}"

    def key(model, **given):
        return retry_config(start, given, model, None).model_api_key

    assert key(None) == key("other") == "${MY_KEY}"
    assert key(None, model_base_url="http://127.0.0.1:1/v1") is None
    stored.plan.options["model_base_url"] = None
    assert (key(None), key("other")) == ("${MY_KEY}", None)


@pytest.mark.slow
def test_a_run_of_0_1_0_goes_on(cli):
    run = Path(__file__).parents[1] / "releases/0.1.0/run"
    with ModelServer([DONE]) as server:
        # Its model did not wait for its command, so what it saw was left to chance.
        flags = ("--turn=1", "--allow-differences", "--model-base-url", server.url)
        assert "1 of 1 attempt" in cli("retry", run, "hello-file", *flags)
    assert "hello.txt" in server.requests[0].messages[1]["content"]


@pytest.mark.parametrize(
    ("command", "stored", "now"),
    [
        ("ls -l", "root 3 Dec  9 09:15 a", "root 3 Jan 12  2027 a"),
        ("date", "Tue Dec 29 15:26:37 UTC 2026", "Fri Jan  1 01:02:03 UTC 2027"),
        ("cat log", "2026-12-29T15:26:37.120Z up", "2027-01-01T01:02:03.004Z up"),
        ("pytest", "3 passed in 0.12s", "3 passed in 1.40s"),
        ("serve &", "[1] 41", "[1] 1207"),
        ("ps aux", "root  41 0.0 2500 0:00 serve", "root 107 1.5 2512 0:01 serve"),
        ("ps -ef", "root 4 1 0 15:55 ? 00:00:00 sh", "root 4 1 2 15:57 ? 00:00:00 sh"),
        ("free -m", "Mem: 24102 2691 19122", "Mem: 24102 1731 20250"),
        ("git log --oneline", "3f2a9c1 Begin", "b81d07e Begin"),
        ("mktemp", "/tmp/tmp.Xk3PqL0aZw", "/tmp/tmp.9sUuBn2Mlo"),
    ],
)
def test_times_and_ids_are_no_difference(command, stored, now):
    assert Outputs().difference(stored, now, command) is None


@pytest.mark.parametrize(
    ("command", "stored", "now"),
    [
        ("wc -l a", "41 a", "42 a"),
        ("ls -l", "root 3 Dec  9 09:15 a", "root 4 Dec  9 09:15 a"),
        ("md5sum a", "3f2a9c1b81d07e  a", "b81d07e3f2a9c1  a"),
        ("pgrep serve", "[exit code 0]", "[exit code 1]"),
        ("make", "Process exited with code 2", "Process exited with code 3"),
        ("pytest", "3 passed in 0.12s", "2 passed in 0.12s"),
        ("make", "done", "done\nand more"),
    ],
)
def test_anything_else_is(command, stored, now):
    assert Outputs().difference(stored, now, command).startswith("It showed")


def test_a_later_reply_gets_the_new_ids_and_keeps_its_other_numbers():
    outputs = Outputs()
    shown = "[1] {}\nsession ID {}\ncommit {}"
    stored, now = shown.format(41, 5012, "3f2a9c1" * 2), shown.format(43, 771, "b81d07e" * 2)
    assert outputs.difference(stored, now, "git log") is None
    arguments = {"cmd": "head -n 41 a; kill -9 41; git show 3f2a9c1", "session_id": 5012, "n": 41}
    assert outputs.renamed(arguments) == {
        "cmd": "head -n 41 a; kill -9 43; git show b81d07e",
        "session_id": 771,
        "n": 41,
    }
