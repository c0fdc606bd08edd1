"""This keeps the messages of one step within the model's context, by summarising."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from terminalbench.agents.replay.trial import ReplayedTrial
from terminalbench.agents.terminus2 import prompts
from terminalbench.agents.terminus2.params import Terminus2Params
from terminalbench.models.model import ContextOverflow, Message, Prompt, Reply
from terminalbench.trial.trial import Trial

if TYPE_CHECKING:
    from terminalbench.models.sender import Sender

_CHARACTERS_PER_TOKEN = 3
"""For text that no server has counted yet. Terminal output is denser than prose."""
_ROOM_FOR_SUMMARY = 4000 * _CHARACTERS_PER_TOKEN
_TAIL_CHARACTERS = 1000

_Remedy = Callable[[], Awaitable[list[Message]]]
"""Makes shorter messages to send in place of those that do not fit."""


class Conversation:
    """This is the history of one step, as the model is sent it."""

    def __init__(
        self,
        sender: "Sender",
        params: Terminus2Params,
        template: str,
        trial: Trial,
        instruction: str,
    ) -> None:
        self._sender = sender
        self._params = params
        self._template = template
        self._trial = trial
        self._instruction = instruction
        self._history: list[Message] = []
        self._opening = ""
        self._tokens = 0
        """The history's size, as the server last counted it."""

    async def ask(self, prompt: str) -> Reply:
        """The model's next turn, which the caller must charge. Raises `ContextOverflow`."""
        self._opening = self._opening or prompt
        if isinstance(self._trial, ReplayedTrial) and (
            stored := await self._replay(self._trial, prompt)
        ):
            return stored
        nearly_full = self._is_nearly_full(prompt)
        if not nearly_full:
            try:
                return await self._take_turn([*self._history, Message("user", prompt)])
            except ContextOverflow:
                if not self._params.enable_summarize:
                    raise
        *remedies, last_resort = self._remedies(prompt, nearly_full)
        for remedy in remedies:
            try:
                return await self._take_turn(await remedy())
            except ContextOverflow:
                continue
        return await self._take_turn(await last_resort())

    async def _replay(self, trial: ReplayedTrial, prompt: str) -> Reply | None:
        """The context is summarised where it was, whatever room the live model has."""
        from terminalbench.models.request import Request

        messages = [*self._history, Message("user", prompt)]
        if (reply := await trial.stored_reply(Request(Prompt(messages)))) is None:
            return None
        if (summary := trial.replayer.summary) and summary.messages:
            await self._screen()  # The next output is counted from this look.
            messages = self._record(summary.description, summary.messages)
        return self._remember(messages, reply)

    async def _take_turn(self, messages: list[Message]) -> Reply:
        return self._remember(messages, await self._sender.complete(messages))

    def _remember(self, messages: list[Message], reply: Reply) -> Reply:
        # Providers refuse to take back reasoning that led to no answer.
        answered = reply.text.strip() and not reply.truncated
        thinks = self._params.interleaved_thinking and answered
        said = reply.message if thinks else Message("assistant", _never_empty(reply.text))
        self._history = [*messages, said]
        self._tokens = reply.usage.prompt_tokens + reply.usage.completion_tokens
        return reply

    def _is_nearly_full(self, prompt: str) -> bool:
        params = self._params
        limit = (
            params.context_limit
            or self._sender.endpoint.context_limit
            or params.fallback_context_limit
        )
        wanted = params.proactive_summarization_threshold
        if not (params.enable_summarize and limit and wanted and len(self._history) > 2):
            return False
        free = limit - self._tokens - len(prompt) // _CHARACTERS_PER_TOKEN
        # In a small context the full threshold would call for a summary on every turn.
        return free < min(wanted, limit // 4)

    def _remedies(self, prompt: str, history_fits: bool) -> list[_Remedy]:
        """From the one that keeps most to the one that keeps nothing."""
        remedies: list[_Remedy] = []
        if history_fits:
            remedies.append(partial(self._hand_over, self._history, prompt))
        if len(self._history) > 2:
            remedies.append(partial(self._hand_over, _with_room(self._history), prompt))
        if self._history:
            remedies.append(partial(self._restart_with_note, prompt))
        return [*remedies, self._restart]

    async def _hand_over(self, history: list[Message], latest: str) -> list[Message]:
        """The model summarises for a colleague, asks as that colleague, then answers."""
        request = Message("user", prompts.SUMMARISE)
        summary = await self._aside([*history, request])
        screen = prompts.shorten(await self._screen(), self._params.max_observation_bytes)
        briefing = prompts.ASK.format(
            instruction=self._instruction,
            summary=summary,
            screen=prompts.SCREEN.format(text=screen),
        )
        questions = await self._aside([Message("user", briefing)])
        relayed = Message("user", prompts.ANSWER.format(questions=questions))
        answers = await self._aside([*history, request, Message("assistant", summary), relayed])
        take_over = prompts.TAKE_OVER.format(answers=answers, latest=latest)
        messages = [
            # One message, because many chat templates refuse two in a row from the user.
            Message("user", f"{self._opening}\n\n{briefing}"),
            Message("assistant", questions),
            Message("user", take_over),
        ]
        return self._record(f"The context was summarised.\n\n{briefing}\n\n{questions}", messages)

    async def _restart_with_note(self, latest: str) -> list[Message]:
        ends = (text[-_TAIL_CHARACTERS:] for text in (self._history[-1].text, latest))
        request = prompts.NOTE.format(instruction=self._instruction, record="\n".join(ends))
        note = await self._aside([Message("user", request)])
        return await self._restart(note[:_TAIL_CHARACTERS])

    async def _restart(self, note: str = "") -> list[Message]:
        state = prompts.SCREEN.format(text=(await self._screen())[-_TAIL_CHARACTERS:])
        if self._history:
            state = prompts.RESTART.format(note=note, screen=state)
        opening = prompts.render(self._template, self._instruction, state)
        what_happened = "The context was full, so the conversation starts again."
        return self._record(what_happened, [Message("user", opening)])

    async def _aside(self, messages: Sequence[Message]) -> str:
        """A call that costs tokens but is not a turn."""
        reply = await self._sender.complete(messages)
        self._trial.trajectory.charge(reply.usage)
        return _never_empty("" if reply.refused else reply.text)

    async def _screen(self) -> str:
        return (await self._trial.step([])).screen.rstrip()

    def _record(self, what_happened: str, messages: list[Message]) -> list[Message]:
        """The new context is kept whole, so that it can be exported as the model saw it."""
        context = [{"role": message.role, "content": message.text} for message in messages[:-1]]
        self._trial.trajectory.add_system(what_happened, {"context": context})
        self._trial.trajectory.add_user(messages[-1].text)
        return messages


def _with_room(history: list[Message]) -> list[Message]:
    """The history without its newest exchanges, so that a summary of it fits."""
    wanted = min(_ROOM_FOR_SUMMARY, sum(len(message.text) for message in history) // 4)
    kept, freed = list(history), 0
    while freed < wanted and len(kept) > 2:
        freed += len(kept.pop().text) + len(kept.pop().text)
    return kept


def _never_empty(text: str) -> str:
    """Providers refuse a history that has an empty message in it."""
    return text if text.strip() else prompts.EMPTY_REPLY
