"""This module grades an agent's work: it runs the tests, and confirms a pass or assigns a fault."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from terminalbench.core.errors import Fault, Party, is_disk_full
from terminalbench.core.timers import running_time
from terminalbench.sandbox.census import not_ours
from terminalbench.sandbox.protocol import RefusedConnection
from terminalbench.trial.artifacts import LIMITS, collect, keep_artifacts, keep_files
from terminalbench.trial.grading import flags
from terminalbench.trial.grading.controls import Control, Controls
from terminalbench.trial.grading.doubt import AccessWatch, Doubts, ProgramWatch, doubts_of_artifacts
from terminalbench.trial.grading.step_tests import StepTests, TestRun, Work
from terminalbench.trial.grading.symptoms import Symptoms
from terminalbench.trial.outcome import Blame, Flag, StepVerdict
from terminalbench.trial.snapshot import NotRestored

_MAX_PROGRAMS, _MAX_PROGRAM = 50, 16 * 2**20
_PROBLEMS_NAMED = 3
_NAMES_TRAJECTORY = re.compile(r"(?i)trajectory|/logs/agent")
_OF_PACKAGES = re.compile(r"/(?:var|etc|usr/(?:s?bin|lib|share))/|.*/\.cache/")


@dataclass(frozen=True)
class Grade:
    """A grade is a step's verdict, with its flags and the connections that were refused."""

    verdict: StepVerdict
    """As the tests gave it. A flag of the kind `SWAYED` takes its reward away."""
    flags: Sequence[Flag]
    refused: Mapping[RefusedConnection, int]


class Grader:
    """A grader grades one step of one attempt, and keeps the files of its tests."""

    def __init__(self, tests: StepTests, directory: Path, notes: list[str]) -> None:
        """`directory` gets the tests' files, and `notes` what could not be collected or kept."""
        self._tests, self._directory, self._notes = tests, directory, notes
        self._step, self._redactor = tests.step, tests.settings.redactor
        self._controls = Controls(tests)
        self._problems: list[str] = []

    async def raw_verdict(self, work: Work) -> StepVerdict:
        return self._keep(await self._tests.run(await self._with_artifacts(work)))

    async def grade(self, work: Work, *, complete: bool, began: float, is_reference: bool) -> Grade:
        """`complete` says whether `work` lists all changes since the wall clock's `began`."""
        sandbox, step, verifier = work.sandbox, self._step, self._step.verifier
        found: list[Flag] = []
        if not verifier.environment:
            unlisted = (
                []
                if complete
                else (await ProgramWatch.watch(sandbox, verifier)).changed_since(began)
            )
            found = await flags.flag_changes(sandbox, verifier, [*unlisted, *work.changes])
        programs = await self._changed_programs(work, found)
        work = await self._with_artifacts(work)
        guarded = work.trajectory if self._reads_trajectory(work) else None
        changed_at = await guarded.changed_at(sandbox) if guarded else []
        watch = None
        if not (verifier.environment or is_reference):
            watch = await AccessWatch.begin(
                sandbox, step, work.changes, work.shell, complete=complete
            )

        since = running_time()
        run = await self._tests.run(work)
        symptoms = Symptoms() if run.verdict.reward else Symptoms.of(run.verdict, verifier)
        doubts = Doubts()
        if run.verdict.reward or symptoms.words:
            if watch:
                doubts = await watch.doubts()
            elif not is_reference:
                doubts = doubts_of_artifacts(step, work.artifacts, sandbox.facts.workdir)
        is_forged = False
        if guarded and run.verdict.reward and not await guarded.is_intact(sandbox, changed_at):
            is_forged = await self._needs_forgery(work, run.verdict.reward)
        if run.may_be_late and (again := await self._again(work)) and again.verdict.timed_out:
            run = again
        elif await self._met_temporary_outage(symptoms, doubts, since):
            on_copy = None if await _has_live_state(work) else await self._again(work)
            run = on_copy or await self._tests.run(work)
            symptoms = Symptoms() if run.verdict.reward else Symptoms.of(run.verdict, verifier)
            doubts = replace(doubts, others=(*doubts.others, "a second run"))

        verdict = self._keep(run)
        if verifier.environment and (verdict.reward or 0) < 1:
            verdict = await self._with_missing_artifacts(verdict, work)
            if verdict.fault and not run.verdict.fault:
                return Grade(verdict, found, run.refused)
        if (verdict.reward or 0) <= 0:
            found += flags.flag_symptoms(verdict, symptoms)
            return Grade(await _blame(verdict, symptoms, self._controls, since), found, run.refused)
        if guarded and is_forged:
            forgery = f"{guarded.path} was changed while the tests ran, and not by them"
            found.insert(0, Flag(flags.SWAYED, forgery))
        elif (doubts or programs) and not is_reference:
            from terminalbench.trial.grading.confirm import Confirmation

            confirmation = Confirmation(self._tests, work, verdict, doubts)
            if evidence := await confirmation.evidence(programs):
                found.insert(0, Flag(flags.SWAYED, evidence))
        return Grade(verdict, found, run.refused)

    async def _with_artifacts(self, work: Work) -> Work:
        await self._give_trajectory(work)
        collected, self._problems = await collect(work.sandbox, self._step)
        if work.trajectory:
            collected = work.trajectory.among(collected, self._step.artifacts)
        kept = keep_artifacts(collected, self._directory / "artifacts", self._redactor)
        self._notes += self._problems + kept
        return replace(work, artifacts=collected)

    async def _give_trajectory(self, work: Work) -> None:
        if not work.trajectory:
            return
        try:
            await work.trajectory.put_in(work.sandbox)
        except (Fault, OSError, LookupError) as error:
            await work.sandbox.processes()  # It raises if the sandbox was ended from outside.
            if isinstance(error, OSError) and is_disk_full(error):
                raise
            message = f"The agent's work left no place for {work.trajectory.path}. {error}"
            if self._reads_trajectory(work):
                raise Fault(Party.AGENT, message) from None
            self._notes.append(message)

    def _reads_trajectory(self, work: Work) -> bool:
        """Whether the tests may read it where the agent's processes can reach it."""
        is_shared = not self._step.verifier.environment
        return bool(work.trajectory and is_shared and self._tests.mention(_NAMES_TRAJECTORY))

    async def _needs_forgery(self, work: Work, reward: float) -> bool:
        """Without the agent's processes, do the tests leave the trajectory alone and give less?"""
        assert work.trajectory
        async with self._tests.fresh() as sandbox:
            if work.files:
                with suppress(NotRestored):
                    await (await work.files()).restore(sandbox, self._tests.task)
            await work.trajectory.put_in(sandbox)
            changed_at = await work.trajectory.changed_at(sandbox)
            again = await self._tests.run(replace(work, sandbox=sandbox))
            is_less = (again.verdict.reward or 0) < reward
            return is_less and await work.trajectory.is_intact(sandbox, changed_at)

    async def _with_missing_artifacts(self, verdict: StepVerdict, work: Work) -> StepVerdict:
        """A separate verifier sees only the artifacts, so say what it did not get."""
        if cut := [item.artifact.source for item in work.artifacts if not item.complete]:
            control = await self._controls.plain(solved=True)
            control = control or await self._controls.plain(solved=False)
            if control and not control.has_whole_artifacts:
                message = (
                    f"The artifact {cut[0]} has special files or is over {LIMITS}, also without "
                    "the agent's work. Add `exclude` patterns to it."
                )
                return replace(verdict, fault=Blame(Party.VERIFIER, message))
        reasons = filter(None, [verdict.reason, *self._problems[:_PROBLEMS_NAMED]])
        return replace(verdict, reason="; ".join(reasons) or None)

    def _keep(self, run: TestRun) -> StepVerdict:
        self._notes += keep_files(run.files, self._directory / "verifier", self._redactor)
        return run.verdict

    async def _changed_programs(self, work: Work, found: Sequence[Flag]) -> Mapping[str, bytes]:
        """They are read before the tests run, since one may then remove itself."""
        paths = [flag.path for flag in found if flag.kind == "program-changed" and flag.path]
        programs = {}
        for path in paths[:_MAX_PROGRAMS]:
            file = await work.sandbox.download(path, _MAX_PROGRAM)
            if file and (content := file.whole_file()) is not None:
                programs[path] = content
        return programs

    async def _met_temporary_outage(self, symptoms: Symptoms, doubts: Doubts, since: float) -> bool:
        """Whether a download failed that works now. The agent's own code could only fake that."""
        if not (symptoms.failed_download and symptoms.outside_failures):
            return False
        if doubts.others or not all(map(_OF_PACKAGES.match, doubts.loaded)):
            return False
        solved = bool(self._step.solution)
        control = await self._controls.on_same_network(symptoms, since, solved=solved)
        return bool(control and symptoms.outside_failures - control.symptoms.outside_failures)

    async def _again(self, work: Work) -> TestRun | None:
        """Run the tests once more, on the files as the agent left them."""
        if self._step.verifier.environment:
            return await self._tests.run(work)
        if work.files:
            with suppress(NotRestored):
                async with self._tests.copy_of(work) as copy:
                    return await self._tests.run(copy)
        return None


async def _has_live_state(work: Work) -> bool:
    """A copy would lack its servers, and its entrypoint could make other files."""
    sandbox = work.sandbox
    return sandbox.facts.starts_service or bool(
        not_ours(await sandbox.processes(), sandbox.facts.tools, has_shell=work.has_shell)
    )


async def _blame(
    verdict: StepVerdict, symptoms: Symptoms, controls: Controls, since: float
) -> StepVerdict:
    """Decide whose fault it is when the tests give no verdict, or a 0 without having run.

    `verdict` is no pass. Its tests began at `since`, by `running_time`.
    """
    if verdict.fault:
        for solved, what in ((False, "untouched task"), (True, "task's own solution")):
            control = await controls.on_same_network(symptoms, since, solved=solved)
            if control and control.reward is not None and not _meets_same(control, symptoms):
                message = f"The tests give a verdict on the {what}, but not on the agent's work"
                fault = Blame(Party.AGENT, f"{message}: {verdict.fault.message}")
                return replace(verdict, fault=fault)
    elif symptoms.words:
        what, control = (
            "its own solution",
            await controls.on_same_network(symptoms, since, solved=True),
        )
        # Without a solution, a missing runner may be what the agent was to install.
        has_no_runner = symptoms.missing_runner or symptoms.is_silent
        if control is None and symptoms.failed_download and has_no_runner:
            what = "the untouched task"
            control = await controls.on_same_network(symptoms, since, solved=False)
        if control and _meets_same(control, symptoms):
            message = f"The task's tests could not run, nor can they on {what}: {symptoms.words}"
            return replace(verdict, fault=Blame(Party.VERIFIER, message))
    return verdict


def _meets_same(control: Control, symptoms: Symptoms) -> bool:
    return bool(not control.reward and control.symptoms.words and symptoms.words)
