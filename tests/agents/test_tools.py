import pytest

from support.cli import details, evaluate
from support.model_server import PROTOCOLS, Answer, ModelServer, calls, calls_then_finishes
from support.tasks import harbor_task


def run_tools(server, cwd, *flags):
    run = evaluate("task", "tools", "m", "--model-base-url", server.url, *flags, cwd=cwd)
    return details(run["run_dir"], "task")["attempts"][0]


def results_in(server):
    return [m["content"] for m in server.requests[-1].messages if m["role"] == "tool"]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_it_writes_reads_and_runs_through_native_calls(native, tmp_path, protocol):
    harbor_task(tmp_path / "task")
    script = calls_then_finishes(
        calls("write_file", path="new/it's $HOME", content="42\n"),
        calls("read_file", path="/app/new/it's $HOME"),
        calls("bash", command="cp new/* answer; echo copied; exit 3"),
    )
    with ModelServer(script) as server:
        attempt = run_tools(server, tmp_path, "--model-api-protocol", protocol)
    assert (attempt["reward"], attempt["stop_reason"]) == (1, "completed")
    assert results_in(server) == ["[done, with no output]", "42\n", "copied\n\n[exit code 3]"]
    made = [step["tool_calls"] for step in attempt["trajectory"]["steps"] if "tool_calls" in step]
    assert [call["function_name"] for [call] in made] == ["write_file", "read_file", "bash"]


def test_a_bad_call_is_answered_and_the_work_goes_on(backend, env, tmp_path):
    harbor_task(tmp_path / "task")
    bad = (
        ("rm_rf", {}),
        ("bash", {"command": 7}),
        ("read_file", {"path": "nowhere"}),
        ("bash", {"command": "echo begun; sleep 100"}),
        ("bash", {"command": "seq 100000"}),
    )
    limits = '{"command_timeout": 2, "max_observation_bytes": 200, "max_iterations": 2}'
    with ModelServer([Answer("", calls=bad), calls("bash", command="true")]) as server:
        attempt = run_tools(server, tmp_path, "--harness-params", limits, *env)
    unknown, mistyped, absent, slow, long = results_in(server)
    assert "no tool 'rm_rf'" in unknown and "strings: command" in mistyped
    assert "No such file" in absent and slow == "begun\n\n[it took too long, and was stopped]"
    assert len(long) < 300 and long.endswith("100000\n")
    assert (attempt["reward"], attempt["stop_reason"]) == (0, "max_turns")
