"""An edit of a file that the agent reads is noticed, wherever the file lies."""

import os
import shutil
from pathlib import Path

import pytest

from support.experiments import run, run_json, write_task
from terminalbench.runs import mounts

AGENT = """
import asyncio
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

class Agent:
    async def run(self, context):
        Path("scratch").write_text(str(id(context)))
        Path("scratch").read_text()
        with ThreadPoolExecutor() as threads:
            threads.submit(lambda: Path(__file__).with_name("prompt.txt").read_text()).result()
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


def test_a_mount_is_known_by_what_it_holds():
    write("data/rows", "1")
    first = run_json("eval", "tasks", "nop", "--mount=data:/data", "--run-id=first")["run_dir"]
    write("copy/rows", "1")
    assert forecast("nop", "--mount=copy:/data")["take_over"] == 1

    write("data/rows", "2")
    assert forecast("nop", "--mount=data:/data")["run"] == 1
    second = run_json("eval", "tasks", "nop", "--mount=data:/data", "--run-id=second")["run_dir"]
    assert "mounts" in run("compare", first, second, expect=7).err
    shutil.rmtree(Path(first, "trials/a"))
    assert "mounts have changed" in run("resume", first, expect=2).err


def test_a_large_mount_is_known_by_its_files_times(monkeypatch):
    monkeypatch.setattr(mounts, "_MAX_HASHED", 0)
    write("data/rows", "1")
    before = mounts.mount_digest("data")
    assert mounts.mount_digest(shutil.copytree("data", "copy")) == before
    os.utime("data/rows", (1, 1))
    assert mounts.mount_digest("data") != before
