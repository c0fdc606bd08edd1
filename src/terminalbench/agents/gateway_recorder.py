"""This applies a trial's limits to the gateway, and makes a trajectory of what crosses it.

A request continues the reply that its history ends with. So the requests of an agent form trees,
and each path through one is a conversation: the main one, a sub-agent's or a side call.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Self

from terminalbench.agents.account import CUT_OFF, TrialAccount
from terminalbench.models.failures import Cause, Failure
from terminalbench.models.model import Message, Prompt, Reply, Tool, ToolCall
from terminalbench.trial.outcome import BudgetSpent, StopReason
from terminalbench.trial.trajectory import recorded_calls
from terminalbench.trial.trial import Trial

if TYPE_CHECKING:
    from terminalbench.models.gateway.server import Recorder

MAX_RECORDED_CHARACTERS = 32 * 2**20
"""Of the messages and tools that an agent sends in one step of a task."""
MAX_RECORDED_MESSAGES = 20_000


@dataclass(eq=False)
class _Exchange:
    """This is a request, and its reply once there is one."""

    parent: "_Exchange | None"
    number: int
    history: int
    """A hash of the request's messages, but for the model's own."""
    opening: int
    """A hash of its tools and its first message from the user."""
    tools: Sequence[Tool]
    has_instruction: bool
    steps: list[int] = field(default_factory=list)
    reply_step: int = 0
    awaiting: dict[str, int] = field(default_factory=dict)
    """For each call that has no result yet, its step."""
    heir: "_Exchange | None" = None
    """The continuation that leads furthest."""
    length: int = 0
    """The replies from here to the end of that."""


class GatewayRecorder(TrialAccount):
    """This records within a `with`, since only the end shows which conversation is the main one."""

    def __init__(self, trial: Trial, max_turns: int | None, other_model: str | None = None) -> None:
        """`other_model` names one beside the run's, whose conversations are never the main one."""
        super().__init__(trial)
        self._other_model = other_model
        self._instruction = trial.instruction.strip()
        self._has_history = bool(trial.current.history)
        self._is_first = not trial.trajectory.turns
        self._last_turn = max_turns and trial.trajectory.turns + max_turns
        self._exchanges: list[_Exchange] = []
        self._unanswered: dict[tuple[_Exchange | None, int], _Exchange] = {}
        self._answered: dict[object, _Exchange] = {}
        self._tools: list[Sequence[Tool]] = []
        self._room, self._messages = MAX_RECORDED_CHARACTERS, 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        conversations = [*self._conversations()]
        main = None if self._other_model else max(conversations, key=_rank_as_main, default=None)
        for conversation in conversations:
            first, tools = conversation[0], conversation[-1].tools
            steps = [step for exchange in conversation for step in exchange.steps]
            if conversation is main:
                self._trajectory.declare_tools(tools)
                if steps and not self._is_first:
                    self._trajectory.mark_new_context(steps[0])
            elif steps:
                follows = first.parent.reply_step if first.parent else None
                self._trajectory.set_aside(steps, tools, follows)

    def admit(self, turns_under_way: int) -> None:
        self._trial.check_budget()
        if self._last_turn and self._trajectory.turns + turns_under_way >= self._last_turn:
            raise BudgetSpent(StopReason.MAX_TURNS)

    def excuse(self, since: float, failure: str | None = None, wait: float = 0) -> None:
        """A program may have other work in hand, which a failing request must not buy time for."""
        self._trial.excuse(since, failure, wait, pauses=True)

    def end_for_refusals(self) -> None:
        raise BudgetSpent(StopReason.REFUSED)

    def ending_for(self, latest: Failure | None, *, has_failed: bool) -> StopReason | None:
        """Why the agent stopped, if that was for how its latest request was answered."""
        if latest and latest.cause is Cause.REFUSAL:
            return StopReason.REFUSED
        is_full = latest and latest.cause is Cause.OVERFLOW
        return StopReason.CONTEXT_LIMIT if is_full and has_failed else None

    def asked(self, prompt: Prompt) -> "Recorder":
        """Each request repeats the history, so only what is new is recorded."""
        messages = prompt.messages
        replies = [n for n, message in enumerate(messages) if message.role == "assistant"]
        known = replies[-1] + 1 if replies else 0
        first_words = next((m.text for m in messages if m.role == "user"), "")
        opening = hash((first_words, *(tool.name for tool in prompt.tools)))
        parent = self._parent(prompt, messages[:known], opening)
        key = (parent, _history(messages))
        exchange = self._unanswered.pop(key, None)  # Then this is another try.
        if exchange is None:
            # After a task's history, the instruction is not among the first messages.
            early = messages[: replies[0]] if replies and not self._has_history else messages
            has_instruction = any(self._instruction in m.text for m in early)
            tools = self._kept(prompt.tools)
            exchange = _Exchange(
                parent, len(self._exchanges), key[1], opening, tools, has_instruction
            )
            if len(self._exchanges) < MAX_RECORDED_MESSAGES:
                self._exchanges.append(exchange)
                self._record(exchange, messages[known:] if parent else messages)
        return partial(self._answer, exchange)

    def _parent(self, prompt: Prompt, known: Sequence[Message], opening: int) -> _Exchange | None:
        if prompt.follows or not known:
            return self._answered.get(prompt.follows)
        history, reply = _history(known), _identity(known[-1].text, known[-1].calls)
        # An agent may have reworded the reply, or shortened the history before it.
        found = map(self._answered.get, ((history, reply), history, (reply, opening)))
        return next(filter(None, found), None)

    def _record(self, exchange: _Exchange, messages: Sequence[Message]) -> None:
        record = self._trajectory
        awaiting = exchange.parent.awaiting if exchange.parent else {}
        for message in messages[: max(MAX_RECORDED_MESSAGES - self._messages, 0)]:
            if message.role == "tool":
                if step := awaiting.pop(message.call_id or "", None):
                    record.observe(self._fitted(message.text), step, message.call_id)
                continue
            self._messages += 1
            text = self._fitted(message.text)
            if message.role == "assistant":
                calls = message.calls if self._fits(message.calls) else ()
                step = record.add_copied(
                    text, recorded_calls(calls), self._fitted(message.reasoning)
                )
                awaiting |= {call.id: step for call in calls if call.id}
            else:
                step = record.add_user(text) if message.role == "user" else record.add_system(text)
            exchange.steps.append(step)

    def _answer(
        self, exchange: _Exchange, reply: Reply | Failure, *, cut_off: bool = False
    ) -> None:
        if isinstance(reply, Failure):
            self._unanswered[exchange.parent, exchange.history] = exchange
            before = exchange.steps or (exchange.parent.steps if exchange.parent else [])
            if before and not reply.cause.passes:
                self._trajectory.note_failure(before[-1], reply.cause.name.lower())
            return
        follows = exchange.parent.reply_step if exchange.parent else 0
        calls, extra = recorded_calls(reply.calls), CUT_OFF if cut_off else None
        exchange.reply_step = step = self._trajectory.add_reply(reply, calls, extra, follows)
        if self._other_model:
            self._trajectory.name_model(step, self._other_model)
        exchange.steps.append(step)
        exchange.awaiting = {call.id: step for call in reply.calls if call.id}
        identity = _identity(reply.text, reply.calls)
        keys = (
            (exchange.history, identity),
            exchange.history,
            (identity, exchange.opening),
            reply.id,
        )
        self._answered |= dict.fromkeys(filter(None, keys), exchange)

    def _conversations(self) -> Iterator[list[_Exchange]]:
        for exchange in reversed(self._exchanges):  # A continuation comes after its parent.
            exchange.length += bool(exchange.reply_step)
            parent = exchange.parent
            if parent and (parent.heir is None or exchange.length > parent.heir.length):
                parent.heir, parent.length = exchange, exchange.length
        for exchange in self._exchanges:
            if not (exchange.parent and exchange.parent.heir is exchange):
                conversation = [exchange]
                while heir := conversation[-1].heir:
                    conversation.append(heir)
                yield conversation

    def _kept(self, tools: Sequence[Tool]) -> Sequence[Tool]:
        """Most requests declare the same tools as one just before."""
        for earlier in self._tools[-4:]:
            if earlier == tools:
                return earlier
        self._tools.append(tools if self._fits(tools) else ())
        return self._tools[-1]

    def _fits(self, value: object) -> bool:
        self._room = max(self._room - len(str(value)), 0)
        return self._room > 0

    def _fitted(self, text: str) -> str:
        kept = text[: self._room]
        self._room -= len(kept)
        return kept if len(kept) == len(text) else f"{kept}[... the record is full ...]"


def _rank_as_main(conversation: Sequence[_Exchange]) -> tuple[int, ...]:
    """The main one has tools and the task, and goes on after its sub-agents have ended."""
    first, last = conversation[0], conversation[-1]
    span = last.number - first.number
    is_whole, is_answered = first.parent is None, first.reply_step > 0
    return is_whole, is_answered, bool(first.tools), first.has_instruction, span, first.number


def _history(messages: Sequence[Message]) -> int:
    return hash(tuple((m.role, m.text) for m in messages if m.role != "assistant"))


def _identity(text: str, calls: Sequence[ToolCall]) -> tuple[str, ...]:
    return tuple(call.id for call in calls) or (text.strip(),)
