"""Bad input gets a message with the place, the cause and the fix."""

import subprocess
import sys

import pytest

from support.cli import tbench
from terminalbench.cli.main import COMMANDS, main

MODEL = ["terminus2", "m", "--model-base-url", "http://127.0.0.1:9"]


def run(capsys, *args):
    try:
        code = main(args)
    except SystemExit as exit:
        code = exit.code
    return code, "".join(capsys.readouterr())


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("terminalbench.core.console.set_up", lambda: None)


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        (["evl"], "Did you mean 'eval'?"),
        (["eval"], "TASKS"),
        (["eval", "demo", "--task-concurency", "2"], "Did you mean '--task-concurrency'?"),
        (["eval", "demo", "oracel"], "Did you mean 'oracle'?"),
        (["eval", "demo", "terminus2"], "needs a model"),
        (["eval", "demo", "nop", "gpt"], "uses no model"),
        (["eval", "demo", "--k", "0"], "--k: must be a whole number"),
        (["eval", "demo", "--k", "1.5"], "--k: must be a whole number"),
        (["eval", "demo", "--timeout-multiplier", "nan"], "must be a number above 0"),
        (["eval", "demo", "--fail-under", "80"], "from 0 to 1"),
        (["eval", "demo", "--run-id", "../x"], "the name of one folder"),
        (["eval", "demo", "--env", "dokcer"], "Did you mean 'docker'?"),
        (["eval", "demo", "--image", "Not A Name"], "--image"),
        (["eval", "demo", "--task", "helo-file"], "Did you mean 'hello-file'?"),
        (["eval", "demo", "--harness-params", "{a: 1}"], "must be a JSON object"),
        (["eval", "demo", "--harness-params", '{"a": 1}'], "oracle takes none"),
        (["eval", "demo", "--benchmark-params", '{"sample_id": []}'], "Did you mean 'sample_ids'?"),
        (["eval", "demo", *MODEL, "--harness-params", '{"max_turn": 1}'], "mean 'max_turns'?"),
        (["eval", "demo", *MODEL, "--model-api-key", "${UNSET_NAME}"], "UNSET_NAME"),
        (["eval", "demo", "--config", "absent.yaml"], "absent.yaml: is missing"),
        (["resume", "."], "is not a run"),
        (["image", "import", "absent.tar", "name"], "absent.tar: No such file"),
    ],
)
def test_bad_usage_exits_with_2(capsys, args, expected):
    code, said = run(capsys, *args)
    assert code == 2 and expected in said


def test_a_key_after_a_mistyped_flag_is_not_repeated(capsys):
    code, said = run(capsys, "eval", "demo", "nop", "m", "--model-apikey", "made-up-key")
    assert code == 2 and "--model-api-key" in said and "made-up-key" not in said


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("benchmark:\n  param: {}", "c.yaml: benchmark: has the unknown key 'param'"),
        ("execution:\n  task_concurency: 2", "Did you mean 'task_concurrency'?"),
        ("benchmarks:\n  demo:\n    sample_ids: [{a: 1}]", "sample_ids: must be text"),
        ("k: many", "c.yaml: k: must be a whole number"),
        ("- a list", "must hold keys and values"),
        ("k: [", "cannot be read as YAML"),
        ("k:\xa03\nenv: auto", "line 1 has a no-break space"),
        ("", "c.yaml: is empty"),
    ],
)
def test_a_bad_config_file_is_named_with_its_key(capsys, tmp_path, text, expected):
    (tmp_path / "c.yaml").write_text(text)
    code, said = run(capsys, "eval", "demo", "--config", "c.yaml")
    assert code == 2 and expected in said


def test_the_newer_spelling_of_the_config_file_works_too(tmp_path):
    text = (
        "\ufeffbenchmarks:\r\n  demo: {sample_ids: hello-file}\r\n"
        "execution:\r\n  attempts: {k: 4}\r\n  run_timeout_multiplier: 2\r\n"
    )
    (tmp_path / "c.yaml").write_bytes(text.encode())
    args = ("eval", "demo", "--config", "c.yaml", "--env", "inproc", "--dry-run")
    assert "\t600\t30\nWould run 4 trials" in tbench(*args, cwd=tmp_path).stdout


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(capsys, command):
    code, said = run(capsys, command, "--help")
    assert code == 0 and f"tbench {command}" in said


def test_help_imports_nothing_heavy():
    program = (
        "import sys; from terminalbench.cli.main import main; main(['-h']); print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "terminalbench.cli.main" in modules
    assert not {"asyncio", "pydantic", "rich", "openai", "dataclasses"} & set(modules)
