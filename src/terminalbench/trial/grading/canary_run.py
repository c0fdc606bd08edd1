"""This module runs a step's tests with a canary, and says what that showed."""

import asyncio
import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from terminalbench.tasks.task import Verifier
from terminalbench.tasks.tree import Tree
from terminalbench.tasks.walk import overlay
from terminalbench.trial.grading.canary import Canary, add_canary, is_test_file
from terminalbench.trial.grading.step_tests import (
    MAX_SOURCES,
    StepTests,
    TestRun,
    Work,
    reward_files,
)
from terminalbench.trial.grading.trace import FILE as TRACE
from terminalbench.trial.grading.trace import Trace
from terminalbench.trial.outcome import StepVerdict

_SKIPPED = re.compile(r"skipped|xfailed|SKIP")
_SKIPPED_AT = re.compile(r"\[\d+\] ([^:]+)")  # All that pytest says of which test it was.


@dataclass(frozen=True)
class CanaryRun:
    """This is the result of one run of the tests with a canary."""

    reward: float | None
    tests: Mapping[str, str]
    may_hide_checks: bool
    """There are checks, and the agent's code could have kept them from counting."""
    reached_any: bool
    reached_all: bool
    """Each check was reached, and with no failure before it."""
    names_tests: bool
    """The output names a file that has a check."""
    own_skips: bool
    """The tests can skip themselves, and nothing shows that another's code did that."""
    foreign_skips: bool
    """A test was skipped from a file that is none of the tests'."""
    trace: Trace
    forged: str | None
    """A reward file that the tests' own text did not name."""


async def run_canary(tests: StepTests, work: Work) -> CanaryRun:
    async with tests.sandbox_for(work) as sandbox:
        verifier = tests.step.verifier
        given = await _given_tests(verifier, work)
        verifier = replace(verifier, files=overlay(tests.image_tests, verifier.files))
        canary = await asyncio.to_thread(add_canary, verifier, given)
        if not canary.files and verifier.grader != "reward-file":  # It could show nothing.
            return _observed(canary, TestRun(StepVerdict(None), Tree()))
        if canary.workspace:
            await sandbox.upload(canary.workspace, ".")
        run = await tests.run_in(sandbox, work, canary.verifier, canary.reward_stem)
        return _observed(canary, run)


async def _given_tests(verifier: Verifier, work: Work) -> Tree:
    """The test files that the task put in the working directory, as they are now."""
    workdir = work.sandbox.facts.workdir
    has_own = any(is_test_file(entry.path) for entry in verifier.files.entries)
    if has_own or not work.is_disposable or verifier.environment or workdir == "/":
        return Tree()
    found = await work.sandbox.download(workdir, MAX_SOURCES)
    added = {change.path for change in work.changes if change.kind == "added"}
    return Tree(
        tuple(
            entry
            for entry in (found.files.entries if found else ())
            if is_test_file(entry.path) and posixpath.join(workdir, entry.path) not in added
        )
    )


def _observed(canary: Canary, run: TestRun) -> CanaryRun:
    logs = {e.path: e.content for e in run.files.entries if isinstance(e.content, bytes)}
    texts = (log.decode(errors="replace") for path, log in logs.items() if path != TRACE)
    output = "\n".join([run.verdict.output, *texts])
    own = {*canary.files, *(posixpath.basename(e.path) for e in canary.verifier.files.entries)}
    places = filter(None, map(_SKIPPED_AT.match, run.verdict.tests))
    is_foreign = any(
        posixpath.basename(at[1]) not in own and "pytest/" not in at[1] and "unittest/" not in at[1]
        for at in places
    )
    printed = set(map(int, re.findall(r"(?a)(?<!\d)\d{9,10}(?!\d)", output)))
    reached_any = any({number, number + 1} & printed for number in canary.numbers)
    is_renamed = canary.reward_stem != "reward" and canary.verifier.grader == "reward-file"
    return CanaryRun(
        run.verdict.reward,
        run.verdict.tests,
        may_hide_checks=bool(canary.files) and not (canary.is_outermost and reached_any),
        reached_any=reached_any,
        reached_all=bool(canary.numbers) and printed.issuperset(canary.numbers),
        names_tests=any(posixpath.splitext(name)[0] in output for name in canary.files),
        own_skips=canary.may_skip and not is_foreign and bool(_SKIPPED.search(output)),
        foreign_skips=is_foreign,
        trace=Trace.of(logs.get(TRACE, b""), canary.files),
        forged=min(reward_files(run.files), default=None) if is_renamed else None,
    )
