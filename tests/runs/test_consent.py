"""A task gets only the variables that the user passes, and their values are stored nowhere."""

import gzip
import json
import os
import pty
import subprocess

import pytest

from support.cli import TBENCH, details, evaluate, tbench
from support.images import BASE
from support.tasks import ANSWERED, SOLVE, harbor_task, reward_if

VALUE = "postgres://me:made-up@db/mine"
MINE = {"DATABASE_URL": VALUE}
ASKS = 'A = "${DATABASE_URL}"'
HAS_IT = reward_if(f'[ "$A" = "{VALUE}" ]')


def compose(main=None, **more):
    return {
        "files": {
            "environment/docker-compose.yaml": json.dumps(
                {"services": {"main": main or {}}, **more}
            )
        }
    }


WAYS = {
    "environment": {"tables": f"[environment.env]\n{ASKS}"},
    "verifier": {"tables": f"[verifier.env]\n{ASKS}"},
    "solution": {"tables": f"[solution.env]\n{ASKS}"},
    "interpolated": compose({"environment": {"A": "x$DATABASE_URL"}}),
    "required": compose({"hostname": "${DATABASE_URL:?give it}"}),
    "passed through": compose({"environment": ["DATABASE_URL"]}),
    "build argument": compose(
        {"build": {"dockerfile_inline": f"FROM {BASE}", "args": ["DATABASE_URL"]}}
    ),
    "secret": compose({"secrets": ["s"]}, secrets={"s": {"environment": "DATABASE_URL"}}),
    "env file": {
        "files": {**compose({"env_file": "e"})["files"], "environment/e": "A=$DATABASE_URL"}
    },
}


@pytest.mark.parametrize("way", WAYS)
def test_a_variable_that_is_not_passed_is_refused_by_name(tmp_path, way):
    harbor_task(tmp_path / "tasks/asks", **WAYS[way])
    harbor_task(tmp_path / "tasks/plain")
    said = tbench("eval", "tasks", cwd=tmp_path, env=MINE, expect=2).stderr
    assert "  DATABASE_URL: asks\n" in said and "--pass-env DATABASE_URL" in said
    assert VALUE not in said and not (tmp_path / "results").exists()


def test_a_default_is_taken_and_that_is_said(native, tmp_path):
    tables = '[environment.env]\nA = "${DATABASE_URL:-own}"'
    harbor_task(tmp_path / "task", tables=tables, test=reward_if('[ "$A" = own ]'))
    result = tbench("eval", "task", "--fail-under=1", cwd=tmp_path, env=MINE)
    assert "their own defaults for DATABASE_URL" in result.stderr


@pytest.mark.parametrize("backend", ["docker"], indirect=True)
def test_compose_itself_sees_only_what_is_passed(backend, tmp_path):
    services = {
        "main": {
            "environment": {"A": "${DATABASE_URL:-own}", "B": "${HOME:-own}"},
            "secrets": ["s"],
        },
        "other": {"image": BASE, "command": "sleep 999"},
    }
    file = json.dumps({"services": services, "secrets": {"s": {"environment": "GIVEN"}}})
    test = reward_if('[ "$A $B $(cat /run/secrets/s)" = "own own given-value" ]')
    harbor_task(tmp_path / "task", files={"environment/docker-compose.yaml": file}, test=test)
    env = MINE | {"GIVEN": "given-value"}
    assert evaluate("task", "--pass-env=GIVEN", cwd=tmp_path, env=env)["accuracy"] == 1


@pytest.mark.parametrize(("answer", "code"), [(b"y\n", 0), (b"\n", 2)])
def test_at_a_terminal_the_user_is_asked(native, tmp_path, answer, code):
    harbor_task(tmp_path / "task", test=HAS_IT, **WAYS["environment"])
    ours, theirs = pty.openpty()
    os.write(ours, answer)
    argv = [*TBENCH, "eval", "task", "--fail-under=1", "--progress=none", "--run-id=x"]
    place = {"cwd": tmp_path, "env": os.environ | MINE, "stdout": subprocess.DEVNULL}
    assert subprocess.run(argv, stdin=theirs, stderr=theirs, **place).returncode == code
    assert b"DATABASE_URL: task" in os.read(ours, 4096)
    os.close(ours)
    os.close(theirs)
    if not code:  # The run remembers the answer.
        tbench("resume", "results/task/oracle/x", cwd=tmp_path, env=MINE)


@pytest.mark.parametrize("way", ["environment", "solution"])
def test_an_unset_variable_stops_only_the_tasks_that_need_it(native, tmp_path, way):
    harbor_task(tmp_path / "tasks/asks", **WAYS[way])
    harbor_task(tmp_path / "tasks/plain")
    first = evaluate("tasks", cwd=tmp_path, expect=1)
    [attempt] = details(first["run_dir"], "asks")["attempts"]
    assert (first["evaluated"], first["accuracy"], attempt["correct"]) == (1, 1, None)
    assert "--pass-env DATABASE_URL" in attempt["reason"]
    words = (first["run_dir"], "--pass-env=DATABASE_URL")
    assert evaluate(*words, command="resume", cwd=tmp_path, env=MINE)["accuracy_all"] == 1


def test_a_passed_value_is_masked_everywhere_and_a_regrade_has_it_back(backend, env, tmp_path):
    # The second is a word that our own records hold too.
    passed = {"cwd": tmp_path, "env": MINE | {"WORD": "completed"}}
    task = {
        "tables": f'[environment.env]\n{ASKS}\nW = "${{WORD}}"',
        "solve": f'echo "$A" | tee kept /logs/artifacts/a; ln -s "$A" link; touch "$W"; {SOLVE}',
    }
    harbor_task(tmp_path / "task", test=f'echo "$A" | tee /logs/verifier/a\n{ANSWERED}', **task)
    run = evaluate("task", *env, "--pass-env=DATABASE_URL", "--pass-env=WORD", **passed)["run_dir"]
    exact = '[ "$(cat kept)" = "$A" -a "$(readlink link)" = "$A" -a -e "$W" ]'
    harbor_task(tmp_path / "task", test=reward_if(exact), **task)
    other = {"cwd": tmp_path, "env": passed["env"] | {"DATABASE_URL": VALUE.upper()}}
    assert "held the value of DATABASE_URL" in tbench("regrade", run, expect=1, **other).stdout
    assert "error -> pass" in tbench("regrade", run, **passed).stdout
    assert details(run, "task")["attempts"][0]["stop_reason"] == "completed"
    for path in filter(os.path.isfile, run.rglob("*")):
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        assert b"made-up" not in content, path


def test_a_value_is_not_taken_for_a_name(tmp_path):
    said = tbench("eval", "demo", f"--pass-env=A={VALUE}", cwd=tmp_path, expect=2).stderr
    assert "a variable's name, with no value" in said and VALUE not in said
