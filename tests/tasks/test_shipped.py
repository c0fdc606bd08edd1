"""A task that is sent to another machine, where its folder does not exist."""

import json
import shutil

import pytest

from support.images import BASE
from terminalbench.runs.cluster.shipping import packed, unpacked
from terminalbench.sandbox.docker.compose_plan import make_plan
from terminalbench.tasks.load import load_task


@pytest.mark.parametrize("backend", ["docker"], indirect=True)
async def test_compose_reads_the_files_that_came_with_the_task(backend, write, tmp_path_factory):
    other = {"image": BASE, "volumes": ["${CONTEXT_DIR}/note.txt:/note.txt"]}
    changes = {
        "task.toml": f'[environment]\ndocker_image = "{BASE}"\n',
        "environment/docker-compose.yaml": json.dumps({"services": {"main": {}, "other": other}}),
        "environment/note.txt": "note",
    }
    folder = write("harbor", changes)
    task = unpacked(packed(load_task(folder)), tmp_path_factory.mktemp("node"))
    shutil.rmtree(folder)
    plan = await make_plan(backend.daemon, task.environment)
    [mount] = plan.model["services"]["other"]["volumes"]
    assert mount["source"] == str(plan.origin / "note.txt")
    assert (plan.origin / "note.txt").read_text() == "note"
