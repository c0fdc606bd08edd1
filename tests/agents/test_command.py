"""Any program as the agent, and the gateway as such a program meets it."""

import json
import re

import pytest

from support.cli import evaluate, tbench, wait_until
from support.gateway import run_command
from support.images import fetch, server
from support.model_server import Answer, ModelServer, Status
from support.tasks import SOLVE, harbor_task, reward_if
from support.trials import require_network
from terminalbench.agents.registry import find_harness
from terminalbench.core.errors import UsageError

KEY = "made-up-5be0c9417a"
PRICED = json.dumps({"prices": {"input": 0, "output": 1000}})


def test_the_instruction_is_in_a_file_and_on_standard_input(backend, env, tmp_path):
    harbor_task(tmp_path / "task", instruction="Say `$(é)` twice.")
    [attempt] = run_command(f'cat; cat "$TBENCH_INSTRUCTION_FILE"; {SOLVE}', tmp_path, *env)
    assert attempt["log"].count("Say `$(é)` twice.") == 2 and attempt["reward"] == 1
    assert [change["path"] for change in attempt["changes"]["files"]] == ["/app/answer"]


def test_the_key_is_nowhere_in_the_sandbox(backend, env, tmp_path):
    # The agent gets the key in halves, and looks for the whole.
    search = f"""
        ask "$HELLO"; a={KEY[:9]} b={KEY[9:]}; echo "$a$b" > /dev/shm/planted
        grep -rlsF -f /dev/shm/planted -D skip /proc/[0-9]*/{{environ,cmdline}} \\
            /app /etc /root /tmp /logs /dev/shm "$TBENCH_AGENT_HOME" | sed 's/^/found in /'
    """
    with ModelServer(["Hi"], key=KEY) as model:
        [attempt] = run_command(search, tmp_path, "--model-api-key", KEY, *env, model=model)
    assert [request.key for request in model.requests] == [KEY]
    assert (
        attempt["log"].count("found in") == attempt["log"].count("found in /dev/shm/planted") == 1
    )
    assert [file["path"] for file in attempt["changes"]["files"]] == ["/dev/shm/planted"]
    files = (path for path in (tmp_path / "results").rglob("*") if path.is_file())
    assert not [path for path in files if KEY.encode() in path.read_bytes()]


def test_one_trials_token_fails_in_another(backend, env, tmp_path):
    tokens = []

    def exchange(messages):
        """Hand each trial the other's token, once both are alive."""
        mine = messages[0]["content"]
        if mine.startswith("tbench-"):
            tokens.append(mine)
            wait_until(lambda: len(tokens) == 2)
            return tokens[1 - tokens.index(mine)]
        wait_until(lambda: model.count == 4)
        return "Both have tried."

    script = """
        theirs=$(ask "${HELLO/Hello/$OPENAI_API_KEY}" | grep -o 'tbench-[0-9a-f]*')
        ask "$HELLO" "$theirs" | head -1; ask "$HELLO" | head -1
    """
    with ModelServer(exchange) as model:
        attempts = run_command(script, tmp_path, "--k=2", *env, model=model)
    assert len(set(tokens)) == 2 and model.count == 4
    for attempt in attempts:
        assert [line.split()[1] for line in attempt["log"].splitlines()] == ["401", "200"]


def test_the_turn_limit_ends_the_agent_and_its_work_is_graded(native, tmp_path):
    with ModelServer(lambda _: "Go on.") as model:
        [attempt] = run_command(
            f'{SOLVE}; while :; do ask "$HELLO"; done', tmp_path, model=model, max_turns=3
        )
    assert (model.count, attempt["stop_reason"], attempt["reward"]) == (3, "max_turns", 1)


@pytest.mark.parametrize(
    ("flags", "stop_reason"),
    [(["--max-trial-cost=0.05"], "max_cost"), (["--agent-timeout=2"], "timeout")],
)
def test_a_limit_holds_in_the_middle_of_a_stream(backend, env, tmp_path, flags, stop_reason):
    endless = Answer("word " * 20_000 + "THE END", pace=0.02)
    with ModelServer([endless]) as model:
        [attempt] = run_command(
            f'ask "$STREAMED"; {SOLVE}',
            tmp_path,
            *flags,
            "--model-params",
            PRICED,
            *env,
            model=model,
        )
        assert (model.count, model.answers) == (1, [])
    assert (attempt["stop_reason"], attempt["reward"], attempt["fault"]) == (stop_reason, 0, None)
    assert "word" in attempt["log"] and "THE END" not in attempt["log"]
    assert attempt["trajectory"]["steps"][-1]["extra"]["cut_off"]
    assert 0 < attempt["metrics"]["cost_usd"] < 5


@pytest.mark.parametrize(
    ("answers", "script", "party", "correct"),
    [
        ([Status(503)], 'ask "$HELLO"; exit 1', "model", None),
        (["Hi"], 'ask "$HELLO"; exit 1', None, False),
        (["Hi", Status(400)], 'ask "$HELLO"; ask "$HELLO"; exit 1', None, False),
        ([], "no-such-program", "harness", None),
    ],
    ids=["outage", "crash", "bad request", "never began"],
)
def test_the_providers_fault_is_told_from_the_agents(
    native, tmp_path, answers, script, party, correct
):
    with ModelServer(answers) as model:
        [attempt] = run_command(script, tmp_path, model=model, expect=int(correct is None))
    assert ((attempt["fault"] or {}).get("party"), attempt["correct"]) == (party, correct)


def test_at_the_deadline_the_program_ends_and_its_server_stays(backend, env, tmp_path):
    harbor_task(tmp_path / "task", test=reward_if(f"sleep 1.5; {fetch(8080)} && [ ! -e late ]"))
    script = f"{server(8080)} 2>&- &\ntrap '' TERM; sleep 2.5; touch late"
    [attempt] = run_command(script, tmp_path, "--agent-timeout=2", *env)
    assert (attempt["stop_reason"], attempt["reward"]) == ("timeout", 1)


def test_installing_has_its_own_clock_and_is_no_change_of_the_agents(native, tmp_path):
    install = "sleep 1.5; echo 'echo 42 > answer' > /usr/local/bin/mine; chmod +x /usr/local/bin/*"
    [attempt] = run_command("mine", tmp_path, "--agent-timeout=1", install_command=install)
    assert (attempt["stop_reason"], attempt["reward"]) == ("completed", 1)
    assert attempt["metrics"]["seconds"]["setup"] >= 1.5
    assert [change["path"] for change in attempt["changes"]["files"]] == ["/app/answer"]

    [failed] = run_command("mine", tmp_path, install_command="echo sorry; exit 4", expect=1)
    assert failed["fault"]["party"] == "sandbox" and "code 4" in failed["fault"]["message"]


def test_a_file_makes_an_agent_reusable_by_name(native, tmp_path):
    harbor_task(tmp_path / "task")
    file = tmp_path / "config/terminalbench/agents/answerer.yaml"
    file.parent.mkdir(parents=True)
    text = 'command: echo "$1$END" > answer\nneeds_model: false\nenv: {END: "2"}\n'
    file.write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    given = {"cwd": tmp_path, "env": {"XDG_CONFIG_HOME": str(tmp_path / "config")}}
    run = evaluate("task", "answerer", "--harness-params", '{"args": ["4"]}', **given)
    assert (run["accuracy"], run["run_dir"].parent.name) == (1, "answerer")

    file.write_text("comand: mine\n")
    said = tbench("eval", "task", file, cwd=tmp_path, expect=2).stderr
    assert str(file) in said and "Did you mean 'command'?" in said


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("needs_model: false", "command is missing. Add it."),
        ("command: a\nenv: {RETRIES: 3}", "env.RETRIES: must be text. Put it in quotes."),
        ("command: a\ninstall: {pypy: a, version: '1.0'}", "'install.pypy'. Did you mean 'pypi'?"),
    ],
)
def test_a_slip_in_an_agents_file_is_named(tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(UsageError, match=re.escape(message)):
        find_harness(str(tmp_path / "mine.yaml"))


@pytest.mark.parametrize(("requests", "correct"), [(1, None), (8, False)])
def test_a_rate_limit_that_the_agent_provoked_earns_no_new_try(native, tmp_path, requests, correct):
    def refuse(messages):
        wait_until(lambda: model.count >= requests)
        return Status(429)

    with ModelServer(refuse) as model:
        script = f'for _ in $(seq {requests}); do ask "$HELLO" & done; wait'
        [attempt] = run_command(script, tmp_path, model=model, expect=int(correct is None))
    assert attempt["correct"] is correct


def test_a_command_that_did_work_and_then_ends_with_127_is_graded(native, tmp_path):
    [attempt] = run_command("echo 41 > answer; no-such-program", tmp_path)
    assert (attempt["correct"], attempt["stop_reason"]) == (False, "error")


@pytest.mark.parametrize(("mode", "is_passed"), [("public", True), ("allowlist", False)])
def test_the_providers_search_is_withheld_under_an_allowlist(native, tmp_path, mode, is_passed):
    require_network(native)
    harbor_task(tmp_path / "task", environment=f'network_mode = "{mode}"')
    body = json.dumps({"messages": [{"role": "user", "content": "Hi"}], "web_search_options": {}})
    with ModelServer(["Hi"]) as model:
        run_command(f"ask '{body}'", tmp_path, model=model)
    assert ("web_search_options" in model.requests[0].body) is is_passed
