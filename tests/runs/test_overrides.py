"""Limits, variables and mounts that a run sets for all of its tasks."""

import json

import pytest

from support.cli import details, evaluate, tbench
from support.images import BASE
from support.tasks import harbor_task, reward_if, write_files
from terminalbench.core.errors import UsageError
from terminalbench.runs.config import SETTINGS, make_config
from terminalbench.runs.config_files import ConfigFiles
from terminalbench.runs.loading import load_tasks
from terminalbench.sandbox.native.cgroups import Cgroups
from terminalbench.tasks.task import Build, Feature, Requirement, Resources

SEPARATE = '[verifier]\nenvironment_mode = "separate"'
KEY = "made-up-judge-key"


def load(folder, **given):
    checked = {name: SETTINGS[name].checked(value, name) for name, value in given.items()}
    [task] = load_tasks(make_config(str(folder), layers=[checked])).tasks
    return task


def compose(**services):
    return {"environment/docker-compose.yaml": json.dumps({"services": services})}


def test_limits_and_variables_reach_a_separate_verifier_but_mounts_do_not(tmp_path):
    own = 'cpus = 1\nmemory_mb = 64\nenv = {A = "own", B = "own"}'
    folder = harbor_task(tmp_path / "task", environment=own, tables=SEPARATE)
    data = write_files(tmp_path / "data", {"a": ""})
    task = load(
        folder, override_cpus=2, override_storage_mb=9, sandbox_env="A=run", mounts=f"{data}:/d/"
    )
    apart = task.steps[0].verifier.environment
    assert task.environment.resources == apart.resources == Resources(2, 64, 9)
    assert task.environment.env == apart.env == {"A": "run", "B": "own"}
    assert (task.environment.mounts, apart.mounts) == ({"/d": data}, {})
    assert task.digest == load(folder).digest


def test_every_format_takes_them(tmp_path):
    for kind in ("harbor", "tb1", "taskspec"):
        tbench("init", kind, "--format", kind, cwd=tmp_path)
        [path] = tmp_path.glob(f"{kind}*")
        task = load(path, override_memory_mb=77, sandbox_env="A=1", verifier_env="B=2=3")
        assert (task.environment.resources.memory_mb, task.environment.env["A"]) == (77, "1")
        assert task.steps[0].verifier.env["B"] == "2=3"


def test_gpus_are_dropped_or_added(tmp_path):
    with_gpu = harbor_task(tmp_path / "a", environment="gpus = 1")
    dropped, added = load(with_gpu, override_gpus=0), load(with_gpu, override_gpus=2)
    assert (dropped.environment.gpus, dropped.requirements) == (0, ())
    assert added.environment.gpus == 2
    assert added.requirements == (Requirement(Feature.GPU, "--override-gpus 2"),)
    assert load(harbor_task(tmp_path / "b"), override_gpus=2).requirements == added.requirements


def test_a_forced_build_needs_a_dockerfile(tmp_path):
    folder = harbor_task(tmp_path / "task")
    assert load(folder, force_build=True).environment.image == BASE
    write_files(folder, {"environment/Dockerfile": f"FROM {BASE}\n"})
    assert load(folder).environment.image == BASE
    assert isinstance(load(folder, force_build=True).environment.image, Build)
    with pytest.raises(UsageError, match="--image and --force-build"):
        load(folder, force_build=True, image="host")


def test_a_compose_file_reads_them_and_its_own_limit_wins(tmp_path, caplog):
    main = {"environment": {"SEEN": "${CPUS} ${MEMORY} ${A:-unset}"}, "cpus": 3}
    own = "cpus = 1\nmemory_mb = 64"
    folder = harbor_task(tmp_path / "task", environment=own, files=compose(main=main))
    task = load(folder, override_cpus=0.5, override_memory_mb=99, sandbox_env={"A": 1})
    assert task.environment.env["SEEN"] == "0.5 99M 1"
    assert task.environment.resources == Resources(3, 99)
    assert "--override-cpus does not change the limit in the Compose file of task" in caplog.text
    assert "--override-memory-mb" not in caplog.text


def test_a_run_keeps_its_controls_and_no_secret(tmp_path, native_image):
    url = "postgres://me:made-up@db/mine"
    seen = '[ "$JUDGE_KEY$DB$COPY" = "$(cat /tests/expected)" ] && [ -z "$(cat answer)" ]'
    folder = harbor_task(
        tmp_path / "task",
        solve='echo "$JUDGE_KEY" > answer; echo "$DB"',
        test="env\n" + reward_if(seen),
        tables='[verifier.env]\nJUDGE_KEY = "${UNSET_KEY}"',
        files={"tests/expected": f"{KEY}{url}from-the-host"},
    )
    (tmp_path / "c.yaml").write_text("verifier-env: {COPY: '${MINE}', USE_TOKEN: false}")
    flags = ("--ve", f"JUDGE_KEY={KEY}", "--sandbox-env", f"DB={url}", "--config", "c.yaml")
    mine = {"MINE": "from-the-host", "DB": url, "JUDGE_KEY": "another-made-up-key"}
    ran = evaluate("task", *flags, "--override-memory-mb", 200, cwd=tmp_path, env=mine)
    run = ran["run_dir"]
    assert ran["accuracy"] == 1
    assert "USE_TOKEN=false" in json.dumps(details(run, "task"))
    stored = b"".join(path.read_bytes() for path in run.rglob("*") if path.is_file())
    assert not [word for word in (KEY, url, "from-the-host") if word.encode() in stored]
    overrides = json.loads((run / "report.json").read_text())["run"]["overrides"]["value"]
    if "memory" not in Cgroups.discover().parents:
        assert overrides.pop("memory_mb") == "not enforced as declared"
    assert overrides == {
        "override_memory_mb": 200,
        "sandbox_env": {"DB": "${DB}"},
        "verifier_env": {"COPY": "${MINE}", "USE_TOKEN": "false", "JUDGE_KEY": "${JUDGE_KEY}"},
    }

    write_files(folder, {"tests/new": ""})
    said = tbench("regrade", run, cwd=tmp_path, env=mine, expect=2).stderr
    assert "--verifier-env JUDGE_KEY: needs the variable VERIFIER_ENV_JUDGE_KEY" in said
    again = mine | {"VERIFIER_ENV_JUDGE_KEY": KEY}
    assert evaluate(run, command="regrade", cwd=tmp_path, env=again)["accuracy"] == 1


def test_mounts_in_a_config_file(tmp_path):
    harbors = {"type": "bind", "source": "/a", "target": "/x", "read_only": True}
    (tmp_path / "c.json").write_text(json.dumps({"mounts": [harbors, "/b:/y:ro"]}))
    assert ConfigFiles([tmp_path / "c.json"]).settings("", "") == {
        "mounts": {"/x": "/a", "/y": "/b"}
    }
    assert SETTINGS["mounts"].checked({"/x": tmp_path}, "") == {"/x": str(tmp_path)}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"mounts": '[{"type": "bind", "source": "data", "target": "/d"}]'}, "must be read-only"),
        ({"mounts": "data:/d:rw"}, "must be read-only"),
        ({"mounts": '[{"type": "volume", "source": "v", "target": "/d"}]'}, 'type "bind"'),
        ({"mounts": "[{"}, "SOURCE:TARGET, or JSON"),
        ({"mounts": "data"}, "SOURCE:TARGET, or JSON"),
        ({"mounts": "data:d"}, "absolute target"),
        ({"mounts": "data:/d/../logs/verifier"}, "outside /tests"),
        ({"mounts": "absent:/d"}, "absent is not a file or a folder"),
        ({"mounts": ".:/d"}, "could read tests, solutions"),
        ({"mounts": "data:/d", "results_dir": "data/results"}, "could read tests, solutions"),
        ({"mounts": ["data:/d", "data:/d/e"]}, "lies within the mount /d"),
        ({"verifier_env": KEY}, "must be KEY=VALUE, not that"),
        ({"sandbox_env": {"A": [KEY]}}, "with text as the value, not that"),
        ({"override_memory_mb": 1}, "from 6"),
    ],
)
def test_bad_values_are_named(tmp_path, monkeypatch, given, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    with pytest.raises(UsageError, match=message):
        load(harbor_task(tmp_path / "task"), **given)


def test_a_variable_that_the_run_sets_needs_no_consent(tmp_path, monkeypatch):
    monkeypatch.setenv("MINE", "not passed")
    files = compose(main={"hostname": "${NAME:?give it}"})
    folder = harbor_task(tmp_path / "task", tables='[verifier.env]\nA = "${MINE}"', files=files)
    task = load(folder, verifier_env="A=given", sandbox_env="NAME=box")
    assert (task.environment.hostname, task.steps[0].verifier.env) == ("box", {"A": "given"})
    assert (task.host_variables, task.unpassed_variables) == ((), {})
