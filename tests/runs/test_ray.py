"""A real cluster, whose nodes have neither the tasks nor their images."""

import json
import os
import signal
import subprocess
import sys
import threading
from collections import Counter
from contextlib import ExitStack

import pytest

from support import pool_on_ray
from support.cli import details, processes_with, start, tbench, wait_until, with_model
from support.cluster import ENVIRON, cluster
from support.compose import compose_task, serving
from support.gpus import describe_gpus
from support.images import fetch
from support.model_server import Answer, ModelServer, json_reply, types_then_finishes
from support.tasks import harbor_task, reward_if, write_files
from terminalbench.runs.reading.attempt_view import attempt_view
from terminalbench.runs.store import RunStore
from terminalbench.trial.log import read_events

AGENT = """
import os

NAME = os.environ["NAME_OF_THE_FILE"]

class Mine:
    def __init__(self, name):
        pass

    async def run(self, context):
        await context.run(f"cp /built {NAME}")
"""
A_DOLLAR_A_CALL = json.dumps({"prices": {"input": 10_000, "output": 10_000}, "max_retries": 0})
SMALL = 'network_mode = "no-network"\nworkdir = "/app"\ncpus = 1\nmemory_mb = 512'
FLAGS = ("--executor=ray", "--env=native", "--run-id=run")


@pytest.fixture(scope="module")
def shared_cluster(tmp_path_factory, native_image):
    gpus = describe_gpus(tmp_path_factory.mktemp("gpus") / "cdi")
    with cluster(tmp_path_factory.mktemp("hidden"), gpus) as nodes:
        yield nodes


@pytest.fixture
def nodes(shared_cluster):
    shared_cluster.restore()
    return shared_cluster


@pytest.fixture
def unseen(nodes, tmp_path):
    """A folder that the nodes do not share with the driver, as they do `tmp_path`."""
    (folder := nodes.hidden / tmp_path.name).mkdir()
    return folder


def on(nodes, folder, **env):
    return {"cwd": folder, "env": ENVIRON | env, "before": nodes.enter}


def results(folder):
    return {path.parent: json.loads(path.read_text()) for path in folder.rglob("result.json")}


def test_a_trial_asks_for_what_one_node_can_give():
    pytest.importorskip("ray")
    from terminalbench.runs.cluster.reservations import Needs

    head, wide, deep = {"memory": 2**40}, {"CPU": 64, "memory": 2**30}, {"CPU": 2, "memory": 2**33}
    assert Needs(8, 2**32).fitted([head, wide, deep]) == Needs(2, 2**32)
    assert Needs(2.5, 2**29).fitted([head, wide, deep]) == Needs(3, 2**29)
    assert Needs(0.5, 2**32).fitted([head, wide]) == Needs(0.5, 2**30)
    assert Needs(8, 0, 1).fitted([wide, deep | {"GPU": 1}]) == Needs(2, 0, 1)
    assert Needs(1e-9).fitted([head]) == Needs(0.0001)


@pytest.mark.slow
def test_tasks_images_agents_and_files_travel_where_no_folder_is_shared(nodes, unseen):
    recipe = f"RUN echo 42 > /built # {unseen}"
    for name in ("one", "two"):
        harbor_task(unseen / "tasks" / name, dockerfile=recipe)
    write_files(unseen, {"mine.py": AGENT})
    agent = ("mine.py:Mine", '--harness-params={"name": "${NAME_OF_THE_FILE}"}')
    place = on(nodes, unseen, NAME_OF_THE_FILE="answer")

    said = tbench("eval", "tasks", *agent, "--k=2", "--fail-under=1", *FLAGS, **place).stderr

    assert "2 nodes" in said and said.count("Sending the image") == 1
    [run] = unseen.glob("results/tasks/*/run")
    attempts = details(run, "one")["attempts"]
    assert len({attempt["conditions"]["image"] for attempt in attempts}) == 1
    assert "cp /built answer" in json.dumps(attempts[0]["trajectory"])
    files = {path.name for path in (run / attempts[0]["folder"]).iterdir()}
    assert "changes.tar.gz" in files and not [name for name in files if name[0] == "."]


@pytest.mark.slow
def test_turns_arrive_live_and_the_cost_limit_holds_through_an_interruption(nodes, unseen):
    harbor_task(unseen / "task", image="host", environment=SMALL)
    run, goes_on = unseen / "results/task/scripted/run", threading.Event()

    def script(messages):
        if goes_on.is_set():
            return Answer(json_reply("true\n"), delay=0.2)
        return json_reply("sleep 98763\n", duration=50)

    def live_turns():
        views = (attempt_view(RunStore.open(run), ("task", n), is_running=True) for n in (1, 4))
        return all(view and "sleep 98763" in json.dumps(view["turns"]) for view in views)

    with nodes.serving(ModelServer(script)) as server:
        model, place = with_model(server, A_DOLLAR_A_CALL), on(nodes, unseen)
        with start("eval", "task", *model, "--k=4", *FLAGS, **place) as harness:
            wait_until(lambda: len(processes_with("98763")) == 4 or harness.poll())
            wait_until(live_turns)
            harness.send_signal(signal.SIGINT)
        assert harness.returncode == 130 and not processes_with("98763") and not results(run)
        wait_until(lambda: not nodes.accounts()["used"]["CPU"])

        goes_on.set()
        said = tbench("resume", run, "--max-cost=20", expect=None, **place).stderr

    # As on one machine, each of the other trials may have had one request under way.
    assert "--max-cost is 20" in said and 20 <= server.count <= 23
    assert RunStore.open(run).spent == server.count
    assert [result["correct"] for result in results(run).values()] == [None] * 4


def test_a_remote_episode_has_all_that_an_episode_has():
    pytest.importorskip("ray")
    from terminalbench.api.training.remote_episode import Episode, RemoteEpisode

    assert {name for name in dir(Episode) if name[0] != "_"} <= vars(RemoteEpisode).keys()


@pytest.mark.parametrize(
    "lost",  # A node takes seconds to start again.
    [
        pytest.param("worker", marks=pytest.mark.slow),
        pytest.param("node", marks=pytest.mark.exhaustive),
    ],
)
def test_a_pool_spans_the_cluster_and_takes_a_loss_for_a_fault(nodes, unseen, tmp_path, lost):
    for name in ("small", "twin"):
        harbor_task(unseen / "tasks" / name, image="host", environment=SMALL)
    argv = [*nodes.enter, sys.executable, pool_on_ray.__file__, "lose_a_worker", tmp_path]
    env = os.environ | ENVIRON | {"MY_TOKEN": pool_on_ray.SECRET}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}

    with subprocess.Popen(argv, cwd=unseen, env=env, **pipes) as trainer, ExitStack() as stack:
        stack.callback(trainer.kill)
        assert trainer.stdout.readline() == "full\n"
        assert len(nodes.processes("ray::EpisodeWorker")) == 2
        assert nodes.accounts()["used"] == {"CPU": 4, "memory": 8 * 2**28, "GPU": 0}
        [worker] = nodes.processes("ray::EpisodeWorker", nodes.other)
        (nodes.other if lost == "node" else worker).kill()
        wait_until(lambda: nodes.accounts()["used"]["CPU"] == 2)
        print(file=trainer.stdin, flush=True)
        assert trainer.stdout.readline() == "open\n"
        wait_until(lambda: processes_with("98764"))
        print(file=trainer.stdin, flush=True)
        assert trainer.stdout.readline() == "closed\n" and not processes_with("98764")
        wait_until(lambda: not nodes.accounts()["used"]["CPU"])


@pytest.mark.slow
def test_a_lost_node_is_a_fault_that_was_paid_for_and_its_late_results_do_not_count(
    nodes, tmp_path
):
    harbor_task(tmp_path / "task", image="host", environment=SMALL)
    run, goes_on = tmp_path / "results/task/scripted/run", threading.Event()
    solves = types_then_finishes("echo 42 > answer\n")

    def script(messages):
        if any(message["role"] == "assistant" for message in messages):
            goes_on.wait(120)
        return solves(messages)

    with nodes.serving(ModelServer(script)) as server:
        more = ("--k=9", "--task-concurrency=9", "--overcommit=2", *FLAGS)
        model = with_model(server, A_DOLLAR_A_CALL)
        with start("eval", "task", *model, *more, **on(nodes, tmp_path)) as harness:
            wait_until(lambda: server.count == 16 or harness.poll())
            assert len(nodes.processes("ray::TrialWorker")) == 2
            seen = nodes.accounts()
            assert seen["used"] == {"CPU": 4, "memory": 8 * 2**28, "GPU": 0}
            assert seen["pending"] == [{"CPU": 0.5, "memory": 2**28}]

            # Ray gives the node up, while its sandboxes and the shared folder still work.
            [raylet] = nodes.processes("raylet", nodes.other)
            raylet.suspend()
            lost = wait_until(lambda: len(found := results(run)) == 4 and found)
            goes_on.set()
            wait_until(lambda: all((folder / ".result.json.draft").exists() for folder in lost))
            nodes.other.kill()
            nodes.other.wait()

    assert harness.returncode == 0 and "(9/9)" in harness.said and "raylet" not in harness.said
    assert {folder: results(run)[folder] for folder in lost} == lost
    for result in lost.values():
        assert result["reward"] is None and "worker was lost" in result["fault"]["message"]
        assert (result["metrics"]["cost_usd"], result["metrics"]["turns"]) == (1, 1)
    events = read_events(run / "events.jsonl")
    passed = Counter(one["attempt"] for one in events if one.get("reward") == 1)
    assert passed == dict.fromkeys(range(1, 10), 1)
    assert RunStore.open(run).spent == 9 * 3 + 4


@pytest.mark.slow
def test_without_a_cluster_nothing_is_run(native, tmp_path):
    nowhere = {"RAY_TMPDIR": str(tmp_path), "RAY_ADDRESS": ""}
    alone = {"before": ["unshare", "--net", "--pid", "--fork", "--mount-proc"], "env": nowhere}
    said = tbench("eval", "demo", "--executor=ray", cwd=tmp_path, expect=2, **alone).stderr
    assert "ray start --head" in said and not (tmp_path / "results").exists()


@pytest.mark.exhaustive
def test_ray_gives_out_gpus_that_the_driver_lacks_and_runs_several_services(nodes, unseen):
    seen = "sleep 2; echo /dev/gpu* > /logs/artifacts/seen"
    gpu = {"environment": "gpus = 1", "solve": seen, "test": reward_if("ls /dev/gpu* >&2")}
    harbor_task(unseen / "tasks/gpu", **gpu)
    services = {"api": serving("42") | {"image": "host"}}
    compose_task(
        unseen / "tasks/several", services, image="host", solve=f"{fetch(8080, 'api')} > answer"
    )
    tbench("eval", "tasks", "--k=4", "--executor=ray", "--fail-under=1", **on(nodes, unseen))
    assert {file.read_text() for file in unseen.rglob("artifacts/seen")} == {
        "/dev/gpu0\n",
        "/dev/gpu1\n",
    }


@pytest.mark.exhaustive
@pytest.mark.timeout(600)
def test_200_trials_are_counted_once_through_a_killed_node_and_a_resume(nodes, unseen):
    harbor_task(unseen / "task", image="host", solve="sleep 0.1; echo 42 > answer")
    run, place = unseen / "results/task/oracle/run", on(nodes, unseen)

    with start("eval", "task", "--k=200", "--overcommit=4", *FLAGS, **place) as harness:
        wait_until(lambda: len(results(run)) >= 60 or harness.poll(), 300)
        nodes.other.kill()
        wait_until(lambda: any(one["fault"] for one in results(run).values()) or harness.poll())
        harness.send_signal(signal.SIGINT)
    assert harness.returncode == 130
    assert "(200/200)" in tbench("resume", run, **place).stdout

    faults = [one["fault"]["message"] for one in results(run).values() if one["fault"]]
    assert faults and all("worker was lost" in message for message in faults)
    passed = Counter(folder.parent for folder, one in results(run).items() if one["correct"])
    assert len(passed) == 200 and set(passed.values()) == {1}


@pytest.mark.exhaustive
def test_a_pool_fits_beside_another_user_and_forks_to_another_node(nodes, unseen):
    harbor_task(unseen / "tasks/small", image="host", environment=SMALL)
    harbor_task(unseen / "tasks/gpu", image="host", environment=f"{SMALL}\ngpus = 1")
    program = [sys.executable, pool_on_ray.__file__]
    tbench("share_the_cluster", program=program, **on(nodes, unseen))
