"""A trial's side of the gateway: its limits, and a trajectory made from what crosses the wire."""

from collections.abc import Sequence

from terminalbench.models.model import Message, Reply
from terminalbench.models.usage import Usage
from terminalbench.trial.outcome import BudgetSpent, StopReason
from terminalbench.trial.trajectory import ToolCall
from terminalbench.trial.trial import Trial

MAX_RECORDED_CHARACTERS = 32 * 2**20
"""Of the messages that an agent sends in one step of a task."""
MAX_RECORDED_MESSAGES = 20_000


class TrialLedger:
    def __init__(self, trial: Trial, max_turns: int | None) -> None:
        self._trial, self._trajectory = trial, trial.trajectory
        self._last_turn = max_turns and trial.trajectory.turns + max_turns
        self._seen: set[int] = set()
        self._awaiting: dict[str, int] = {}
        """For each call that has no result yet, its step."""
        self._room = MAX_RECORDED_CHARACTERS

    def admit(self, turns_under_way: int) -> None:
        self._trial.check_budget()
        if self._last_turn and self._trajectory.turns + turns_under_way >= self._last_turn:
            raise BudgetSpent(StopReason.MAX_TURNS)

    def check_cost(self, under_way: float) -> None:
        self._trial.check_budget(under_way)

    def asked(self, messages: Sequence[Message]) -> None:
        """Each request repeats the history, so only what is new is recorded."""
        replies = 0
        for message in messages:
            replies += message.role == "assistant"
            if message.role == "assistant":
                continue
            if message.call_id and (step := self._awaiting.pop(message.call_id, None)):
                self._trajectory.observe(self._fitted(message.text), step, message.call_id)
            elif message.role != "tool" and len(self._seen) < MAX_RECORDED_MESSAGES:
                # With its place, since the same words may be a new observation.
                identity = hash((replies, message.role, message.text))
                if identity not in self._seen:
                    self._seen.add(identity)
                    is_user = message.role == "user"
                    add = self._trajectory.add_user if is_user else self._trajectory.add_system
                    add(self._fitted(message.text))

    def answered(self, reply: Reply, cut_off: bool) -> None:
        calls = [ToolCall(call.name, call.arguments, call.id) for call in reply.calls]
        extra = {"cut_off": True, "tokens_estimated": True} if cut_off else None
        step = self._trajectory.add_reply(reply, calls, extra)
        self._awaiting |= {call.id: step for call in reply.calls if call.id}

    def charge(self, usage: Usage) -> None:
        self._trajectory.charge(usage)

    def _fitted(self, text: str) -> str:
        kept = text[: self._room]
        self._room -= len(kept)
        return kept if len(kept) == len(text) else f"{kept}[... the record is full ...]"
