"""This types what a reply asks for, and keeps the record of it."""

from dataclasses import replace

from terminalbench.agents.inputs.text import described_instruction
from terminalbench.agents.terminus2.text_format import Action, TextFormat
from terminalbench.models.model import Reply
from terminalbench.trial.outcome import StopReason
from terminalbench.trial.trajectory import RecordedCall, bash_command
from terminalbench.trial.trial import Trial


class Turns:
    """This plays the turns of one step of a trial."""

    def __init__(self, trial: Trial, text: TextFormat, *, until_idle: bool) -> None:
        self._trial, self._text, self._until_idle = trial, text, until_idle
        self._claimed = False
        self.instruction = ""
        """The current step's, as the model is given it."""

    async def opening(self) -> str:
        """The first prompt for the trial's current step."""
        self.instruction = await described_instruction(self._trial)
        prompt = self._text.opening(self.instruction, await self._trial.step([]))
        self._trial.trajectory.add_user(prompt)
        return prompt

    async def take(self, reply: Reply) -> tuple[str, StopReason | None]:
        """Record the reply and do what it says. Gives the next prompt, and any reason to stop."""
        trajectory = self._trial.trajectory
        action = self._text.parse(reply.text, truncated=reply.truncated)
        trajectory.add_reply(reply, _calls(action))
        if action.problem:
            trajectory.observe(action.problem)
            return action.problem, None

        keys = [replace(each, until_idle=self._until_idle) for each in action.keys]
        seen = await self._trial.step(keys)
        confirmed = self._claimed and action.complete
        self._claimed = action.complete
        prompt = self._text.describe(seen, None if confirmed else action)
        trajectory.observe(prompt)
        if confirmed:
            return prompt, StopReason.COMPLETED
        return prompt, StopReason.SHELL_EXITED if seen.shell_exited else None


def _calls(action: Action) -> list[RecordedCall]:
    calls = [bash_command(keys.text, keys.pause) for keys in action.keys]
    return [*calls, RecordedCall("mark_task_complete")] if action.complete else calls
