"""The commands of the documented workflow gate a pull request, on machines with no images."""

import os
import re
import shutil
import subprocess
import uuid
from pathlib import Path

import pytest
import yaml

from support.images import cache_without_images, write_rootfs
from support.model_server import ModelServer, types_then_finishes
from support.registry import registry
from support.tasks import harbor_task

ROOT = Path(__file__).parents[2]
DOCKER = ("docker", "image")
AGENT = """
class Agent:
    async def run(self, context):
        await context.run("echo {} > answer")
"""


def job(checkout, sandbox, environ, *, is_cached=False):
    """Run the steps in a copy of `checkout`. Gives the exit code, the log and the summary."""
    [text] = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/comparing.md").read_text(), re.DOTALL)
    workflow = yaml.safe_load(text)
    machine = checkout.with_name(uuid.uuid4().hex)
    shutil.copytree(checkout, machine)
    env = (
        os.environ
        | workflow["env"]
        | environ
        | {
            "SANDBOX": sandbox,
            "PATH": os.pathsep.join([str(ROOT / "bin"), os.environ["PATH"]]),
            "TBENCH_CACHE_DIR": cache_without_images(machine / "cache"),
            "GITHUB_STEP_SUMMARY": str(summary := machine / "summary.md"),
        }
    )
    script = "\n".join(
        step["run"]
        for step in workflow["jobs"]["gate"]["steps"]
        if "tbench" in step.get("run", "") and not (is_cached and "cache-hit" in step.get("if", ""))
    )
    ended = subprocess.run(
        ["bash", "-ec", script], cwd=machine, env=env, capture_output=True, text=True
    )
    assert summary.exists(), ended.stdout + ended.stderr
    return ended.returncode, ended.stdout + ended.stderr, summary


@pytest.mark.exhaustive_on_docker
@pytest.mark.parametrize(
    "backend", [pytest.param("native", marks=pytest.mark.slow), "docker"], indirect=True
)
def test_a_worse_agent_fails_and_the_same_one_passes(backend, tmp_path):
    rootfs = write_rootfs(tmp_path / "root.tar", {"etc/unique": uuid.uuid4().hex}, "sh bash cat")
    checkout = tmp_path / "checkout"

    def forget_images():
        if backend.name == "docker":  # Its images are the daemon's, whatever our cache is.
            listed = subprocess.check_output([*DOCKER, "ls", "-q", "--filter=label=mark=" + mark])
            subprocess.run([*DOCKER, "rm", "--force", *set(listed.split()), base], check=True)

    with registry(tmp_path) as server, ModelServer(types_then_finishes("")) as model:
        base = server.push(f"team/{(mark := uuid.uuid4().hex)}:1", rootfs)
        recipe = f"RUN cat /proc/sys/kernel/random/uuid >/built\nLABEL mark={mark}"
        for number in range(7):
            harbor_task(checkout / f"tasks/t{number}", image=base, dockerfile=recipe)
        (checkout / "agent.py").write_text(AGENT.format(42))
        place = (
            checkout,
            backend.name,
            {"OPENAI_BASE_URL": model.url, "OPENAI_API_KEY": "made-up"},
        )

        code, _, summary = job(*place)
        assert code == 3 and "Not compared" in summary.read_text()
        first = summary.parent
        shutil.copy(next(first.glob("results/*/*/ci/report.json")), checkout / "baseline.json")

        forget_images()
        (checkout / "agent.py").write_text(AGENT.format(41))
        (checkout / "tasks/t6/instruction.md").write_text("Mended.")
        code, said, summary = job(*place)
        assert code == 9 and "Building" in said, said
        for part in ("**Regression.**", "Edited: t6.", "0 better and 6 worse"):
            assert part in summary.read_text()

        forget_images()
        (checkout / "agent.py").write_text(AGENT.format(42))
        shutil.copy(first / "images.tar", checkout)
        code, said, summary = job(*place, is_cached=True)
        assert code == 0 and "No regression" in summary.read_text(), said
        assert not re.search("Building|Pulling", said)
        forget_images()
