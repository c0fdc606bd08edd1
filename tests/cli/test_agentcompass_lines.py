"""AgentCompass's documented command lines, with only the program's name changed."""

import json
import shlex
import uuid

import pytest

from support.cli import details, tbench
from support.docker import docker
from support.git_server import GitServer
from support.images import BASE, cache_without_images, write_rootfs
from support.model_server import ModelServer, calls, calls_then_finishes, types_then_finishes
from support.registry import registry
from support.tasks import SOLVE, harbor_task
from terminalbench.sandbox.docker.builds import identity
from terminalbench.sandbox.image_names import full_name

pytestmark = pytest.mark.parametrize("backend", ["docker"], indirect=True)

UPSTREAM = "https://github.com/harbor-framework/terminal-bench-2"
MODEL = (
    '"$MODEL_NAME" --env docker --model-base-url "$MODEL_BASE_URL" --model-api-key "$MODEL_API_KEY"'
)
TIMEOUTS = "[agent]\ntimeout_sec = 100\n[verifier]\ntimeout_sec = 50"


@pytest.fixture
def run_line(backend, tmp_path):
    """Git is told that the dataset's home is our server, and its tasks name our registry."""
    with GitServer(tmp_path / "git") as git, registry(tmp_path) as images:
        image = images.push(f"tasks/{uuid.uuid4().hex}:1", write_rootfs(tmp_path / "root.tar"))
        source = tmp_path / "source"
        for name in ("first", "second"):
            harbor_task(source / name, image=image, tables=TIMEOUTS)
        files = (path for path in source.rglob("*") if path.is_file())
        commit = git.commit("tb2", {str(f.relative_to(source)): f.read_text() for f in files})
        (tmp_path / "gitconfig").write_text(
            f'[url "{git.url}/tb2"]\ninsteadOf = {UPSTREAM}\ninsteadOf = {UPSTREAM}.git\n'
        )
        env = {
            "GIT_CONFIG_GLOBAL": str(tmp_path / "gitconfig"),
            "TBENCH_CACHE_DIR": cache_without_images(tmp_path / "cache"),
        }

        def run_line(line, script):
            with ModelServer(script, key="made-up-key-1") as model:
                values = {"NAME": "scripted", "BASE_URL": model.url, "API_KEY": "made-up-key-1"}
                for name, value in values.items():
                    line = line.replace(f"$MODEL_{name}", value)
                tbench(*shlex.split(line), cwd=tmp_path, env=env)
            [run] = tmp_path.glob("results/terminal_bench_2/scripted/*")
            assert json.loads((run / "run.json").read_text())["dataset"]["commit"] == commit
            assert "100.0% of all" in (run / "summary.md").read_text()
            return run

        yield run_line


@pytest.mark.parametrize(
    ("flags", "tasks", "timeouts"),
    [
        ("""--benchmark-params '{"sample_ids":["first"]}'""", 1, ([100], [50])),
        (
            """--benchmark-params '{
                "verifier_timeout_multiplier": 8,
                "execute_timeout_multiplier": 16
            }'""",
            2,
            ([1600], [400]),
        ),
        (
            """--task-concurrency 16 --harness-params '{"max_turns":300,"timeout":14400}'""",
            2,
            ([14400], [50]),
        ),
    ],
    ids=["smoke test", "multipliers", "recommended"],
)
def test_terminus2(run_line, flags, tasks, timeouts):
    script = types_then_finishes(SOLVE + "\n", duration=1)
    run = run_line(f"run terminal_bench_2 terminus2 {MODEL} {flags}", script)
    seen = details(run, "first")["attempts"][0]["conditions"]
    assert (seen["agent_timeouts"], seen["verifier_timeouts"]) == timeouts
    assert len(list(run.glob("details/*"))) == tasks


@pytest.mark.slow
@pytest.mark.parametrize(
    ("harness", "protocol", "call"),
    [
        ("codex", "openai-responses", calls("exec_command", cmd=SOLVE)),
        ("claude_code", "anthropic", calls("Bash", command=SOLVE)),
    ],
    ids=["codex", "claude_code"],
)
def test_the_recipes_image_takes_the_place_of_the_tasks(run_line, harness, protocol, call):
    for task in ("first", "second"):
        docker("tag", BASE, f"ailabdocker/ac-terminal2:{task}")
    flags = (
        f"--recipe terminalbench2_docker_ac --task-concurrency 16 --model-api-protocol {protocol}"
    )
    run = run_line(f"run terminal_bench_2 {harness} {MODEL} {flags}", calls_then_finishes(call))
    image = details(run, "first")["attempts"][0]["conditions"]["image"]
    assert image == identity(full_name(BASE), json.loads(docker("inspect", BASE))[0])
