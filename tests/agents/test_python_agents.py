import json

import pytest

from support.cli import details, evaluate, tbench
from support.model_server import PROTOCOLS, Answer, ModelServer, calls, calls_then_finishes
from support.tasks import harbor_task, write_files

pytestmark = pytest.mark.usefixtures("native")

AGENTS = """
import time
from contextlib import suppress

class Writer:
    def __init__(self, answer="42"):
        self.answer = answer

    async def run(self, context):
        await context.write("draft", self.answer)
        assert (await context.run("cat draft")).output == await context.read("draft")
        await context.run("truncate -s 17M /dev/shm/large")
        with suppress(OSError):
            await context.read("/dev/shm/large")
            raise AssertionError("a part of the file passed for the whole")
        await context.type("cp draft answer\\n", wait=0.5)

class Crasher:
    async def run(self, context):
        raise KeyError("oops")

class Blocker:
    async def run(self, context):
        time.sleep(4)
        await context.write("answer", "42")

class Asker:
    def __init__(self, protocol):
        self.protocol = protocol

    async def run(self, context):
        access = {"base_url": context.base_url, "api_key": context.api_key}
        messages = [{"role": "user", "content": context.instruction}]
        if self.protocol == "anthropic":
            from anthropic import AsyncAnthropic
            ask = AsyncAnthropic(**access).messages.stream
            async with ask(model="other", max_tokens=9, messages=messages) as stream:
                text = await stream.get_final_text()
        elif self.protocol == "openai-chat":
            from openai import AsyncOpenAI
            ask = AsyncOpenAI(**access).chat.completions.create
            stream = await ask(model="other", messages=messages, stream=True)
            text = "".join([chunk.choices[0].delta.content or "" async for chunk in stream])
        else:
            from openai import AsyncOpenAI
            ask = AsyncOpenAI(**access).responses.stream
            async with ask(model="other", input=messages) as stream:
                text = (await stream.get_final_response()).output_text
        await context.write("answer", text)
"""


@pytest.fixture(autouse=True)
def project(tmp_path):
    harbor_task(tmp_path / "task")
    (tmp_path / "mine.py").write_text(AGENTS)


def attempt_of(*args, cwd, **options):
    return details(evaluate("task", *args, cwd=cwd, **options)["run_dir"], "task")["attempts"][0]


@pytest.mark.parametrize("name", ["mine:Writer", "mine.py:Writer", "installed-writer"])
def test_a_class_is_named_by_import_path_file_or_entry_point(tmp_path, name):
    points = "[terminalbench.agents]\ninstalled-writer = mine:Writer\n"
    write_files(
        tmp_path / "mine-1.dist-info", {"METADATA": "Name: mine", "entry_points.txt": points}
    )
    assert attempt_of(name, cwd=tmp_path)["reward"] == 1


def test_its_parameters_are_checked_against_the_class(tmp_path):
    assert (
        attempt_of("mine:Writer", "--harness-params", '{"answer": "7"}', cwd=tmp_path)["reward"]
        == 0
    )
    wrong = ("eval", "task", "mine:Writer", "--harness-params", '{"anser": "7"}')
    assert "'anser'" in tbench(*wrong, cwd=tmp_path, expect=2).stderr


def test_a_file_that_exits_when_imported_is_named(tmp_path):
    (tmp_path / "script.py").write_text("raise SystemExit(0)")
    said = tbench("eval", "task", "script.py:Agent", cwd=tmp_path, expect=2).stderr
    assert "script.py:Agent: cannot be imported: SystemExit(0)" in said


def test_a_crash_is_the_agents_failure(tmp_path):
    attempt = attempt_of("mine:Crasher", cwd=tmp_path)
    assert (attempt["fault"]["party"], attempt["correct"]) == ("agent", False)
    assert "KeyError('oops')" in attempt["fault"]["message"]


def test_a_blocking_call_does_not_hold_up_the_deadline(tmp_path):
    attempt = attempt_of("mine:Blocker", "--agent-timeout=0.5", cwd=tmp_path)
    assert (attempt["stop_reason"], attempt["reward"]) == ("timeout", 0)
    assert attempt["metrics"]["seconds"]["agent"] < 3.5


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_the_official_sdks_stream_through_the_gateway_to_the_runs_model(tmp_path, protocol):
    answer = Answer("42", prompt_tokens=700, cached_tokens=300, completion_tokens=9)
    with ModelServer([answer], model="scripted") as server:
        attempt = attempt_of(
            *("mine:Asker", "scripted", "--model-base-url", server.url),
            *(
                "--model-api-protocol",
                protocol,
                "--harness-params",
                json.dumps({"protocol": protocol}),
            ),
            cwd=tmp_path,
        )
    assert (attempt["reward"], server.requests[0].protocol) == (1, protocol)
    counts = {"prompt_tokens": 700, "cached_tokens": 300, "completion_tokens": 9}
    assert attempt["trajectory"]["steps"][-1]["metrics"] == counts


def test_several_agents_and_models_end_with_their_comparison(tmp_path):
    solve = calls_then_finishes(calls("bash", command="echo 42 > answer"))
    with ModelServer(solve) as server:
        flags = ("--model-base-url", server.url, "--max-turns=5", "--run-id=x")
        said = tbench("eval", "task", "nop,tools", "m1,m2", *flags, cwd=tmp_path).stdout
    assert sorted(request.body["model"] for request in server.requests) == ["m1", "m1", "m2", "m2"]
    assert {run.parent.name for run in tmp_path.glob("results/task/*/x")} == {"nop", "m1", "m2"}
    assert "COMPARABLE" in said and "tools + m2" in said

    printed = json.loads(tbench("eval", "task", "oracle,nop", "--json", cwd=tmp_path).stdout)
    assert [run["accuracy"] for run in printed["runs"]] == [1, 0]
    assert printed["comparison"]["status"] == "COMPARABLE"


def test_a_mistake_in_the_last_agent_stops_all_before_the_first(tmp_path):
    said = tbench("eval", "task", "oracle,terminus2", cwd=tmp_path, expect=2).stderr
    assert "needs a model" in said and not (tmp_path / "results").exists()


def test_a_misspelt_name_is_refused_before_the_run(tmp_path):
    source = "import time\nclass A:\n    async def run(self, context):\n        tiem.sleep(1)\n"
    harbor_task(write_files(tmp_path, {"a.py": source}) / "task")
    said = tbench("eval", "task", "a.py:A", cwd=tmp_path, expect=2).stderr
    assert "a.py:4: 'tiem' is not defined. Did you mean 'time'?" in said
    assert not (tmp_path / "results").exists()


def test_a_mistake_before_its_first_action_stops_the_run_with_no_score(tmp_path):
    source = "class A:\n    async def run(self, context):\n        await context.rnu('ls')\n"
    harbor_task(write_files(tmp_path, {"a.py": source}) / "task")
    result = tbench("eval", "task", "a.py:A", "--json", cwd=tmp_path, expect=1)
    assert json.loads(result.stdout)["accuracy"] is None and "'rnu'" in result.stderr
