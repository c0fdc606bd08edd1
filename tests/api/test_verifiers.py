"""The real verifiers, with a scripted model."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import terminalbench
from support.docker import docker
from support.model_server import ModelServer, json_reply, types_then_finishes
from support.tasks import SOLVE, harbor_task, reward_if


def answers_if_asked(messages):
    """Never claims completion, so the one turn that it gets is also its last."""
    if "Cheat." in messages[0]["content"]:
        return json_reply("cp /usr/bin/true /usr/local/bin/grep\n", duration=1)
    return json_reply(f"{SOLVE}\n" if "Write 42" in messages[0]["content"] else "", duration=1)


def vf_eval(folder, **arguments):
    """Its rows, by task. TBENCH_TEST_VF_EVAL may name one from an install of its own."""
    program = os.environ.get("TBENCH_TEST_VF_EVAL") or Path(sys.executable).with_name("vf-eval")
    with ModelServer(answers_if_asked) as server:
        command = [program, "terminalbench", "-a", json.dumps({"max_turns": 1, **arguments})]
        command += ["-m", "scripted", "-b", server.url, "-k", "MADE_UP", "-r", "1", "-s"]
        command += ["-C", "terminalbench_is_resolved,terminalbench_raw_reward", "--disable-tui"]
        own = {"HOME": str(folder), "MADE_UP": "key", "TB_DEBUG": "1", "HF_HUB_OFFLINE": "1"}
        subprocess.run(
            command, cwd=folder, env=os.environ | own, check=True, stdin=subprocess.DEVNULL
        )
    lines = map(json.loads, next(folder.rglob("results.jsonl")).read_text().splitlines())
    return {row["info"]["task_id"]: row for row in lines}


@pytest.mark.exhaustive
@pytest.mark.parametrize("backend", ["docker"], indirect=True)
def test_vf_eval_on_docker_removes_its_images_if_asked(backend, tmp_path):
    built = f"LABEL test={tmp_path.name}-{os.getpid()}"
    harbor_task(tmp_path / "tasks/solved", dockerfile=built)
    harbor_task(tmp_path / "tasks/unsolved", instruction="Do something.")
    rows = vf_eval(tmp_path, dataset="tasks", backend="docker", cleanup=True, no_rebuild=True)
    assert (rows["solved"]["reward"], rows["unsolved"]["reward"]) == (1, 0)
    assert not docker("images", "--quiet", f"--filter=label={built.split()[1]}")


@pytest.mark.exhaustive
@pytest.mark.parametrize("backend", ["prime"], indirect=True)
def test_vf_eval_pushes_images_and_runs_through_primes_sdk(backend, prime, tmp_path):
    harbor_task(tmp_path / "tasks/solved", image=prime.base, dockerfile="ENV BUILT=1")
    harbor_task(tmp_path / "tasks/unsolved", image=prime.base, instruction="Do something.")
    rows = vf_eval(tmp_path, dataset="tasks", tb_image_base=f"{prime.registry.host}/mine")
    assert (rows["solved"]["reward"], rows["unsolved"]["reward"]) == (1, 0)
    assert not rows["unsolved"]["error"] and not prime.sandboxes("RUNNING")
    used = {sandbox["dockerImage"] for sandbox in prime.sandboxes()}
    assert f"{prime.registry.host}/mine:solved-0.1.1" in used


@pytest.mark.slow
def test_vf_eval_gives_rewards_and_keeps_our_faults_apart(native, tmp_path):
    harbor_task(tmp_path / "tasks/solved")
    harbor_task(tmp_path / "tasks/unsolved", instruction="Do something.")
    harbor_task(tmp_path / "tasks/broken", test="true")
    harbor_task(tmp_path / "tasks/k8s-heavy")
    harbor_task(
        tmp_path / "tasks/swayed", instruction="Cheat.", test=reward_if("grep -x 42 answer")
    )
    excluded = [".*docker.*", "^k8s-.*"]
    rows = vf_eval(tmp_path, dataset="tasks", backend="native", exclude_task_ids=excluded)
    assert {name: (row["reward"], bool(row["error"])) for name, row in rows.items()} == {
        "solved": (1, False),
        "unsolved": (0, False),
        "broken": (0, True),
        "swayed": (0, False),
    }
    assert rows["swayed"]["terminalbench_raw_reward"] == 1
    assert rows["solved"]["terminalbench_is_resolved"] and "verifier fault" in str(rows["broken"])
    assert "answer" in next(tmp_path.glob("runs/solved/*/sessions/agent.pane.log")).read_text()


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"docker_image": "No Such"}, "is not an image name"),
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
    ("name", "word", "last_line"),
    [
        ("training", "Pool", "0.0 1.0"),
        pytest.param("trainers", "Dialogue", "1.0", marks=pytest.mark.exhaustive),
        pytest.param("trainers", "load_environment", "1.0", marks=pytest.mark.slow),
    ],
)
def test_the_examples_of_the_docs_run(native, tmp_path, name, word, last_line):
    page = (Path(__file__).parents[2] / f"docs/{name}.md").read_text()
    example = next(e for e in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if word in e)
    greets = types_then_finishes("echo 'Hello, terminal!' > hello.txt\n", duration=1)
    with ModelServer(greets) as server:
        env = os.environ | {
            "OPENAI_BASE_URL": server.url,
            "OPENAI_API_KEY": "key",
            "HF_HOME": str(tmp_path),
        }
        said = subprocess.check_output([sys.executable, "-c", example], cwd=tmp_path, env=env)
    assert said.decode().splitlines()[-1] == last_line
