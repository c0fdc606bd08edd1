import subprocess
import sys

import pytest

from terminalbench.core.errors import Fault, Party
from terminalbench.tasks.grading import grade

SUMMARY = "=== short test summary info ===\n"


def graded(grader, output="", exit_code=0, **files):
    files = {f"reward.{kind}": content for kind, content in files.items()}
    return grade(grader, output=output, exit_code=exit_code, reward_files=files)


def fault(*arguments, **keywords):
    with pytest.raises(Fault) as caught:
        graded(*arguments, **keywords)
    assert caught.value.party == Party.VERIFIER
    return caught.value.message


@pytest.mark.parametrize(
    ("files", "reward"),
    [
        ({"txt": b"1\n"}, 1),
        ({"txt": b"\xef\xbb\xbf 0.25\r\n"}, 0.25),
        ({"txt": b"1", "json": b'{"reward": 0}'}, 0),
        ({"json": b'{"reward": 1, "style": 0}'}, 1),
        ({"json": b'{"accuracy": 0.5}'}, 0.5),
        ({"json": b'{"a": 1, "b": 0}'}, 0.5),
        ({"json": b"{%s}" % b",".join(b'"%d": 1' % n for n in range(49))}, 1),
    ],
)
def test_reward_files(files, reward):
    result = graded("reward-file", exit_code=1, **files)
    assert result.reward == reward
    assert (result.reason is None) == (reward == 1)


@pytest.mark.parametrize(
    "files",
    [
        *({"txt": text} for text in (b"", b" \n", b"nan", b"inf", b"1e999", b"1\n0", b"\xff")),
        *({"json": text} for text in (b"1", b"{}", b'{"a": NaN}', b'{"a": "1"}', b'{"a": null}')),
        {"json": b'{"a": 1%s}' % (b"0" * 400)},
        {"json": b"[" * 100_000},
        {"json": b"", "txt": b"1"},
    ],
    ids=lambda files: str(files)[:30],
)
def test_an_unusable_reward_is_a_fault(files):
    assert fault("reward-file", **files).startswith(f"reward.{next(iter(files))} ")


def test_a_missing_reward_shows_how_the_tests_ended():
    assert fault("reward-file", "a\nuv: not found\n", 127).endswith(
        "(exit code 127; last line: uv: not found)"
    )


def test_reasons():
    assert graded("reward-file", "ok a\nFAIL b: no\nok c\n", txt=b"0").reason == "FAIL b: no"
    assert graded("reward-file", txt=b"0").reason == "the reward is 0"
    assert graded("exit-code", "a\n\x1b[31mno\x07\n", 3).reason == "exit code 3: no"
    assert graded("exit-code", "FAIL", 0).reward == 1
    many = SUMMARY + "".join(f"FAILED t.py::{name}\n" for name in "abcde")
    assert graded("reward-file", many, txt=b"0").reason == "failed: a, b, c and 2 more"


def run_pytest(folder, source):
    (folder / "test_it.py").write_text(source)
    command = [sys.executable, "-m", "pytest", "-rA", "--color=yes", "test_it.py"]
    environment = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True).stdout.decode()


def test_real_pytest_output(tmp_path):
    source = "def test_good(): pass\ndef test_bad(): assert 1 == 2\n"
    result = graded("pytest", run_pytest(tmp_path, source).replace("\n", "\r\n"))
    assert result.tests == {"test_good": "passed", "test_bad": "failed"}
    assert (result.reward, result.reason) == (0, "failed: test_bad")


def test_broken_collection_is_a_plain_failure(tmp_path):
    result = graded("pytest", run_pytest(tmp_path, "import what_the_agent_should_write\n"))
    assert (result.reward, result.reason) == (0, "failed: test_it.py")


@pytest.mark.parametrize(
    ("lines", "reward"),
    [
        ("PASSED t.py::a\nSKIPPED [1] t.py:3: why\nXFAIL t.py::b", 1),
        ("PASSED t.py::a\nXPASS t.py::b", 0),
        ("PASSED t.py::a\nERROR: later and unrelated", 0),
        ("FAILED t.py::a - why\nPASSED t.py::a", 1),
        ("PASSED t.py::a\nFAILEDX b\nFAILED\n", 1),
    ],
)
def test_pytest_rules(lines, reward):
    assert graded("pytest", "FAILED before::it\n" + SUMMARY.upper() + lines, 1).reward == reward


def test_pytest_without_results_is_a_fault():
    assert "no pytest summary" in fault("pytest", "PASSED t.py::a")
    assert "no test in it" in fault("pytest", SUMMARY + "=== no tests ran ===")


@pytest.mark.parametrize(
    ("grader", "output", "reward"),
    [
        ("swebench", "SWEBench results starts here\nPASSED\nSWEBench results ends here", 1),
        ("swebench", "SWEBench results starts here\nNOT PASSED\nSWEBench results ends here", 0),
        ("sweperf", "SWE-Perf results starts here PASSED SWE-Perf results ends here", 1),
        ("mlebench", "ALL TESTS PASSED\n", 1),
        ("mlebench", "x\nALL TESTS PASSED\n", 0),
        ("swelancer", "SWE Lancer failure, SWE Lancer Success", 1),
        ("swelancer", "user_tool completed; swe lancer failure", 0),
        ("swelancer", "user_tool completed", 1),
        ("swelancer", "", 0),
    ],
)
def test_other_parsers(grader, output, reward):
    assert graded(grader, output).reward == reward


def test_missing_markers_are_a_fault():
    assert "SWEBench results starts here" in fault("swebench", "PASSED")


@pytest.mark.parametrize("unit", ["=", " ", "\n", ":", "= ", "\x1b]", "\x1b[1", "FAILED "])
def test_repetitive_output_is_graded(unit):
    """A scan that is not linear would take hours over this."""
    flood = unit * ((2 << 20) // len(unit))
    assert graded("pytest", f"{flood}\n{SUMMARY}FAILED a\n{flood}").reward == 0
