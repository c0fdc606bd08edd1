"""These tests import other harnesses' results. The slow ones have Harbor and tb write them."""

import json
import subprocess
import tarfile

import pytest

from support.cli import evaluate, tbench
from support.docker import docker_environ
from support.images import write_rootfs
from support.programs import require
from support.tasks import harbor_task, write_files

OFFLINE = {"HARBOR_TELEMETRY": "0", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
on_docker = pytest.mark.parametrize("backend", ["docker"], indirect=True)


def peer(*argv, cwd):
    env = docker_environ(HOME=str(cwd), **OFFLINE)
    subprocess.run([require(argv[0]), *argv[1:]], cwd=cwd, env=env, stdin=subprocess.DEVNULL)


def verdicts(run_dir):
    tasks = json.loads((run_dir / "report.json").read_text())["tasks"]
    return {task["id"]: [trial["correct"] for trial in task["trials"]] for task in tasks}


@pytest.mark.slow
@on_docker
def test_a_harbor_job_keeps_its_verdicts_and_they_are_ours(backend, tmp_path):
    for name, changes in {"passes": {}, "fails": {"solve": ""}, "silent": {"test": ""}}.items():
        task = harbor_task(tmp_path / "tasks" / name, environment='workdir = "/tmp"', **changes)
        (task / "environment").mkdir()
    peer(
        "harbor", "run", "--path=tasks", "--agent=oracle", "--job-name=job", "--quiet", cwd=tmp_path
    )
    imported = evaluate("jobs/job", command="import", cwd=tmp_path)["run_dir"]
    ours = evaluate("tasks", "--env=docker", cwd=tmp_path, expect=1)["run_dir"]
    expected = {"passes": [True], "fails": [False], "silent": [None]}
    assert verdicts(imported) == expected == verdicts(ours)

    assert (
        "Harbor 0.26.0 did not record"
        in tbench("compare", imported, imported, cwd=tmp_path, expect=8).stderr
    )
    declared = [f"--declare={name}=same" for name in ("timeouts", "resources", "network", "image")]
    evaluate("jobs/job", *declared, command="import", cwd=tmp_path)
    assert "Declared at import" in tbench("compare", imported, imported, cwd=tmp_path).stdout
    assert (
        "tbench import" in tbench("compare", "jobs/job", "jobs/job", cwd=tmp_path, expect=3).stderr
    )


@pytest.mark.exhaustive
@on_docker
def test_a_run_of_tb_keeps_its_verdicts_and_they_are_ours(backend, tmp_path):
    image = "terminalbench-test/with-tmux:1"
    programs = "bash cat chmod env mkdir rm sh sleep tmux touch clear ls"
    rootfs = write_rootfs(tmp_path / "root.tar", programs=programs)
    with tarfile.open(rootfs, "a") as tar:
        for folder in ("/usr/lib/locale/C.utf8", "/lib/terminfo"):
            tar.add(folder)
    tbench("image", "import", rootfs, image, "--env=docker", cwd=tmp_path)
    for name, solution in {"passes": "touch /tmp/done", "fails": "true"}.items():
        write_files(
            tmp_path / "tasks" / name,
            TB1 | {"solution.sh": solution, "Dockerfile": f"FROM {image}\nENV LANG=C.UTF-8"},
        )
    peer(
        "tb",
        "run",
        "--dataset-path=tasks",
        "--agent=oracle",
        "--run-id=run",
        "--no-cleanup",
        cwd=tmp_path,
    )
    imported = evaluate("runs/run", command="import", cwd=tmp_path)["run_dir"]
    ours = evaluate("tasks", "--env=docker", cwd=tmp_path)["run_dir"]
    assert verdicts(imported) == {"passes": [True], "fails": [False]} == verdicts(ours)


TB1 = {
    "task.yaml": "instruction: Make /tmp/done.\ndifficulty: easy\ndisable_asciinema: true\n",
    "docker-compose.yaml": """
services:
  client:
    build: .
    image: ${T_BENCH_TASK_DOCKER_CLIENT_IMAGE_NAME}
    container_name: ${T_BENCH_TASK_DOCKER_CLIENT_CONTAINER_NAME}
    command: [sleep, infinity]
    init: true
    stop_grace_period: 0s
""",
    "tests/unused": "",
    "run-tests.sh": """
echo "=== short test summary info ==="
if [ -e /tmp/done ]; then echo "PASSED a.py::test"; else echo "FAILED a.py::test"; fi
""",
}


def test_an_agentcompass_run_keeps_its_verdicts_and_counts_what_never_ran(tmp_path):
    request = {name: {"id": name[0]} for name in ("benchmark", "harness", "model")}
    fatal = {"issues": [{"severity": "fatal", "phase": "setup", "code": "no_image"}]}
    results = {
        "a": {"metrics": {"correct": True}},
        "b": {"metrics": {"correct": False}},
        "c": fatal,
    }
    files = {
        "run_info.json": {"request": request, "started_at": "2026-01-01T00:00:00Z"},
        "progress.json": {"total_tasks": 4},
    }
    for name, result in results.items():
        files[f"details/normal/{name}/task.json"] = {"task_id": name}
        files[f"details/normal/{name}/attempt-1/result.json"] = result
    write_files(tmp_path / "run", {name: json.dumps(content) for name, content in files.items()})
    run = evaluate("run", command="import", cwd=tmp_path)
    assert (run["total"], run["evaluated"], run["accuracy"], run["accuracy_all"]) == (
        4,
        2,
        0.5,
        0.25,
    )

    (tmp_path / "run/details/normal/a/task.json").write_text("{")
    assert (
        "a/task.json: is not valid JSON" in tbench("import", "run", cwd=tmp_path, expect=2).stderr
    )


def test_a_run_of_tb_that_lost_its_own_files_claims_nothing_of_them(tmp_path):
    trial = {"trial_name": "1", "trial_started_at": "2026-01-01T00:00:00Z"}
    results = [
        trial | {"task_id": "a", "is_resolved": True},
        trial | {"task_id": "b", "is_resolved": None, "failure_mode": "test_timeout"},
    ]
    write_files(tmp_path, {"run/results.json": json.dumps({"n_resolved": 1, "results": results})})
    imported = evaluate("run", command="import", cwd=tmp_path)["run_dir"]
    assert verdicts(imported) == {"a": [True], "b": [False]}
    run = json.loads((imported / "report.json").read_text())["run"]
    names = ("dataset_revision", "whole_dataset", "overrides")
    assert [run[name]["status"] for name in names] == ["unknown"] * 3
