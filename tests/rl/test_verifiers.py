"""The real verifiers, with a scripted model."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import terminalbench
from support.model_server import ModelServer, json_reply, types_then_finishes
from support.tasks import SOLVE, harbor_task


def answers_if_asked(messages):
    """Never claims completion, so the one turn that it gets is also its last."""
    return json_reply(f"{SOLVE}\n" if "Write 42" in messages[0]["content"] else "", duration=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "backend", ["native", pytest.param("docker", marks=pytest.mark.exhaustive)], indirect=True
)
def test_vf_eval_gives_rewards_and_keeps_our_faults_apart(backend, tmp_path):
    harbor_task(tmp_path / "tasks/solved")
    harbor_task(tmp_path / "tasks/unsolved", instruction="Do something.")
    harbor_task(tmp_path / "tasks/broken", test="true")
    harbor_task(tmp_path / "tasks/k8s-heavy")
    arguments = {
        "dataset": "tasks",
        "backend": backend.name,
        "max_turns": 1,
        "exclude_task_ids": [".*docker.*", "^k8s-.*"],
    }
    with ModelServer(answers_if_asked) as server:
        command = [
            Path(sys.executable).with_name("vf-eval"),
            "terminalbench",
            "-a",
            json.dumps(arguments),
        ]
        command += ["-m", "scripted", "-b", server.url, "-k", "MADE_UP", "-r", "1", "-s"]
        command += ["-C", "terminalbench_is_resolved", "--disable-tui"]
        env = os.environ | {
            "HOME": str(tmp_path),
            "MADE_UP": "key",
            "TB_DEBUG": "1",
            "HF_HUB_OFFLINE": "1",
        }
        subprocess.run(command, cwd=tmp_path, env=env, check=True, stdin=subprocess.DEVNULL)
    lines = map(json.loads, next(tmp_path.rglob("results.jsonl")).read_text().splitlines())
    rows = {row["info"]["task_id"]: row for row in lines}
    assert {name: (row["reward"], bool(row["error"])) for name, row in rows.items()} == {
        "solved": (1, False),
        "unsolved": (0, False),
        "broken": (0, True),
    }
    assert rows["solved"]["terminalbench_is_resolved"] and "verifier fault" in str(rows["broken"])
    assert "answer" in next(tmp_path.glob("runs/solved/*/terminal.cast")).read_text()


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"docker_image": "python:3.11-slim"}, "Prime's sandboxes are not supported"),
        ({"backend": "inproc"}, "must be one of auto, native, docker"),
        ({"task_ids": ["hello-fil"]}, "Did you mean 'hello-file'"),
        ({"exclude_task_ids": ["*"]}, "no id or regular expression"),
        ({"max_turns": 0}, "max_turns: must be"),
    ],
)
def test_a_bad_argument_is_named_at_loading(arguments, said):
    with pytest.raises(terminalbench.UsageError, match=said):
        terminalbench.load_environment(dataset="demo", **arguments)


@pytest.mark.parametrize(
    ("number", "last_line"), [(0, "0.0 1.0"), pytest.param(1, "1.0", marks=pytest.mark.slow)]
)
def test_the_examples_of_the_docs_run(native, tmp_path, number, last_line):
    page = (Path(__file__).parents[2] / "docs/training.md").read_text()
    example = re.findall(r"```python\n(.*?)```", page, re.DOTALL)[number]
    greets = types_then_finishes("echo 'Hello, terminal!' > hello.txt\n", duration=1)
    with ModelServer(greets) as server:
        env = os.environ | {
            "OPENAI_BASE_URL": server.url,
            "OPENAI_API_KEY": "key",
            "HF_HOME": str(tmp_path),
        }
        said = subprocess.check_output([sys.executable, "-c", example], cwd=tmp_path, env=env)
    assert said.decode().splitlines()[-1] == last_line
