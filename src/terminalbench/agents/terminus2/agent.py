"""This loop asks the model, types what it says, and shows it the terminal."""

from terminalbench.agents.account import TrialAccount
from terminalbench.agents.inputs.accepts import AS_TEXT
from terminalbench.agents.terminus2 import prompts
from terminalbench.agents.terminus2.conversation import Conversation
from terminalbench.agents.terminus2.params import Terminus2Params
from terminalbench.agents.terminus2.text_format import TextFormat
from terminalbench.agents.terminus2.turns import Turns
from terminalbench.models.client import Model
from terminalbench.models.model import ContextOverflow
from terminalbench.trial.outcome import StopReason
from terminalbench.trial.trial import Trial


class Terminus2:
    """This agent holds nothing of any trial, so one instance serves many at once."""

    name = "terminus2"
    version = "1.0"
    """Of the loop's behaviour. The wording has `prompt_digest`."""
    accepts = AS_TEXT

    def __init__(self, model: Model, params: Terminus2Params) -> None:
        """Raises `UsageError` for a bad `prompt_template`."""
        self.model = model
        self.params = params
        self._text = TextFormat(
            params.parser_name,
            prompt_template=params.prompt_template,
            max_observation_bytes=params.max_observation_bytes,
        )
        self.prompt_digest = prompts.digest(self._text.template)

    async def set_up(self, trial: Trial) -> None:
        """The client loads while the first sandboxes start, and on no agent's clock."""
        await self.model.endpoint()

    async def run(self, trial: Trial) -> StopReason:
        sender = await self.model.sender(account := TrialAccount(trial))
        turns = Turns(trial, self._text, until_idle=self.params.wait == "idle")
        prompt = await turns.opening()
        template = self._text.template
        conversation = Conversation(sender, self.params, template, trial, turns.instruction)
        for _ in range(self.params.max_turns):
            try:
                reply = await conversation.ask(prompt)
            except ContextOverflow as overflow:
                trial.trajectory.add_system(f"The context cannot be made to fit. {overflow}")
                return StopReason.CONTEXT_LIMIT
            if reply.refused:
                return account.end_with_refusal(reply)
            prompt, ending = await turns.take(reply)
            if ending:
                return ending
        return StopReason.MAX_TURNS
