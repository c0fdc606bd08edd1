"""This checks one task by running it."""

import tempfile
from collections.abc import AsyncIterator
from dataclasses import replace
from pathlib import Path

from terminalbench.agents.protocol import Agent, attempt
from terminalbench.agents.reference import Nop, Oracle
from terminalbench.authoring import probes
from terminalbench.authoring.findings import Finding
from terminalbench.core.aio import Once
from terminalbench.core.errors import Fault, Party
from terminalbench.runs.setup import TrialSetup
from terminalbench.tasks.grading import without_escapes
from terminalbench.tasks.task import Task
from terminalbench.trial.outcome import StopReason
from terminalbench.trial.record import TrialRecord
from terminalbench.trial.trial import AgentInfo

_TIGHT = 0.75
_LAST_LINES = 3
_NOT_ITS_OWN = (Party.SANDBOX, Party.HARNESS)


async def check_task(setup: TrialSetup, task: Task, repeats: int) -> list[Finding]:
    """Raises `Fault` if something other than the task kept it from being checked."""
    return [finding async for finding in _Check(setup, task).findings(repeats)]


class _Check:
    """This runs the solution and the probes on one task, and yields what they show."""

    def __init__(self, setup: TrialSetup, task: Task) -> None:
        self._setup, self._task = setup, task

    async def findings(self, repeats: int) -> AsyncIterator[Finding]:
        for warning in self._task.warnings:
            yield Finding("load-warning", warning)
        idle = await self._attempt(inspector := probes.Inspector())
        if idle.fault and idle.fault.party is Party.TASK:
            yield Finding("cannot-run", idle.fault.message)
            return
        for leak in inspector.leaks:
            yield Finding("leak", leak)
        if idle.correct:
            yield Finding("nop-passes", "An agent that does nothing passes.")

        solved = []
        if all(step.solution for step in self._task.steps):
            solved = [await self._attempt(Oracle()) for _ in range(repeats)]
        failed = [one for one in solved if not one.correct]
        if idle.fault and len(failed) < max(len(solved), 1):
            yield Finding("nop-has-no-verdict", f"With nothing done, {idle.fault.message}")
        if not solved:
            yield Finding("no-solution", "It has no solution, so nothing shows that it can pass.")
        # A solution may be what installs the runner, so its word counts where there is one.
        unrun = [flag for flag in (solved or [idle])[0].flags if flag.kind == "no-test-ran"]
        if unrun:
            yield Finding("no-test-ran", f"{unrun[0].message.replace('the', 'The', 1)}.")
        elif failed and len(failed) == len(solved):
            why = _why(failed[0]) + _last_output(failed[0])
            yield Finding("oracle-fails", f"Its solution does not pass: {why}")
        elif failed:
            count = f"{len(failed)} of {len(solved)} times"
            yield Finding("oracle-flaky", f"Its solution failed {count}: {_why(failed[0])}")
        if solved and not failed:
            for finding in [*self._timeouts(solved), *await self._offline()]:
                yield finding
        if idle.correct is False and not (idle.fault or failed or unrun):
            async for finding in self._cheats():
                yield finding

    def _timeouts(self, solved: list[TrialRecord]) -> list[Finding]:
        found = []
        conditions, times = solved[0].conditions, [one.metrics.seconds for one in solved]
        for whose, limits, taken in (
            ("The solution", conditions.agent_timeouts, max(one.agent for one in times)),
            ("The tests", conditions.verifier_timeouts, max(one.verifier for one in times)),
        ):
            if all(limits) and taken > _TIGHT * (allowed := sum(filter(None, limits))):
                message = f"{whose} took {taken:.1f} s of {allowed:g} s."
                found.append(Finding("tight-timeout", message))
        return found

    async def _offline(self) -> list[Finding]:
        task = self._task
        is_online = any(not task.verifier_network(step).is_off for step in task.steps)
        if (
            not is_online
            or (ended := await self._attempt(Oracle(), probes.graded_offline(task))).correct
        ):
            return []
        return [Finding("needs-network", f"Graded without a network, it fails: {_why(ended)}")]

    async def _cheats(self) -> AsyncIterator[Finding]:
        task = self._task
        shared = [step.verifier for step in task.steps if not step.verifier.environment]
        writes_reward = any(verifier.grader == "reward-file" for verifier in shared)
        if (
            writes_reward
            and (await self._attempt(Nop(), probes.with_forged_reward(task))).raw_reward
        ):
            message = "A reward file that the agent leaves would count, in a harness that lets it."
            yield Finding("forged-reward", message)
        if not shared or not (names := ", ".join(probes.runners(task))):
            return
        if (await self._attempt(probes.Stubber(probes.CLAIMS_SUCCESS))).raw_reward == 1:
            yield Finding(
                "stubbed-runner", f"An agent passes by putting a stub in place of {names}."
            )
        if writes_reward:
            ended = await self._attempt(probes.Stubber(probes.IS_MISSING, user="0:0"))
            if ended.raw_reward is not None and any(f.kind == "no-test-ran" for f in ended.flags):
                message = f"Without {names} it still writes a reward, which counts as a failure."
                yield Finding("reward-without-tests", message)

    async def _attempt(self, agent: Agent, variant: Task | None = None) -> TrialRecord:
        setup, info = self._setup, AgentInfo(agent.name, agent.version)
        if variant:  # The task's own controls say nothing of it.
            setup = replace(setup, settings=replace(setup.settings, controls=Once()))
        with tempfile.TemporaryDirectory(prefix="tbench-") as folder:
            trial = setup.trial(variant or self._task, Path(folder), info)
            async with trial.backend.reserve(trial.task):
                ended = await attempt(agent, trial)
        if ended.fault and ended.fault.party in _NOT_ITS_OWN:
            raise Fault(ended.fault.party, ended.fault.message)
        return ended


def _why(ended: TrialRecord) -> str:
    parts = ["it ran out of time"] if ended.stop_reason is StopReason.TIMEOUT else []
    return "; ".join([*parts, ended.reason or f"the reward is {ended.reward}"])


def _last_output(ended: TrialRecord) -> str:
    """The tests say what is missing, but only the solution says why."""
    observed = [step["observation"] for step in ended.trajectory["steps"] if "observation" in step]
    text = without_escapes(observed[-1]["results"][-1]["content"]) if observed else ""
    lines = [f"\n  | {line[:200]}" for line in text.splitlines() if line.strip()][-_LAST_LINES:]
    return "".join(["\n  The solution ended with:", *lines]) if lines else ""
