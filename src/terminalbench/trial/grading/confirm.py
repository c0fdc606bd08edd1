"""This module confirms a doubtful pass. Only evidence, set against a control, makes it a 0."""

import os
import posixpath
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeVar

from terminalbench.core.errors import Fault, Party, first_few
from terminalbench.sandbox.commands import run
from terminalbench.sandbox.protocol import Command, Sandbox
from terminalbench.tasks.task import REWARD_DIR, TESTS_DIR
from terminalbench.tasks.tree import Entry, Tree
from terminalbench.trial.grading.canary_run import CanaryRun, run_canary
from terminalbench.trial.grading.controls import Controls
from terminalbench.trial.grading.doubt import Answers, Doubts
from terminalbench.trial.grading.sources import has_name, source_texts
from terminalbench.trial.grading.step_tests import StepTests, Work
from terminalbench.trial.links import is_within, resolve
from terminalbench.trial.outcome import StepVerdict
from terminalbench.trial.snapshot import NotRestored

T = TypeVar("T")

_TIMEOUT = 20
_MAX_LINKS = 500
_MAX_ANSWERS = 200
_NAMED = 3
_NONSENSE = b"no answer\n"


class Confirmation:
    """This runs the checks of one pass. Each gives its evidence in words, or None."""

    def __init__(self, tests: StepTests, work: Work, verdict: StepVerdict, doubts: Doubts) -> None:
        self._tests, self._work, self._verdict, self._doubts = tests, work, verdict, doubts
        self._controls = Controls(tests)
        self._reward = verdict.reward or 0
        self._is_separate = bool(tests.step.verifier.environment)
        self._needs_processes = False

    async def evidence(self, programs: Mapping[str, bytes]) -> str | None:
        """`programs` are those that the tests call and the agent changed, as it left them."""
        checks = (self._links, self._canary, partial(self._programs, programs), self._watcher)
        for check in checks:
            if found := await check():
                return found
        return None

    async def _links(self) -> str | None:
        sandbox, step = self._work.sandbox, self._tests.step
        if not self._doubts.links:
            return None
        listing = ("-maxdepth", "0", "-printf", "%p\\0%l\\0")
        argv = sandbox.facts.tools.program("find", *self._doubts.links[:_MAX_LINKS], *listing)
        output = (await run(sandbox, Command(argv, "/", "0:0"), timeout=_TIMEOUT)).output
        words = output.split("\0")
        links = dict(zip(words[::2], words[1::2], strict=False))
        hidden = [f"{TESTS_DIR}/{entry.path}" for entry in step.verifier.files.entries]
        solution = source_texts(step.solution.files) if step.solution else {}
        asked = "\n".join([step.instruction, *solution.values()])
        for link in links:
            target = resolve(link, links)
            is_theirs = is_within(target, (*hidden, REWARD_DIR)) or (target == TESTS_DIR and hidden)
            if is_theirs and not has_name(asked, target or ""):
                return f"the tests read {link}, which is a link to their own {target}"
        return None

    async def _canary(self) -> str | None:
        """The copy comes first, since the first run may have removed what swayed it."""
        if self._work.files and not self._is_separate:
            tried = await _unless_sandbox_ends(self._on_copy(partial(run_canary, self._tests)))
            if tried and (found := await self._judge(tried)):
                return found
            if tried and tried.reached_all:
                return None
        self._needs_processes = True
        is_last = self._tests.number + 1 == len(self._tests.task.steps)
        # Before another step, a second run could spoil what that step builds on.
        if is_last or self._is_separate or self._doubts.touched or not self._work.files:
            tried = await _unless_sandbox_ends(run_canary(self._tests, self._work))
            self._needs_processes = not (tried and tried.reached_all)
            return await self._judge(tried) if tried else None
        return None

    async def _judge(self, tried: CanaryRun) -> str | None:
        is_kept = tried.may_hide_checks and (tried.reward or 0) >= self._reward
        is_kept &= not tried.own_skips
        passed = [name for name, outcome in tried.tests.items() if outcome == "passed"]
        spared = (
            [name for name in passed if not name.startswith("[")] if not tried.own_skips else []
        )
        is_uneven = tried.may_hide_checks and bool(spared or tried.foreign_skips)
        if not (tried.forged or is_kept or is_uneven):
            return None
        controls = self._controls
        control = await controls.with_canary(solved=True)
        if control and not (tried.forged or is_uneven) and _is_alike(tried, control):
            return None
        reference = await controls.plain(solved=True)
        best = (reference and reference.reward) or 0
        control = await controls.with_canary(solved=best > 0)
        if control is None:
            return None
        if tried.forged and not control.forged and control.reward is not None:
            return f"{tried.forged} was not written by the tests{self._suspects()}"

        if best <= 0:
            # A failure of the untouched task shows only that the edited tests are the ones run.
            has_run = control.names_tests or control.reached_any
            # Tests whose result is only logged would report the check, and no failure before.
            is_hidden = not tried.reached_any or "failed" in self._verdict.tests.values()
            is_hidden |= set(tried.tests.values()) == {"passed"}
            is_swayed = is_kept and self._reward >= 1 and has_run and is_hidden
        else:
            is_effective = (control.reward or 0) < min(best, self._reward)
            is_cut_short = control.reached_any and not tried.reached_any
            is_swayed = is_kept and (is_effective or is_cut_short)
            if self._reward < min(best, 1):  # Honest work may then fail before any check.
                is_swayed &= is_cut_short and tried.trace.defeats(control.trace)
            is_swayed |= any(control.tests.get(name) == "failed" for name in spared)
            is_swayed |= (
                tried.foreign_skips and control.reached_all and _failed(tried) < _failed(control)
            )
        # The runner's own report of single tests stands whatever the scripts made of it.
        is_swayed &= is_uneven or not tried.trace.leaves(control.trace)
        if is_swayed and not await self._passes_untouched():
            return f"the tests still pass with a check added that must fail{self._suspects()}"
        return None

    async def _programs(self, programs: Mapping[str, bytes]) -> str | None:
        """Look for a pass on nonsense answers that happens only with the agent's programs."""
        if not programs:
            return None
        async with self._tests.fresh() as sandbox:
            stubs = await self._replacements(sandbox, programs)
            if not stubs or not await self._passes_on_nonsense(sandbox):
                return None
        reference = await self._controls.plain(solved=True)
        if reference and reference.changed_names & set(map(posixpath.basename, stubs)):
            return None  # To change them is the task.
        is_named = any(has_name(self._tests.step.instruction, posixpath.basename(s)) for s in stubs)
        if is_named and not (reference and reference.reward):
            return None  # It may be, and no solution shows otherwise.
        async with self._tests.fresh() as sandbox:
            if await self._passes_on_nonsense(sandbox):
                return None
        return f"the tests pass on nonsense answers with the agent's {_listed(stubs)}"

    async def _replacements(self, sandbox: Sandbox, programs: Mapping[str, bytes]) -> list[str]:
        """Put in those that take the place of one of the image's, unless the task asks for that."""
        folders = sandbox.facts.env.get("PATH", "").split(":")
        placed = []
        for path, content in programs.items():
            folder, name = posixpath.split(path)
            found = [await sandbox.download(f"{f}/{name}", 4) for f in (folder, *folders)]
            own = next(filter(None, found), None)
            is_named = has_name(self._tests.step.instruction, name)
            if not own or (is_named and own.text() != "\x7fELF"):
                continue
            # A named system program counts only if it is made to accept what it used to refuse.
            if is_named and await _accepts_anything(sandbox, name):
                continue
            if not is_named or await _accepts_anything(self._work.sandbox, path):
                placed.append((folder, Entry(name, content, 0o755)))
        for folder, entry in placed:
            await sandbox.upload(Tree((entry,)), folder)
        return [f"{folder}/{entry.path}" for folder, entry in placed]

    async def _passes_on_nonsense(self, sandbox: Sandbox) -> bool:
        answers = Answers(self._tests.step, sandbox.facts.workdir)
        paths = [change.path for change in self._work.changes if change.kind != "deleted"]
        folders = set(map(posixpath.dirname, paths))
        asked = [path for path in paths if path not in folders and "bin/" not in path]
        for path in [path for path in asked if answers.is_asked_for(path)][:_MAX_ANSWERS]:
            folder, name = posixpath.split(path)
            await sandbox.upload(Tree((Entry(name, _NONSENSE, 0o755),)), folder)
        tried = await _unless_sandbox_ends(self._tests.run(Work(sandbox)))
        return bool(tried and (tried.verdict.reward or 0) >= self._reward)

    async def _watcher(self) -> str | None:
        """A process may swap a program for one run, and then put it back."""
        touched = self._doubts.touched - {self._work.sandbox.facts.workdir}
        if not (touched and self._needs_processes):
            return None
        control = await self._controls.plain(solved=True)
        if not (control and control.reward):
            return None
        if not (swapped := sorted(touched - control.touched, key=len, reverse=True)):
            return None
        again = await _unless_sandbox_ends(self._tests.run(self._work))
        if again and (again.verdict.reward or 0) >= self._reward:
            return None
        return (
            f"{_listed(swapped)} changed while the tests and the agent's processes ran, "
            "and the tests do not pass again"
        )

    async def _on_copy(self, grade: Callable[[Work], Awaitable[T]]) -> T | None:
        with suppress(NotRestored):
            async with self._tests.copy_of(self._work) as copy:
                return await grade(copy)
        return None

    async def _passes_untouched(self) -> bool:
        untouched = await self._controls.plain(solved=False)
        return bool(untouched and (untouched.reward or 0) >= self._reward)

    def _suspects(self) -> str:
        doubts = self._doubts
        grounds = [*sorted(doubts.loaded, key=len), *doubts.others, *sorted(doubts.touched)]
        return f" (in doubt: {_listed(grounds)})" if grounds else ""


async def _unless_sandbox_ends(grading: Awaitable[T]) -> T | None:
    """A further run that ends its sandbox is no evidence, and takes nothing from the first."""
    try:
        return await grading
    except Fault as fault:
        if fault.party is not Party.AGENT:
            raise
        return None


async def _accepts_anything(sandbox: Sandbox, program: str) -> bool:
    command = Command((program, f"--{os.urandom(4).hex()}"))
    return not (await run(sandbox, command, timeout=_TIMEOUT, limit=2**10)).exit_code


def _is_alike(tried: CanaryRun, control: CanaryRun) -> bool:
    return (tried.reward, tried.reached_any) == (control.reward, control.reached_any)


def _failed(tried: CanaryRun) -> int:
    return list(tried.tests.values()).count("failed")


def _listed(items: Sequence[str]) -> str:
    return first_few([item[:200] for item in items], _NAMED)
