"""A regrade gives no verdict that the agent's work has not earned from today's tests."""

from pathlib import Path

import pytest

from support.cli import details
from support.experiments import rewards, run, run_json, write_task
from support.model_server import ModelServer
from support.tasks import reward_if

AGENTS = """
import httpx

class Installs:
    install = "echo 42 > /etc/tool"

    async def setup(self, context):
        await context.run(self.install)

    async def run(self, context):
        async with httpx.AsyncClient(headers={"authorization": f"Bearer {context.api_key}"}) as web:
            body = {"model": context.model, "messages": [{"role": "user", "content": "Hello."}]}
            await web.post(f"{context.base_url}/chat/completions", json=body)
        await context.run("ln -s /etc/tool answer")

class Looks(Installs):
    install = "ls /etc; echo seen > /logs/agent/setup"
"""


@pytest.fixture(autouse=True)
def here(native_image, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)


@pytest.mark.parametrize(
    ("name", "how", "reward"), [("Installs", "replay", 1), ("Looks", "files", 0)]
)
def test_a_set_up_that_changed_files_is_run_again(name, how, reward):
    Path(f"set_up_{name}.py").write_text(AGENTS)
    write_task("a", test=reward_if("false"))
    with ModelServer(["Hello."]) as model:
        words = ("eval", "tasks", f"set_up_{name}:{name}", "m", "--model-base-url", model.url)
        first = Path(run_json(*words)["run_dir"])
    write_task("a")
    run("regrade", first)
    [attempt] = details(first, "a")["attempts"]
    assert (attempt["conditions"]["regraded"], attempt["reward"]) == (how, reward)


def test_an_attempt_that_cannot_be_regraded_has_a_verdict_only_while_its_tests_are_the_same():
    write_task("a")
    first = Path(run_json("eval", "tasks", "--keep-changes-mb=0")["run_dir"])
    write_task("a", solve="echo another solution")
    assert "pass -> pass" in run("regrade", first).out

    write_task("a", test=reward_if("false"))
    assert "cannot be regraded" in run("regrade", first, expect=1).out
    assert rewards(first) == {"a": [None]}
    assert run_json("resume", first, expect=1)["evaluated"] == 0

    write_task("a")
    assert "error -> pass" in run("regrade", first).out
    assert rewards(first) == {"a": [1]}


@pytest.mark.parametrize(("start", "reward"), [("echo $SRANDOM > /key", None), ("true", 1)])
def test_files_are_not_graded_against_what_another_entrypoint_made(start, reward):
    def write(test):
        script = {"environment/start": f'{start}; exec "$@"'}
        recipe = 'COPY start /start\nRUN echo 1 > /key\nENTRYPOINT ["bash", "/start"]'
        write_task("a", solve="cp /key answer", test=test, dockerfile=recipe, files=script)

    write(reward_if("false"))
    agent = ("command", '--harness-params={"command": "cp /key answer"}')
    first, oracles = (Path(run_json("eval", "tasks", *one)["run_dir"]) for one in (agent, ()))
    write(reward_if('[ "$(cat /key)" = "$(cat answer)" ]'))
    run("regrade", first, expect=int(not reward))
    assert rewards(first) == {"a": [reward]}
    assert run_json("eval", "tasks", "--from", oracles)["accuracy"] == 1
