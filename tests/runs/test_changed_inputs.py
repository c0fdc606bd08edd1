"""An edit of a file that the agent reads is noticed, wherever the file lies."""

import shutil
from pathlib import Path

import pytest

from support.experiments import run, run_json, write_task

AGENT = """
import asyncio
from pathlib import Path

class Agent:
    async def run(self, context):
        Path("scratch").write_text(str(id(context)))
        Path("scratch").read_text()
        Path(__file__).with_name("prompt.txt").read_text()
        await context.run(await asyncio.to_thread(Path("elsewhere/command").read_text))
"""


@pytest.fixture(autouse=True)
def here(native_image, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # Which also takes back the agents' own entries.
    write_task("a")


def write(path, text):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(text)


def forecast(*words):
    return run_json("eval", "tasks", *words, "--from=results", "--dry-run")


def test_attempts_are_run_again_after_an_edit_of_a_file_that_a_python_agent_read():
    write("one/prompted.py", AGENT)
    write("one/prompt.txt", "Be brief.")
    write("elsewhere/command", "true")
    run("eval", "tasks", agent := "one/prompted.py:Agent")
    write("one/notes.txt", "It never reads these.")
    write("scratch", "Its own.")
    write("one/prompt.txt", "Be brief.")
    assert forecast(agent)["take_over"] == 1

    shutil.copytree("one", "two")
    Path("two/prompted.py").rename(copy := "two/prompted_too.py")
    assert forecast(f"{copy}:Agent")["take_over"] == 1
    write("two/prompt.txt", "Be thorough.")
    assert "two/prompt.txt" in forecast(f"{copy}:Agent")["tasks"][0]["why"]

    write("elsewhere/command", "false")
    assert "elsewhere/command" in forecast(agent)["tasks"][0]["why"]
    assert forecast(agent)["run"] == 1
