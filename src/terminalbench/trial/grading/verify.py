"""Running a step's tests once, out of the agent's reach, and reading their verdict."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from terminalbench.core.errors import Fault
from terminalbench.core.timers import running_time, suspensions_since
from terminalbench.sandbox.clock import Clock
from terminalbench.sandbox.commands import BoundedOutput, complete
from terminalbench.sandbox.protocol import Command, RefusedConnection, Sandbox
from terminalbench.tasks.grading import grade
from terminalbench.tasks.task import Verifier
from terminalbench.tasks.tree import Tree
from terminalbench.trial.grading.cpu_queue import CpuQueue
from terminalbench.trial.outcome import Blame, StepVerdict

MAX_VERIFIER_FILES = 16 * 2**20

_TERMINAL = {"TERM": "xterm-256color", "COLUMNS": "160", "LINES": "40"}
# With these, the agent's shell would choose code for the tests' shell to run.
_NOT_INHERITED = ("BASH_ENV", "ENV", "BASHOPTS", "SHELLOPTS", "PS4")


@dataclass(frozen=True)
class TestRun:
    verdict: StepVerdict
    files: Tree
    """What the tests left beside their reward."""
    may_be_late: bool = False
    """Their time ran out while the harness was suspended, so nothing shows that they kept to it."""
    refused: Mapping[RefusedConnection, int] = field(default_factory=dict)
    """By the network policy of a separate verifier."""


async def run_tests(
    sandbox: Sandbox,
    verifier: Verifier,
    timeout: float | None,
    shell: Mapping[str, str],
    queue: CpuQueue,
    reward_stem: str = "reward",
) -> TestRun:
    """`shell` has the variables of the agent's shell, for tests that are to run in it."""
    output, command = BoundedOutput(), _command(sandbox, verifier, shell)
    async with queue.turn(sandbox.facts) as report_demand:
        began, wall = running_time(), time.monotonic()
        process = await sandbox.spawn_sealed(command, verifier.files, output)
        result = await complete(process, output, clock := Clock(sandbox, timeout, report_demand))
    is_over = timeout and time.monotonic() - wall - clock.waited > timeout
    may_be_late = bool(is_over and suspensions_since(began))
    if result.timed_out:
        # A failure and not a fault: otherwise an answer that hangs would leave the denominator.
        reason = f"the tests did not end within {timeout:g} s"
        verdict = StepVerdict(0.0, {"reward": 0.0}, reason, timed_out=True, output=result.output)
        return TestRun(verdict, Tree())

    files = await process.rewards(MAX_VERIFIER_FILES)
    rewards = reward_files(files, reward_stem) or reward_files(files)
    code, text = result.exit_code, result.output
    try:
        graded = grade(verifier.grader, output=text, exit_code=code, reward_files=rewards)
    except Fault as fault:
        blame = Blame(fault.party, fault.message)
        return TestRun(StepVerdict(None, exit_code=code, output=text, fault=blame), files)
    said = StepVerdict(graded.reward, dict(graded.rewards), graded.reason, dict(graded.tests), code)
    return TestRun(replace(said, output=text), files, may_be_late)


def reward_files(files: Tree, stem: str = "reward") -> dict[str, bytes]:
    """Those that are called `stem`, under their usual names."""
    return {
        entry.path.replace(stem, "reward"): entry.content
        for entry in files.entries
        if entry.path in (f"{stem}.json", f"{stem}.txt") and isinstance(entry.content, bytes)
    }


def _command(sandbox: Sandbox, verifier: Verifier, shell: Mapping[str, str]) -> Command:
    if verifier.shell == "none":
        return Command(verifier.argv, user=verifier.user, env=verifier.env)
    if verifier.shell == "agent" and shell:
        env = {name: value for name, value in shell.items() if name not in _NOT_INHERITED}
        return Command(verifier.argv, shell.get("PWD"), verifier.user, _TERMINAL | env)
    argv = sandbox.facts.tools.script("login", *verifier.argv)
    return Command(argv, user=verifier.user, env={**_TERMINAL, **verifier.env})
