"""From a sandbox as the agent left it to a verdict, with the blame when there is none."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from terminalbench.errors import Fault, Party
from terminalbench.sandbox.protocol import Backend, Sandbox
from terminalbench.tasks.task import Environment, Step, Task
from terminalbench.trial.artifacts import Collected, collect, keep_artifacts, keep_files
from terminalbench.trial.outcome import Blame, Verdict
from terminalbench.trial.readiness import prepare_step, start_sandbox
from terminalbench.trial.settings import TrialSettings
from terminalbench.trial.verify import TestRun, run_tests


class Grader:
    def __init__(self, task: Task, backend: Backend, settings: TrialSettings) -> None:
        self._task, self._backend, self._settings = task, backend, settings
        self.notes: list[str] = []
        """What could not be collected or kept."""

    async def grade(
        self,
        sandbox: Sandbox,
        step: Step,
        directory: Path,
        *,
        agent_acted: bool,
        shell: Mapping[str, str],
    ) -> Verdict:
        redactor = self._settings.redactor
        collected, problems = await collect(sandbox, step)
        self.notes += problems + keep_artifacts(collected, directory / "artifacts", redactor)
        if step.verifier.environment:
            tested = await self._test_apart(step.verifier.environment, step, collected)
        else:
            tested = await self._test(sandbox, self._task.environment, step, shell)
        self.notes += keep_files(tested.files, directory / "verifier", redactor)

        verdict = tested.verdict
        if (
            tested.silent
            and verdict.fault
            and agent_acted
            and await self._untouched_is_graded(step)
        ):
            message = (
                "The tests give a verdict on the untouched task, but not after the agent's work"
            )
            return replace(verdict, fault=Blame(Party.AGENT, f"{message}: {verdict.fault.message}"))
        return verdict

    async def _untouched_is_graded(self, step: Step) -> bool:
        """A control run tells broken tests from an agent that broke them, without guessing."""
        with suppress(Fault):
            environment = step.verifier.environment or self._task.environment
            return not (await self._test_apart(environment, step, [])).silent
        return False

    async def _test_apart(
        self, environment: Environment, step: Step, collected: list[Collected]
    ) -> TestRun:
        sandbox = await start_sandbox(
            self._backend, environment, None, self._settings.longest(self._task)
        )
        try:
            if not step.verifier.environment:
                await prepare_step(sandbox, step)
            for item in collected:
                await sandbox.upload(item.files, item.folder)
            return await self._test(sandbox, environment, step, {})
        finally:
            await sandbox.close()

    async def _test(
        self, sandbox: Sandbox, environment: Environment, step: Step, shell: Mapping[str, str]
    ) -> TestRun:
        verifier = step.verifier
        await sandbox.set_network(
            environment.network if verifier.network is None else verifier.network
        )
        return await run_tests(sandbox, verifier, self._settings.verifier_seconds(step), shell)
