"""The real Codex, Claude Code and mini-swe-agent, in sandboxes that have no network."""

import json
import tarfile

import pytest

from support.atif import atif_errors
from support.cli import details, evaluate
from support.images import BASE
from support.model_server import PROTOCOLS, Answer, ModelServer, calls_then_finishes

KEY = "made-up-8f3a1c77d2"
GREET = "echo 'Hello, terminal!' > hello.txt; env | tee seen"
SUBMIT = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
CALLS = {
    "codex": [("exec_command", {"cmd": GREET})],
    "claude_code": [("Bash", {"command": GREET})],
    "mini_swe_agent": [("bash", {"command": GREET}), ("bash", {"command": SUBMIT})],
}


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "harness",
    ["codex", "claude_code", pytest.param("mini_swe_agent", marks=pytest.mark.exhaustive)],
)
def test_it_solves_a_demo_task_and_the_record_is_the_servers(backend, env, tmp_path, harness):
    assert solve(tmp_path, harness, PROTOCOLS, *env)["conditions"]["translations"] == []


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("harness", "its_own", "servers"),
    [
        ("codex", "openai-responses", "openai-chat"),
        ("claude_code", "anthropic", "openai-chat"),
        ("codex", "openai-responses", "anthropic"),
        ("claude_code", "anthropic", "openai-responses"),
    ],
)
def test_it_does_so_on_a_server_of_another_protocol(native, tmp_path, harness, its_own, servers):
    attempt = solve(tmp_path, harness, [servers])
    assert attempt["conditions"]["translations"] == [f"{its_own} to {servers}"]


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("harness", "model", "feature"),
    [
        ("codex", "gpt-6.2-sol", "configuration_update"),
        ("claude_code", "claude-sonnet-5-5", "defer_loading"),
    ],
)
def test_on_its_makers_model_it_has_the_makers_features(native, tmp_path, harness, model, feature):
    for protocols in (["openai-chat"], PROTOCOLS):
        with ModelServer(lambda _: "Done.", protocols=protocols) as server:
            flags = ("--task=hello-file", "--image", BASE, "--model-base-url", server.url)
            assert evaluate("demo", harness, model, *flags, cwd=tmp_path)["evaluated"] == 1
    assert feature in json.dumps(server.requests[0].body)


def solve(tmp_path, harness, protocols, *env):
    counts = {"prompt_tokens": 1234, "completion_tokens": 56, "cached_tokens": 1000}
    answers = [Answer("", "A thought.", calls=(call,), **counts) for call in CALLS[harness]]
    with ModelServer(calls_then_finishes(*answers), key=KEY, protocols=protocols) as server:
        run = evaluate(
            *("demo", harness, "scripted", "--task=hello-file", "--image", BASE, *env),
            *("--model-base-url", server.url, "--model-api-key", KEY),
            cwd=tmp_path,
        )["run_dir"]
    [attempt] = details(run, "hello-file")["attempts"]
    assert (attempt["reward"], attempt["stop_reason"], attempt["flags"]) == (1, "completed", [])
    assert attempt["conditions"]["network"] is False
    for name in counts:
        assert attempt["metrics"][name] == sum(getattr(answer, name) for answer in server.answers)

    trajectory = attempt["trajectory"]
    assert atif_errors([trajectory], tmp_path) == [[]]
    first = next(step for step in trajectory["steps"] if "tool_calls" in step)
    assert first["tool_calls"][0]["arguments"] == CALLS[harness][0][1]
    assert "TBENCH_MODEL=scripted" in first["observation"]["results"][0]["content"]
    assert trajectory["agent"]["version"][0].isdigit()
    declared = [tool["function"]["name"] for tool in trajectory["agent"]["tool_definitions"]]
    assert CALLS[harness][0][0] in declared and "subagent_trajectories" not in trajectory

    assert (run / attempt["folder"] / "agent.log").stat().st_size
    assert {change["path"] for change in attempt["changes"]["files"]} >= {"/app/seen"}
    with tarfile.open(run / attempt["folder"] / "changes.tar.gz") as changes:
        seen = changes.extractfile("app/seen").read().decode()
    # Not even a stored file's redaction had anything to do.
    assert "tbench-" in seen and KEY not in json.dumps(attempt) and "*" * len(KEY) not in seen
    return attempt
