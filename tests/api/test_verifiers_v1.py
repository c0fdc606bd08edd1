"""The real verifiers 0.4, from an environment of its own, with a scripted model."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from support.model_server import HANG, OVERFLOW, ModelServer, Status, json_reply
from support.programs import require
from support.tasks import SOLVE, harbor_task

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/trainers.md").read_text()
DONE = json_reply(done=True)
SOLVES = json_reply(f"{SOLVE}\n", duration=20)
NAMED = """echo '{"reward": 0.5, "style": 1}' > /logs/verifier/reward.json"""

pytestmark = pytest.mark.usefixtures("native_image")


@pytest.fixture
def run(tmp_path):
    """Runs a shell script in that environment."""
    programs = Path(require("vf-eval-0.4")).resolve().parent

    def run(script, **variables):
        env = os.environ | {"PATH": f"{programs}:{os.environ['PATH']}", "OPENAI_API_KEY": "made-up"}
        env |= {"PRIME_RUNS_MODE": "disabled", "PYTHONPATH": f"{ROOT}/src:{ROOT}/tests"}
        place = {"cwd": tmp_path, "env": env | variables, "stdin": subprocess.DEVNULL, "text": True}
        return subprocess.run(["bash", "-ec", script], capture_output=True, check=False, **place)

    return run


def vf_eval(run, folder, replies, flags=""):
    """The docs' command, on a task for each list of replies. Gives the traces by task."""

    def script(messages):
        task = re.search("The task:\n(.*)", messages[0]["content"])[1]
        return replies[task].pop(0)

    command = re.search(r"(?s)\n(vf-eval terminalbench --env.*?)\n```", PAGE)[1]
    with ModelServer(script) as server:
        flags += " --no-rich --env.agent.harness.wait idle"
        ended = run(f"HOME=$PWD {command} {flags}", OPENAI_BASE_URL=server.url)
    assert ended.returncode == 0, ended.stderr
    episodes = map(json.loads, next(folder.rglob("traces.jsonl")).read_text().splitlines())
    return {each["task"]["data"]["id"]: each["traces"][0] for each in episodes}


def outcome(trace):
    rewards = [each["score"] for each in trace["rewards"].values() if each]
    return trace["ok"], rewards, trace["stop_condition"]


@pytest.mark.slow
def test_vf_eval_gives_rewards_and_keeps_faults_apart(run, tmp_path):
    replies = {
        "built": [SOLVES, DONE, DONE],
        "named": ["", DONE, DONE],
        "last-turn": ["No.", "No.", SOLVES],
        "full": [SOLVES, OVERFLOW],
        "exits": [json_reply("exit\n", duration=20)],
        "broken": [DONE, DONE],
        "unbuildable": [],
        "too-long": [OVERFLOW],
        "refused": [SOLVES, Status(401)],
    }
    changes = {
        "built": {"dockerfile": "ENV BUILT=1"},
        "named": {"test": NAMED},
        "broken": {"test": "true"},
        "unbuildable": {"dockerfile": "COPY missing /"},
    }
    for name in replies:
        harbor_task(tmp_path / "tasks" / name, instruction=name, **changes.get(name, {}))
    traces = vf_eval(run, tmp_path, replies, "--env.agent.max-turns 3")
    assert {name: outcome(trace) for name, trace in traces.items()} == {
        "built": (True, [1], "agent_completed"),
        "named": (True, [0.5], "agent_completed"),
        "last-turn": (True, [1], "max_turns"),
        "full": (True, [1], "context_limit"),
        "exits": (True, [0], "shell_exited"),
        "broken": (False, [], "agent_completed"),
        "unbuildable": (False, [], "task_error"),
        "too-long": (False, [], "provider_error"),
        "refused": (False, [], "provider_error"),
    }
    assert traces["named"]["metrics"] == {"correct": 0, "rewards/reward": 0.5, "rewards/style": 1}
    assert traces["last-turn"]["info"]["terminalbench"]["stop_reason"] == "max_turns"
    assert "verifier fault" in traces["broken"]["errors"][0]["message"]


@pytest.mark.exhaustive
def test_verifiers_own_time_limits_give_no_false_zero(run, tmp_path):
    replies = {"thinks": [SOLVES, HANG], "slow-tests": [DONE, DONE], "outage": [Status(503), HANG]}
    for name in replies:
        test = {"test": "sleep 100"} if name == "slow-tests" else {}
        harbor_task(tmp_path / "tasks" / name, instruction=name, **test)
    flags = "--env.agent.timeout.rollout 8 --env.agent.timeout.finalize 8"
    traces = vf_eval(run, tmp_path, replies, flags)
    assert {name: outcome(trace)[:2] for name, trace in traces.items()} == {
        "thinks": (True, [1]),
        "slow-tests": (False, []),
        "outage": (False, []),
    }
    assert traces["thinks"]["info"]["terminalbench"]["stop_reason"] == "timeout"
    assert "Time ran out after" in traces["outage"]["errors"][0]["message"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("backend", ["docker"], indirect=True)
def test_it_runs_on_another_back_end(backend, run, tmp_path):
    harbor_task(tmp_path / "tasks/task", instruction="task", dockerfile="ENV BUILT=1")
    options = """--env.taskset.options '{"env": "docker", "results_dir": "kept"}'"""
    traces = vf_eval(run, tmp_path, {"task": [SOLVES, DONE, DONE]}, options)
    assert outcome(traces["task"]) == (True, [1], "agent_completed")
    assert '"docker' in next(tmp_path.glob("kept/task/*/result.json")).read_text()


@pytest.mark.exhaustive
def test_what_cannot_work_is_refused_with_the_fix(run):
    start = "vf-eval terminalbench --env.taskset.dataset demo --dry-run"
    script = f"""
    ! {start} --env.agent.harness.id bash
    ! {start} --env.agent.runtime.type docker
    ! {start} --env.taskset.options '{{"enb": "docker"}}'
    ! python -c 'import terminalbench; terminalbench.load_environment("demo")'
    """
    ended = run(script, COLUMNS="300")
    for said in ("outside the task's", "options.env", "Did you mean 'env'", "verifiers==0.3.1"):
        assert said in ended.stdout + ended.stderr


@pytest.mark.exhaustive
def test_served_as_prime_rl_serves_it_a_rollout_has_exact_tokens(run, tmp_path):
    harbor_task(tmp_path / "tasks/task")
    (tmp_path / "rl.toml").write_text(re.search(r"(?s)```toml\n(.*?)```", PAGE)[1])
    ended = run("python -m support.served_rollout")
    assert ended.returncode == 0, ended.stderr
