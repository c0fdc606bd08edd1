"""Deciding whose failure it is when the tests give no verdict, or a 0 without having run."""

from dataclasses import replace

from terminalbench.core.errors import Party
from terminalbench.trial.grading.controls import Control, Controls
from terminalbench.trial.grading.symptoms import Symptoms
from terminalbench.trial.outcome import Blame, StepVerdict


async def blame(
    verdict: StepVerdict, symptoms: Symptoms, controls: Controls, since: float
) -> StepVerdict:
    """`verdict` is no pass. Its tests began at `since`, by `running_time`."""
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
