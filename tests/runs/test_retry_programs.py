"""`tbench retry` with real programs and Harbor's agents, in sandboxes that have no network."""

import json
import re

import pytest

from support.atif import atif_errors
from support.cli import details, evaluate
from support.harbor import with_harbor
from support.model_server import Answer, ModelServer, types_then_finishes
from support.programs import require
from support.tasks import ANSWERED, harbor_task, reward_if

pytestmark = [pytest.mark.timeout(600), pytest.mark.usefixtures("native_image")]

SUBMIT = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
WAITER = "until [ -f go ]; do sleep 0.05; done; echo 42 > answer"
RELEASE = "touch go; until [ -f answer ]; do sleep 0.05; done"


def in_turn(*turns):
    """Each turn is a call, or makes one of the results so far."""

    def script(messages):
        results = [message["content"] for message in messages if message["role"] == "tool"]
        if len(results) >= len(turns):
            return "Done."
        turn = turns[len(results)]
        return Answer("", "A thought.", calls=(turn(results) if callable(turn) else turn,))

    return script


def to_codex_session(chars):
    def call(results):
        session = int(re.search(r"session ID (\d+)", results[0])[1])
        return "write_stdin", {"session_id": session, "chars": chars, "yield_time_ms": 500}

    return call


SHELL = {"cmd": "read a; read b; echo $a$b > answer", "tty": True, "yield_time_ms": 300}
SCRIPTS = {
    "codex": in_turn(("exec_command", SHELL), to_codex_session("4\n"), to_codex_session("2\n")),
    "claude_code": in_turn(
        ("Bash", {"command": WAITER, "run_in_background": True}),
        ("Bash", {"command": "date; ls -la"}),
        ("Bash", {"command": RELEASE}),
    ),
    "mini_swe_agent": in_turn(
        ("bash", {"command": f"({WAITER}) > /dev/null 2>&1 & echo $!"}),
        ("bash", {"command": "date; ls -la"}),
        ("bash", {"command": RELEASE}),
        ("bash", {"command": SUBMIT}),
    ),
}


def stored_and_retried(tmp_path, agent, script, protocol, *flags, by="openai/first", **options):
    """The retry's attempt, and its first request, after two replayed turns."""
    harbor_task(tmp_path / "task")
    with ModelServer(script) as first:
        model = (by, "--model-base-url", first.url)
        run = evaluate("task", agent, *model, *flags, cwd=tmp_path, **options)["run_dir"]
    with ModelServer(script, protocols=[protocol]) as second:
        model = ("--model=openai/second", "--model-base-url", second.url)
        again = evaluate(run, "task", "--turn=2", *model, cwd=tmp_path, command="retry", **options)
    [was], [now] = (details(one, "task")["attempts"] for one in (run, again["run_dir"]))
    assert (was["reward"], now["reward"], now["flags"]) == (1, 1, [])
    assert now["metrics"]["turns"] == was["metrics"]["turns"]
    assert now["metrics"]["calls"] == len(second.requests) == len(first.requests) - 2
    assert atif_errors([now["trajectory"]], tmp_path) == [[]]
    return now, second.requests[0]


@pytest.mark.parametrize(
    ("agent", "protocol"),
    [
        pytest.param("codex", "anthropic", marks=pytest.mark.slow),
        pytest.param("claude_code", "anthropic", marks=pytest.mark.slow),
        pytest.param("codex", "openai-responses", marks=pytest.mark.exhaustive),
        pytest.param("claude_code", "openai-chat", marks=pytest.mark.exhaustive),
        pytest.param("mini_swe_agent", "openai-responses", marks=pytest.mark.exhaustive),
    ],
)
def test_a_program_goes_on_with_its_background_work(tmp_path, agent, protocol):
    # With no locale bash warns as it starts, and Codex catches such early output only by chance.
    flags = ["--image=host"] * (agent == "codex")
    attempt, request = stored_and_retried(tmp_path, agent, SCRIPTS[agent], protocol, *flags)
    # A provider refuses reasoning that it has not signed.
    assert "A thought." not in json.dumps(request.body)
    assert any("reasoning" in note for note in attempt["conditions"]["notes"])


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("agent", "model"), [("codex", "gpt-6.2-sol"), ("claude_code", "claude-sonnet-5-5")]
)
def test_a_program_goes_on_from_its_makers_model_with_another(tmp_path, agent, model):
    stored_and_retried(tmp_path, agent, SCRIPTS[agent], "openai-chat", by=model)


@pytest.mark.exhaustive
@pytest.mark.parametrize("agent", SCRIPTS)
def test_a_program_is_regraded_by_a_replay_when_its_model_is_gone(tmp_path, agent):
    harbor_task(tmp_path / "task", test=reward_if("false"))
    with ModelServer(SCRIPTS[agent]) as server:
        model = ("openai/first", "--model-base-url", server.url, "--keep-changes-mb=0")
        run = evaluate("task", agent, *model, cwd=tmp_path)["run_dir"]
    harbor_task(tmp_path / "task", test=ANSWERED)
    evaluate(run, command="regrade", cwd=tmp_path)
    [now] = details(run, "task")["attempts"]
    assert (now["reward"], now["conditions"]["regraded"]) == (1, "replay")


@pytest.mark.exhaustive
def test_harbors_terminus_goes_on_in_its_own_terminal(tmp_path):
    script = types_then_finishes("A=4\n", "B=2; date\n", "echo $A$B > answer\n", duration=1)
    require("tmux")
    params = ("--image=host", "--harness-params", '{"record_terminal_session": false}')
    stored_and_retried(tmp_path, "harbor:terminus-2", script, "anthropic", *params, **with_harbor())
