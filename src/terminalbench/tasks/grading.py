"""This module scores a verifier's output and reward files, by the rule of the task's format."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from terminalbench.core.errors import Fault, Party
from terminalbench.tasks.task import REWARD_DIR, GradingRule

TestOutcome = Literal["passed", "failed"]

_OUTCOMES: dict[str, TestOutcome] = {
    "PASSED": "passed",
    "SKIPPED": "passed",
    "XFAIL": "passed",
    "FAILED": "failed",
    "ERROR": "failed",
    "XPASS": "failed",
}
_MAX_ACCEPTANCE_OUTPUT = 4 << 20
# Each repetition is bounded or possessive and starts at a fixed character, so scans are linear.
_ESCAPES = re.compile(r"\x1b(?:\[[0-?]*+[ -/]*+[@-~]|\][^\x07\x1b\n]*+(?:\x07|\x1b\\)|\(B)")
_SUMMARY = re.compile(r"=\s*+short test summary info\s*+=++", re.IGNORECASE)
_RESULT = re.compile(rf"^[ \t]*+:*+({'|'.join(_OUTCOMES)}):*+[ \t]++\S.*", re.MULTILINE)
_MARKED = {
    "swebench": ("SWEBench", "PASSED"),
    "sweperf": ("SWE-Perf", "PASSED"),
    "mlebench": ("MLEBench", "ALL TESTS PASSED"),
}
_LINE_LIMIT = 200
_TESTS_NAMED = 3


@dataclass(frozen=True)
class Score:
    """A score holds the rewards of one run of the tests."""

    rewards: Mapping[str, float]
    reward: float
    """The one named `reward`, or else the mean of all."""
    tests: Mapping[str, TestOutcome] = field(default_factory=dict)
    """From pytest's short summary, when the output has one."""
    reason: str | None = None
    """One line on why `reward` is below 1."""


def grade(
    grader: GradingRule, *, output: str, exit_code: int, reward_files: Mapping[str, bytes]
) -> Score:
    """`reward_files` holds whichever of reward.json and reward.txt exist.

    Raises a verifier's Fault when nothing was measured, which is not the same as a reward of 0.
    """
    text = without_escapes(output)
    tests = _pytest_results(text)
    if grader == "reward-file":
        rewards = _read_rewards(reward_files, text, exit_code)
        reward = rewards.get("reward", math.fsum(v / len(rewards) for v in rewards.values()))
        if len(set(rewards.values())) == 1:
            reward = next(iter(rewards.values()))  # Exactly: rounding must not turn 1 into less.
        reason = _failures(tests) or _failure_line(text) or f"the reward is {reward:g}"
        return Score(rewards, reward, tests or {}, None if reward >= 1 else reason)
    if grader == "exit-code":
        detail = _failures(tests) or _failure_line(text)
        failure = (
            f"exit code {exit_code}" + (f": {detail}" if detail else "") if exit_code else None
        )
        if len(output.encode(errors="replace")) > _MAX_ACCEPTANCE_OUTPUT:
            failure = f"the acceptance command printed over {_MAX_ACCEPTANCE_OUTPUT >> 20} MiB"
    elif grader == "pytest":
        if not tests:
            lack = "no pytest summary" if tests is None else "a pytest summary with no test in it"
            raise _fault(f"the tests printed {lack}", text, exit_code)
        failure = _failures(tests)
    elif grader == "swelancer":
        failure = _swelancer_failure(text.lower())
    else:
        failure = _marked_failure(grader, text, exit_code)
    reward = 0.0 if failure else 1.0
    return Score({"reward": reward}, reward, tests or {}, failure)


def without_escapes(output: str) -> str:
    return _ESCAPES.sub("", output).replace("\r\n", "\n").replace("\r", "\n")


def _pytest_results(text: str) -> dict[str, TestOutcome] | None:
    words = pytest_summary(text)
    return None if words is None else {name: _OUTCOMES[word] for name, word in words.items()}


def pytest_summary(text: str) -> dict[str, str] | None:
    """Pytest's own word for each test, such as SKIPPED, which the formats count as a pass."""
    if not (summary := _SUMMARY.search(text)):
        return None
    results: dict[str, str] = {}
    for line in _RESULT.finditer(text, summary.end()):
        # A failure's line ends with its message, which is no part of the test's name.
        words = (line[0].rsplit(" - ", 1)[0] if line[0][0] == "F" else line[0]).split(maxsplit=1)
        if len(words) == 2 and (name := words[1].strip().split("::", 1)[-1]):
            results[name] = line[1]
    return results


def _failures(tests: Mapping[str, TestOutcome] | None) -> str | None:
    failed = [name for name, outcome in (tests or {}).items() if outcome == "failed"]
    if not tests or not failed:
        return None
    names = ", ".join(name[:80] for name in failed[:_TESTS_NAMED])
    more = f" and {len(failed) - _TESTS_NAMED} more" if len(failed) > _TESTS_NAMED else ""
    return _one_line(f"failed: {names}") + more


def _marked_failure(grader: GradingRule, text: str, exit_code: int) -> str | None:
    name, success = _MARKED[grader]
    start, end = f"{name} results starts here", f"{name} results ends here"
    if grader != "mlebench" and not (start in text and end in text):
        raise _fault(f"the tests did not print {start!r} and {end!r}", text, exit_code)
    result = text.split(start, 1)[-1].rsplit(end, 1)[0].strip()
    return None if result == success else f"the {name} result is {_one_line(result)!r}"


def _swelancer_failure(text: str) -> str | None:
    if "swe lancer success" in text:
        return None
    if "swe lancer failure" in text:
        return "the tests reported a failure"
    return None if "user_tool" in text and "completed" in text else "the tests reported no success"


def _read_rewards(files: Mapping[str, bytes], text: str, exit_code: int) -> dict[str, float]:
    name = next((name for name in ("reward.json", "reward.txt") if name in files), None)
    if name is None:
        raise _fault(
            f"the tests wrote no reward.txt or reward.json in {REWARD_DIR}", text, exit_code
        )
    content = files[name].decode("utf-8-sig", errors="replace").strip()
    if not content:
        raise _fault(f"{name} is empty", text, exit_code)
    try:
        values = json.loads(content) if name == "reward.json" else {"reward": float(content)}
        rewards = {key: value + 0.0 for key, value in values.items()}
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError):
        rewards = {}
    if not rewards or not all(map(math.isfinite, rewards.values())):
        wanted = "an object of finite numbers" if name == "reward.json" else "one finite number"
        raise Fault(Party.VERIFIER, f"{name} must hold {wanted}, not {_one_line(content)!r}")
    return {key.encode(errors="replace").decode(): value for key, value in rewards.items()}


def _failure_line(text: str) -> str:
    """The first line that a test script marked as a failure, or else its last."""
    marked = re.search(r"^(?:FAIL|not ok)\b.*", text, re.MULTILINE)
    return _one_line(marked[0]) if marked else _last_line(text)


def _last_line(text: str) -> str:
    return _one_line(text.rstrip().rpartition("\n")[2])


def _one_line(text: str) -> str:
    line = "".join(filter(str.isprintable, " ".join(text[: _LINE_LIMIT * 4].split())))
    return line if len(line) <= _LINE_LIMIT else line[: _LINE_LIMIT - 3] + "..."


def _fault(cause: str, text: str, exit_code: int) -> Fault:
    ending = f"last line: {line}" if (line := _last_line(text)) else "no output"
    return Fault(Party.VERIFIER, f"{cause} (exit code {exit_code}; {ending})")
