"""This module lists what a check can find in a task, and what to do about each finding."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple


class _Kind(NamedTuple):
    """A kind of finding has a severity and a fix."""

    breaks: bool
    """Whether scores on the task cannot be believed. Otherwise they are only at risk."""
    fix: str


KINDS = {
    "cannot-load": _Kind(True, "Mend what the message names."),
    "cannot-run": _Kind(True, "Mend what the message names."),
    "oracle-fails": _Kind(True, "Mend the solution or the tests; `tbench shell` can run both."),
    "oracle-flaky": _Kind(True, "Take races, randomness and timing out of the solution and tests."),
    "nop-passes": _Kind(True, "Make the tests fail until the work is done."),
    "nop-has-no-verdict": _Kind(True, "Make the tests give a verdict when nothing was done, too."),
    "no-test-ran": _Kind(True, "Install the test runner in the image."),
    "leak": _Kind(True, "Copy only what the agent needs into the image, or add a .dockerignore."),
    "load-warning": _Kind(False, "Mend what the message names."),
    "no-solution": _Kind(
        False, "Add solution/solve.sh, or solution.sh beside task.yaml. A TaskSpec can have none."
    ),
    "reward-without-tests": _Kind(
        False, "Exit without writing a reward when the runner's exit code is neither 0 nor 1."
    ),
    "forged-reward": _Kind(
        False,
        "Begin the test script with `rm -f /logs/verifier/reward.txt /logs/verifier/reward.json`.",
    ),
    "stubbed-runner": _Kind(
        False, "Use a separate verifier, or an agent user who cannot change what the tests run."
    ),
    "needs-network": _Kind(False, "Install what the tests need in the image."),
    "tight-timeout": _Kind(False, "Raise the limit: on a busy machine, right answers will fail."),
}


@dataclass(frozen=True)
class Finding:
    """A finding is one problem that a check found in a task."""

    kind: str
    message: str

    @property
    def breaks(self) -> bool:
        return KINDS[self.kind].breaks

    @property
    def fix(self) -> str:
        return KINDS[self.kind].fix


STATUSES = ("ok", "warning", "broken", "unchecked")


def summary(task_id: str, findings: Sequence[Finding], fault: str | None = None) -> dict[str, Any]:
    """One task, as `--json` prints it. `fault` is what kept it from being checked."""
    worst = "broken" if any(one.breaks for one in findings) else "warning" if findings else "ok"
    return {
        "task_id": task_id,
        "status": "unchecked" if fault is not None else worst,
        "findings": [{**vars(one), "breaks": one.breaks, "fix": one.fix} for one in findings],
        "fault": fault,
    }
