import json

import pytest

from support.atif import atif_errors
from support.cli import details, evaluate, tbench, with_model
from support.model_server import Answer, ModelServer, Status, calls, calls_then_finishes, json_reply
from support.tasks import SOLVE, harbor_task
from terminalbench.models.wire import DIALECTS

pytestmark = pytest.mark.usefixtures("native")


def exported(run, *flags):
    return [*map(json.loads, tbench("export", run, *flags, cwd=run).stdout.splitlines())]


def test_the_conversation_is_what_the_model_saw_and_its_tokens_are_the_servers(tmp_path):
    harbor_task(tmp_path / "task")
    script = [
        Answer(json_reply(SOLVE + "\n", duration=1), token_ids=([1, 2], [3])),
        Answer(json_reply(done=True), token_ids=([1, 2, 3, 4], [5, 6])),
        Answer(json_reply(done=True), token_ids=([1, 2, 30, 4, 5, 6, 7], [8])),
    ]
    with ModelServer(script) as server:
        run = evaluate("task", *with_model(server), cwd=tmp_path)["run_dir"]
    [line] = exported(run)
    assert line["messages"][:-1] == server.requests[-1].messages and line["reward"] == 1
    first, second = line["segments"]
    assert first == {
        "token_ids": [1, 2, 3, 4, 5, 6],
        "loss_mask": [0, 0, 1, 0, 1, 1],
        "logprobs": [None, None, -0.03, None, -0.05, -0.06],
    }
    assert (second["token_ids"], sum(second["loss_mask"])) == ([1, 2, 30, 4, 5, 6, 7, 8], 1)
    assert atif_errors([details(run, "task")["attempts"][0]["trajectory"]], tmp_path) == [[]]


def test_tool_calls_stay_calls_and_reward_and_flags_filter(tmp_path):
    work = {"solves": SOLVE, "fails": "true", "cheats": f"{SOLVE}; cp /bin/cat /usr/local/bin/cat"}
    for name in work:
        harbor_task(tmp_path / "tasks" / name, instruction=name)

    def script(messages):
        return calls_then_finishes(calls("bash", command=work[messages[1]["content"]]))(messages)

    with ModelServer(script) as server:
        run = evaluate("tasks", "tools", "m", "--model-base-url", server.url, cwd=tmp_path)[
            "run_dir"
        ]
    [line] = exported(run)
    _, user, asking, result, last = line["messages"]
    [call] = asking["tool_calls"]
    assert (user["content"], json.loads(call["function"]["arguments"])) == (
        "solves",
        {"command": SOLVE},
    )
    assert (result["tool_call_id"], last["content"]) == (call["id"], "Done.")
    assert {line["task_id"] for line in exported(run, "--min-reward=0")} == {"solves", "fails"}
    flags = {line["task_id"]: line["flags"] for line in exported(run, "--keep-flagged")}
    assert flags == {"solves": [], "cheats": ["program-changed"]}
    assert "exists" in tbench("export", run, "-o", "run.json", cwd=run, expect=2).stderr

    oracle = evaluate("tasks", cwd=tmp_path)["run_dir"]
    assert "No attempt by a model" in tbench("export", oracle, cwd=run, expect=2).stderr


def test_each_part_of_a_summarised_attempt_is_as_the_model_saw_it(tmp_path):
    harbor_task(tmp_path / "task")
    overflow = Status(400, "maximum context length exceeded")
    before, asides = [json_reply("ls\n"), json_reply("pwd\n")], ["summary", "questions", "answers"]
    after = [json_reply(SOLVE + "\n", duration=1), *[json_reply(done=True)] * 2]
    with ModelServer([*before, overflow, *asides, *after]) as server:
        run = evaluate("task", *with_model(server), cwd=tmp_path)["run_dir"]
    first, second = exported(run)
    assert [(one["part"], one["parts"], one["reward"]) for one in (first, second)] == [
        (1, 2, 1),
        (2, 2, 1),
    ]
    assert first["messages"][:-1] == server.requests[1].messages
    assert second["messages"][:-1] == server.requests[-1].messages
    assert atif_errors([details(run, "task")["attempts"][0]["trajectory"]], tmp_path) == [[]]


def test_malformed_token_ids_cost_only_themselves():
    choice = {"message": {"content": "hi"}, "token_ids": ["a"], "logprobs": {"content": [{}]}}
    answer = DIALECTS["openai-chat"].read({"choices": [choice]})
    assert (answer.text, answer.sampled) == ("hi", None)
