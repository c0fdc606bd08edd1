"""Experiments across caches, back ends, nodes and interruptions."""

import json
import signal
from pathlib import Path

import pytest

from support.cli import evaluate, start, tbench, wait_until
from support.cluster import ENVIRON, cluster
from support.experiments import CountingModel, rewards, run, write_task
from support.images import BASE, cache_without_images, write_rootfs
from support.model_server import HANG
from support.tasks import reward_if

pytestmark = pytest.mark.exhaustive


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def experiment(server, **more):
    week = {"datasets": "tasks", "agents": "tools", "models": ["a", "b"], "run_id": "w"}
    Path("week.json").write_text(json.dumps(week | {"model_base_url": server.url} | more))
    return "eval", "--config=week.json"


def test_shards_from_two_caches_merge_and_grow_in_either(native_image, tmp_path):
    write_rootfs(archive := tmp_path / "base.tar")
    for name in "ab":
        write_task(name, dockerfile="RUN cat /proc/sys/kernel/random/uuid > /built")
    caches = [{"TBENCH_CACHE_DIR": cache_without_images(tmp_path / f"cache{n}")} for n in (1, 2)]
    with CountingModel() as model:
        for part, cache in enumerate(caches, 1):
            tbench("image", "import", archive, BASE, cwd=tmp_path, env=cache)
            tbench(*model.words(part, f"--shard={part}/2"), cwd=tmp_path, env=cache)
        run("merge", "results", "--output=whole")
        tbench(*model.words("grown", "--k=2", "--from=whole"), cwd=tmp_path, env=caches[0])
    assert model.attempts() == {"a": 2, "b": 2}
    assert "COMPARABLE" in run("compare", *["results/tasks/m/grown"] * 2).out


def test_a_mended_task_is_regraded_on_each_back_end(env, tmp_path):
    write_task("a", test=reward_if("false"))
    with CountingModel() as model:
        first = evaluate(*model.words("first", *env)[1:], cwd=tmp_path)["run_dir"]
        write_task("a")
        tbench(*model.words("second", *env, "--from", first), cwd=tmp_path)
    assert (rewards(first.with_name("second")), model.attempts()) == ({"a": [1]}, {"a": 1})


def test_an_interrupted_experiment_resumes_as_one(native_image, tmp_path):
    for name in "xy":
        write_task(name)
    with CountingModel() as model:
        model.work["y"] = [HANG, HANG]
        with start(*experiment(model, task_concurrency=2), cwd=tmp_path) as first:
            wait_until(lambda: model.begun.count("y") == 2)
            first.send_signal(signal.SIGINT)
        assert first.returncode == 130 and "resume results/experiments/w.json" in first.said
        model.attempts()
        Path("results").rename("moved")
        assert "COMPARABLE" in tbench("resume", "moved/experiments/w.json", cwd=tmp_path).stdout
    assert model.attempts() == {"y": 2}


def test_runs_take_turns_on_a_cluster(native_image, tmp_path):
    for name in "xyz":
        write_task(name, environment='network_mode = "no-network"\nworkdir = "/app"\ncpus = 2')
    (hidden := tmp_path / "hidden").mkdir()
    with cluster(hidden) as nodes, nodes.serving(CountingModel()) as model:
        words = experiment(model, executor="ray", env="native", fail_under=1)
        tbench(*words, cwd=tmp_path, env=ENVIRON, before=nodes.enter)
    assert model.attempts() == {"x": 2, "y": 2, "z": 2}
    assert {request.body["model"] for request in model.requests[:6]} == {"a", "b"}
