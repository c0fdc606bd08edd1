import json

import pytest
from playwright.sync_api import expect, sync_playwright

from support.cli import evaluate, with_model
from support.images import BASE
from support.model_server import Answer, ModelServer, json_reply
from support.programs import require
from support.tasks import SOLVE, harbor_task

MARKUP = "<img src=x onerror=\"document.title='hacked'\"></script><b>bold</b>"
UNPRINTABLE = r"printf '\1\033[31mred'"
PYTEST = """
ok=PASSED; [ "$(cat answer)" = 42 ] || ok=FAILED
printf '=== short test summary info ===\\nPASSED t.py::test_exists\\n%s t.py::test_value\\n' $ok
[ $ok = PASSED ] && echo 1 > /logs/verifier/reward.txt || echo 0 > /logs/verifier/reward.txt
"""


@pytest.fixture(scope="module")
def browser():
    """One for each module. It cannot last longer, since it holds the thread's event loop."""
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=require("chromium"))


def write_tasks(folder):
    def task(name, category, **settings):
        harbor_task(folder / name, tables=f'[metadata]\ncategory = "{category}"', **settings)

    files = {"environment/settings.ini": "port = 80\nname = old\n"}
    task("edit", "files", test=PYTEST, files=files, instruction=f"Edit it. {MARKUP}")
    task("=1+1", "sums", test=f"echo '=cmd|{MARKUP.split()[0]}'; {UNPRINTABLE}; exit 1")
    task("plain", "sums", image=BASE)


def script(messages, seen=[]):  # noqa: B006
    """The first attempt at `edit` is right, and the second is wrong."""
    turn = sum(message["role"] == "assistant" for message in messages)
    is_edit = "Edit it" in messages[0]["content"]
    if is_edit and not turn:
        seen.append(None)
    keys = [
        "echo first-$((1+1))\n",
        "sed -i s/old/new/ settings.ini; sed -i s/ann/bob/ /etc/group; echo second-$((2+2))\n",
        "echo 41 > answer; echo '<i>' > conftest.py\n"
        if is_edit and len(seen) > 1
        else f"{SOLVE}\n",
        "",
    ][turn]
    commands = [{"keystrokes": keys, "duration": 9}] if keys else []
    reply = {"analysis": MARKUP, "plan": f"plan {turn + 1}", "commands": commands}
    return Answer(json.dumps(reply | {"task_complete": turn > 1}), reasoning="thinking it over")


@pytest.fixture(scope="session")
def run_dir(tmp_path_factory, native_image):
    """Three tasks of two attempts: three passes, a failure, and two faults of a verifier."""
    folder = tmp_path_factory.mktemp("viewed")
    write_tasks(folder / "tasks")
    with ModelServer(script) as server:
        flags = ("--k=2", "--task-concurrency=1", '--harness-params={"wait": "idle"}')
        return evaluate("tasks", *with_model(server), *flags, cwd=folder, expect=1)["run_dir"]


SKIPS = """
printf '=== short test summary info ===\\nPASSED t.py::test_a\\nSKIPPED [1] t.py:3: no GPU\\n'
echo '{"reward": 0.5, "style": 0.25}' > /logs/verifier/reward.json
: pytest
"""
CLUTTER = "for n in {1..320}; do echo $n > a$n; done; mkdir z; echo '# hook' > z/conftest.py\n"


@pytest.fixture(scope="session")
def rough_run(tmp_path_factory, native_image):
    """One attempt overruns in a command. One gets half the reward, and hides a file among many."""
    folder = tmp_path_factory.mktemp("rough")
    harbor_task(folder / "tasks/late", instruction="Wait.", tables="[agent]\ntimeout_sec = 1.5")
    harbor_task(folder / "tasks/half", test=SKIPS)

    def answer(messages):
        if "Wait." in messages[0]["content"]:
            return json_reply("sleep 60\n", duration=60)
        return json_reply(done=True) if len(messages) > 1 else json_reply(CLUTTER, duration=9)

    with ModelServer(answer) as server:
        flags = ('--harness-params={"wait": "idle"}', "--run-id=rough")
        return evaluate("tasks", *with_model(server), *flags, cwd=folder)["run_dir"]
