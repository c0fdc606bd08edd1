"""`tbench init` and the schemas."""

import json
import subprocess
import tomllib

import jsonschema
import pytest

from support.cli import evaluate, tbench
from support.docker import docker_environ
from support.images import BASE
from support.programs import require
from support.tasks import harbor_task
from support.trials import DEMO, require_network
from terminalbench.authoring.starter import write_starter
from terminalbench.core.errors import UsageError
from terminalbench.tasks.documents import read_document
from terminalbench.tasks.fields import Field
from terminalbench.tasks.formats.schema import FORMATS, schema_text
from terminalbench.tasks.load import load_task

CONFIGS = {"harbor": "task.toml", "tb1": "task.yaml", "taskspec": ""}


@pytest.mark.parametrize("image", ["host", BASE])
def test_a_new_task_has_no_finding(native, tmp_path, image):
    require_network(native)
    tbench("init", "my tâsk", "--image", image, cwd=tmp_path)
    said = tbench("check", "my tâsk", "--strict", "--repeat=1", cwd=tmp_path)
    assert said.stdout.endswith("1 ok\n") and "warning" not in said.stderr


@pytest.mark.parametrize("backend", ["docker"], indirect=True)
@pytest.mark.exhaustive
def test_harbor_runs_a_new_task(backend, tmp_path):
    tbench("init", "mine", "--image", BASE, cwd=tmp_path)
    offline = docker_environ(HARBOR_TELEMETRY="0", LITELLM_LOCAL_MODEL_COST_MAP="True")
    argv = [require("harbor"), "run", "--path=mine", "--agent=oracle", "--quiet"]
    subprocess.run(argv, cwd=tmp_path, env=offline, check=True)
    assert [path.read_text() for path in tmp_path.glob("jobs/*/*/verifier/reward.txt")] == ["1\n"]


def test_a_new_taskspec_can_be_passed_and_failed(native, tmp_path):
    tbench("init", "sum", "--format=taskspec", cwd=tmp_path)
    solver = ("command", "--harness-params", json.dumps({"command": "echo 42 > sum.txt"}))
    assert evaluate("sum.yaml", *solver, cwd=tmp_path)["accuracy"] == 1
    assert evaluate("sum.yaml", "nop", cwd=tmp_path, expect=1)["accuracy"] == 0


@pytest.mark.parametrize("format", FORMATS)
def test_a_new_task_loads_fits_its_schema_and_is_never_written_over(tmp_path, format):
    made = write_starter(tmp_path / "mine", format, None)
    assert load_task(made).warnings == ()
    jsonschema.validate(read_document(made / CONFIGS[format]), json.loads(schema_text(format)))
    with pytest.raises(UsageError, match="exists"):
        write_starter(tmp_path / "mine", format, None)


@pytest.mark.parametrize(
    ("words", "message"),
    [((".", "--format=taskspec"), "Name the file"), (("mine", "--image="), "not an image name")],
)
def test_init_refuses_before_it_writes(tmp_path, words, message):
    assert message in tbench("init", *words, cwd=tmp_path, expect=2).stderr
    assert list(tmp_path.iterdir()) == []


def test_the_demo_fits_the_schema_and_a_misspelt_key_does_not():
    schema = json.loads(schema_text("harbor"))
    configs = [tomllib.loads(path.read_text()) for path in DEMO.glob("*/task.toml")]
    assert len(configs) > 5 and all(map(jsonschema.Draft7Validator(schema).is_valid, configs))
    assert not jsonschema.Draft7Validator(schema).is_valid({"agent": {"timeout_secs": 1}})


@pytest.mark.parametrize("format", FORMATS)
def test_each_table_that_a_loader_knows_is_in_the_schema(tmp_path, monkeypatch, format):
    def tables(value):
        if isinstance(value, dict) and "properties" in value:
            yield set(value["properties"])
        for below in value.values() if isinstance(value, dict) else value:
            yield from tables(below) if isinstance(below, dict | list) else ()

    known = []

    def finish(self, *unused, **_):
        known.append(
            {*self._children, *unused} if self.present and "compose" not in self.file.name else None
        )

    monkeypatch.setattr(Field, "finish", finish)
    every_table = """
        [environment.healthcheck]\ncommand = "true"\n[task]\nname = "a/b"\n[agent]\n[solution]
        [[verifier.collect]]\ncommand = "true"\n[[artifacts]]\nsource = "/a"\n[[steps]]\nname = "s"
    """
    stepped = {"tables": every_table, "files": {"steps/s/instruction.md": "Do."}}
    task = tmp_path / "task"
    load_task(
        harbor_task(task, **stepped) if format == "harbor" else write_starter(task, format, None)
    )
    described = list(tables(json.loads(schema_text(format))))
    assert any(known) and [keys for keys in known if keys and keys not in described] == []
