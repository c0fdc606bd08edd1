"""These tests check the streams, limits and exit codes of `tbench-validate`."""

import json
import os
import pty
import subprocess
import sys

import pytest

from support.reports import CONFORMANCE, edited, example, save
from terminalbench.cli.validate import run
from terminalbench.reports.reading import MAX_BYTES, MAX_DEPTH

CASES = json.loads((CONFORMANCE / "cases.json").read_text())
COMMAND = [sys.executable, "-m", "terminalbench.cli.validate"]


def compact(value):
    return json.dumps(value, sort_keys=True, separators=(",", ":"))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_conformance(case, monkeypatch, capsys):
    monkeypatch.chdir(CONFORMANCE)
    assert run(case["argv"]) == case["exit"]
    out, err = capsys.readouterr()
    if 3 <= case["exit"] <= 6:
        found = [json.loads(line) for line in err.splitlines()]
        assert (out, err.splitlines()) == ("", list(map(compact, found)))
        assert all(
            list(d) == ["actual", "expected", "pointer", "remediation", "rule_id"] for d in found
        )
    elif case["exit"] == 2:
        assert (out[:6], err) == ("usage:", "")
    elif case["argv"][0] == "compare":
        answer = json.loads(out)
        found = answer["reasons"]
        assert (out, err) == (compact(answer) + "\n", "")
        assert (
            answer["status"]
            == {0: "COMPARABLE", 7: "NOT_COMPARABLE", 8: "UNDETERMINED"}[case["exit"]]
        )
    if "rule_id" in case:
        assert (case["rule_id"], case["pointer"]) in [(d["rule_id"], d["pointer"]) for d in found]


def test_the_launcher_prints_the_conformant_line():
    launcher = CONFORMANCE.parents[2] / "bin" / "tbench-validate"
    done = subprocess.run(
        [launcher, "validate", "valid-shell.json"], cwd=CONFORMANCE, capture_output=True
    )
    line = b'{"results": 1, "schema": "urn:tbench:schema:report:v1", "status": "CONFORMANT"}\n'
    assert (done.returncode, done.stdout, done.stderr) == (0, line, b"")


def test_start_up_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", *COMMAND[1:], "validate", "valid-shell.json"]
    log = subprocess.run(command, cwd=CONFORMANCE, capture_output=True, text=True).stderr
    imported = {line.split("|")[-1].strip() for line in log.splitlines()}
    assert "json" in imported
    assert not imported & {"argparse", "asyncio", "dataclasses", "pydantic", "rich", "statistics"}


def test_profiles_are_a_sorted_array(capsys):
    assert run(["profiles"]) == 0
    out = capsys.readouterr().out
    assert out == json.dumps(sorted(json.loads(out)), indent=2) + "\n"
    assert "org.terminalbench.scroll.proxy" in json.loads(out)


@pytest.mark.parametrize(
    ("arguments", "code"),
    [(["-h"], 0), (["--help"], 0), (["help"], 0), (["validate"], 2), (["profiles", "x"], 2)],
)
def test_usage(arguments, code, capsys):
    assert run(arguments) == code
    assert capsys.readouterr().out.startswith("usage:")


def with_extension(text):
    report = json.dumps(example("valid-shell"))
    return f'{report[:-1]}, "extensions": {{"a.b": {text}}}}}'.encode()


@pytest.mark.parametrize(
    ("data", "code", "words"),
    [
        (b"", 3, "an empty file"),
        (b"\xef\xbb\xbf{}", 3, "byte order mark"),
        ("{}".encode("utf-16"), 3, "UTF-8"),
        (b"{} {}", 3, "line 1, column 4"),
        (b"[-Infinity]", 3, "-Infinity"),
        (b'{"a": null, "\\u0061": 2}', 3, "TBV-IO-DUPLICATE"),
        (b"[" * 1_000_000, 3, "128 levels"),
        (with_extension("[" * (MAX_DEPTH - 1) + "]" * (MAX_DEPTH - 1)), 3, "128 levels"),
        (with_extension("[" * (MAX_DEPTH - 2) + "]" * (MAX_DEPTH - 2)), 0, ""),
        (with_extension("9" * 10_000), 0, ""),
        (with_extension("0").replace(b'"p95": ', b'"p95": ' + b"9" * 10_000), 4, "NUMBER-RANGE"),
    ],
    ids=range(11),
)
def test_strict_json(data, code, words, tmp_path, capsys):
    (tmp_path / "report.json").write_bytes(data)
    assert run(["validate", str(tmp_path)]) == code
    assert words in capsys.readouterr().err


def test_an_oversized_file_is_refused(tmp_path, capsys):
    with open(tmp_path / "big.json", "wb") as file:
        file.truncate(MAX_BYTES + 1)
    assert run(["validate", file.name]) == 3
    assert "at most 128 MiB" in capsys.readouterr().err


def test_a_flood_of_faults_is_cut_and_does_not_hide_the_deciding_one(tmp_path, capsys):
    changes = {f"/meta/é{n}": "x" * 500 for n in range(300)}
    report = edited(example("valid-shell"), {**changes, "/results/0/metric": "other"})
    assert run(["validate", save(tmp_path, "a", report)]) == 6
    err = capsys.readouterr().err
    found = [json.loads(line) for line in err.splitlines()]
    assert err.isascii()
    assert (len(found), found[0]["rule_id"]) == (100, "TBV-PROFILE-UNSUPPORTED")
    assert len(found[-1]["actual"]) == 80


def test_the_first_report_to_fail_ends_a_comparison(monkeypatch):
    monkeypatch.chdir(CONFORMANCE)
    assert run(["compare", "claim-note.json", "io-nan.json"]) == 4
    assert run(["compare", "valid-shell.json", "io-nan.json"]) == 3


@pytest.mark.parametrize(
    ("command", "machine", "person", "words"),
    [("validate", "stderr", "stdout", "fix:"), ("compare", "stdout", "stderr", "NOT_COMPARABLE:")],
)
def test_a_terminal_gets_an_explanation_too(command, machine, person, words, tmp_path):
    model = "\x1b]0;title\x07"
    changes = {"/run_context/environment/machine_model/value": model}
    arguments = [command]
    if command == "compare":
        changes["/meta/machine_model"] = model
        arguments.append(CONFORMANCE / "valid-shell.json")
    arguments.append(save(tmp_path, "a", edited(example("valid-shell"), changes)))
    master, slave = pty.openpty()
    done = subprocess.run([*COMMAND, *arguments], **{machine: subprocess.PIPE, person: slave})
    shown = os.read(master, 65536).decode()
    os.close(master), os.close(slave)
    assert words in shown and "machine_model" in shown and "\x1b" not in shown
    piped = subprocess.run([*COMMAND, *arguments], capture_output=True)
    assert (getattr(piped, machine), getattr(piped, person)) == (getattr(done, machine), b"")
