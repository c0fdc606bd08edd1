"""This words what the model is told, and reads what it replies. It touches no terminal."""

import os
from contextlib import suppress

from terminalbench.agents.params import parse
from terminalbench.agents.terminus2 import prompts
from terminalbench.agents.terminus2.action import Action, BadReply
from terminalbench.agents.terminus2.json_reply import parse_json
from terminalbench.agents.terminus2.params import Terminus2Params
from terminalbench.agents.terminus2.xml_reply import parse_xml
from terminalbench.trial.terminal.terminal import Observation

__all__ = ["Action", "TextFormat"]

_PARSERS = {"json": parse_json, "xml": parse_xml}


class TextFormat:
    """These are terminus2's prompts and its parser. The arguments are its parameters."""

    def __init__(
        self,
        parser_name: str = "json",
        *,
        prompt_template: str | os.PathLike[str] | None = None,
        max_observation_bytes: int = 10_000,
    ) -> None:
        given = {
            "parser_name": parser_name,
            "prompt_template": prompt_template,
            "max_observation_bytes": max_observation_bytes,
        }
        params = parse(Terminus2Params, given, "terminus2", "The text format")
        path = params.prompt_template
        self.template = prompts.read_template(path) if path else prompts.TEMPLATES[parser_name]
        self._parse, self._limit = _PARSERS[parser_name], params.max_observation_bytes

    def opening(self, instruction: str, observation: Observation) -> str:
        """The first prompt: the reply format, the task and the screen."""
        screen = self._labelled(prompts.SCREEN, observation.screen)
        return prompts.render(self.template, instruction, screen)

    def parse(self, reply: str, *, truncated: bool = False) -> Action:
        """Read the action that a reply asks for. An unreadable reply gives one with a `problem`."""
        if not truncated:
            try:
                return self._parse(reply)
            except BadReply as bad:
                return Action(problem=prompts.CORRECTION.format(problem=bad))
        # A model that runs on past a whole response has lost nothing. A cut JSON object is not
        # tried, because its missing braces would be supplied.
        if self._parse is parse_xml and "</response>" in reply:
            with suppress(BadReply):
                return self._parse(reply)
        return Action(problem=prompts.CUT_OFF)

    def describe(self, observation: Observation, action: Action | None = None) -> str:
        """The new output, or else the screen, with what the model should hear of its `action`."""
        if action and action.problem:
            return action.problem
        if (observation.new_output or "").rstrip():
            text = self._labelled(prompts.NEW_OUTPUT, observation.new_output or "")
        else:
            text = self._labelled(prompts.SCREEN, observation.screen)
        if action and action.complete:
            return prompts.CONFIRM.format(observation=text)
        if action and action.warnings:
            points = "\n".join(f"- {warning}" for warning in action.warnings)
            return prompts.WARNINGS.format(points=points, observation=text)
        return text

    def _labelled(self, label: str, text: str) -> str:
        return label.format(text=prompts.shorten(text.rstrip(), self._limit))
