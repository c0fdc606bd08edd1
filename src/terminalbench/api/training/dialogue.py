"""A dialogue plays an episode in text, with terminus2's prompts, for a model of the trainer's."""

import copy
import math
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Self

from terminalbench.agents.terminus2.prompts import EMPTY_REPLY
from terminalbench.agents.terminus2.text_format import Action, TextFormat
from terminalbench.api.training.episode import Episode, Observation
from terminalbench.core.aio import uninterrupted
from terminalbench.core.errors import UsageError
from terminalbench.models.wire.chat import split_thoughts


class Dialogue:
    """This turns each reply into keystrokes, and what the terminal shows into the next prompt.

    The caller asks the model, and finishes the episode.
    """

    def __init__(
        self,
        episode: Episode,
        text_format: TextFormat | None = None,
        *,
        until_idle: bool = False,
        max_wait: float = math.inf,
    ) -> None:
        """With `until_idle`, the shell's prompt ends a wait. `max_wait` limits those of a turn."""
        self.episode = episode
        self.done = episode.done
        """The model has confirmed that it has finished, or the episode is over."""
        self._text = text_format or TextFormat()
        self._until_idle, self._max_wait = until_idle, max_wait
        self._claimed = False
        self._unseen = ""
        """What was printed by the time of a reply that could not be read."""
        self.messages = [{"role": "user", "content": self._opening()}]
        """The conversation so far, in the form of Chat Completions."""

    @property
    def prompt(self) -> str:
        """This is the message that the model is to answer next."""
        return self.messages[-1]["content"]

    async def take(self, reply: str, *, truncated: bool = False) -> None:
        """Do what the reply says. It is `truncated` if the model reached its output limit."""
        if self.done:
            raise UsageError(
                f"This dialogue of {self.episode.task_id} is done. Finish its episode."
            )
        action = self._text.parse(split_thoughts(reply)[1], truncated=truncated)
        seen = await self._type(action, reply)
        confirmed = self._claimed and action.complete
        if not action.problem:
            self._claimed = action.complete
        prompt = self._text.describe(seen, None if confirmed else action)
        if confirmed or self.episode.done:
            # Tests that were broken off would leave the step with no verdict.
            if self.episode.steps_left and await uninterrupted(self.episode.advance()):
                self._claimed, self._unseen, prompt = False, "", self._opening()
            else:
                self.done = True
        self.messages += [
            # Servers refuse a history that has an empty message in it.
            {"role": "assistant", "content": reply if reply.strip() else EMPTY_REPLY},
            {"role": "user", "content": prompt},
        ]

    async def fork(self) -> Self:
        """The same conversation, on a fork of the episode."""
        other = copy.copy(self)
        other.messages = copy.deepcopy(self.messages)
        other.episode = await self.episode.fork()
        return other

    def _opening(self) -> str:
        return self._text.opening(self.episode.instruction, self.episode.observation)

    async def _type(self, action: Action, reply: str) -> Observation:
        waits = [keys.pause for keys in action.keys]
        if sum(waits) > self._max_wait:
            ends = (min(end, self._max_wait) for end in accumulate(waits, initial=0.0))
            waits = [end - start for start, end in pairwise(ends)]
        texts = [keys.text for keys in action.keys]
        seen = await self.episode.step(
            texts, wait=waits, message=reply, until_idle=self._until_idle
        )
        output = "\n".join(filter(None, (self._unseen, seen.new_output)))
        self._unseen = output if action.problem else ""
        return replace(seen, new_output=output)
