"""The loop: ask the model, type what it says, show it the terminal."""

from contextlib import suppress

from terminalbench.agents.terminus2 import prompts
from terminalbench.agents.terminus2.action import Action, BadReply
from terminalbench.agents.terminus2.conversation import Conversation
from terminalbench.agents.terminus2.json_reply import parse_json
from terminalbench.agents.terminus2.params import Terminus2Params
from terminalbench.agents.terminus2.xml_reply import parse_xml
from terminalbench.models.model import ContextOverflow, Model, Reply
from terminalbench.terminal.terminal import Observation
from terminalbench.trial.outcome import StopReason
from terminalbench.trial.trajectory import ToolCall, bash_command
from terminalbench.trial.trial import Trial

_PARSERS = {"json": parse_json, "xml": parse_xml}


class Terminus2:
    """Holds nothing of any trial, so one instance serves many at once."""

    name = "terminus2"
    version = "1.0"
    """Of the loop's behaviour. The wording has `prompt_digest`."""

    def __init__(self, model: Model, params: Terminus2Params) -> None:
        """Raises `UsageError` for a bad `prompt_template`."""
        self.model = model
        self.params = params
        path = params.prompt_template
        self._template = (
            prompts.read_template(path) if path else prompts.TEMPLATES[params.parser_name]
        )
        self.prompt_digest = prompts.digest(self._template)

    async def run(self, trial: Trial) -> StopReason:
        trajectory = trial.trajectory
        conversation = Conversation(self.model, self.params, self._template, trial)
        screen = self._describe(await trial.step([]), whole_screen=True)
        prompt = prompts.render(self._template, trial.instruction, screen)
        trajectory.add_user(prompt)
        claimed = False

        for _ in range(self.params.max_turns):
            try:
                reply = await conversation.ask(prompt)
            except ContextOverflow as overflow:
                trajectory.add_system(f"The context cannot be made to fit. {overflow}")
                return StopReason.CONTEXT_LIMIT
            action = self._read(reply)
            trajectory.add_agent(
                reply.text, _calls(action), usage=reply.usage, reasoning=reply.reasoning
            )
            if isinstance(action, str):
                prompt = action
                trajectory.observe(prompt)
                continue

            seen = await trial.step(action.keys)
            confirmed = claimed and action.complete
            claimed = action.complete
            prompt = self._describe(seen) if confirmed else self._next_prompt(action, seen)
            trajectory.observe(prompt)
            if confirmed:
                return StopReason.COMPLETED
            if seen.shell_exited:
                return StopReason.SHELL_EXITED
        return StopReason.MAX_TURNS

    def _read(self, reply: Reply) -> Action | str:
        """What to do, or else what to tell the model about its reply."""
        parse = _PARSERS[self.params.parser_name]
        if not reply.truncated:
            try:
                return parse(reply.text)
            except BadReply as bad:
                return prompts.CORRECTION.format(problem=bad)
        # A model that runs on past a whole response has lost nothing. A cut JSON object is not
        # tried, because its missing braces would be supplied.
        if parse is parse_xml and "</response>" in reply.text:
            with suppress(BadReply):
                return parse(reply.text)
        return prompts.CUT_OFF

    def _next_prompt(self, action: Action, seen: Observation) -> str:
        observation = self._describe(seen)
        if action.complete:
            return prompts.CONFIRM.format(observation=observation)
        if action.warnings:
            points = "\n".join(f"- {warning}" for warning in action.warnings)
            return prompts.WARNINGS.format(points=points, observation=observation)
        return observation

    def _describe(self, seen: Observation, *, whole_screen: bool = False) -> str:
        new = "" if whole_screen else (seen.new_output or "").rstrip()
        label, text = (prompts.NEW_OUTPUT, new) if new else (prompts.SCREEN, seen.screen.rstrip())
        return label.format(text=prompts.shorten(text, self.params.max_observation_bytes))


def _calls(action: Action | str) -> list[ToolCall]:
    if isinstance(action, str):
        return []
    calls = [bash_command(keys.text, keys.pause) for keys in action.keys]
    return [*calls, ToolCall("mark_task_complete")] if action.complete else calls
