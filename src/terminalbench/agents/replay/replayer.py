"""This answers an agent's requests with the stored replies, until the live model takes over.

Each request is matched with the next stored one of some conversation, and checked against it.
Replies go out in the stored order, each after the commands that had ended before it.
No request reaches the live model before the last reply has gone out.
In a whole replay none ever does, and each step of the task must end as it did.
"""

import asyncio
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import NoReturn, Self

from terminalbench.agents.replay.outputs import Outputs, words_of
from terminalbench.agents.replay.pacing import Pacing
from terminalbench.agents.replay.stored import (
    StoredAttempt,
    StoredTurn,
    Summary,
    shown_since_last_turn,
)
from terminalbench.agents.replay.transcript import Transcript
from terminalbench.core import timers
from terminalbench.core.errors import Fault, Party
from terminalbench.models.failures import Cause, Failure
from terminalbench.models.gateway.translation import objects, type_of
from terminalbench.models.model import Message, Prompt, Reply, ToolCall
from terminalbench.models.request import Request
from terminalbench.trial.outcome import INEXACT_REPLAY, BudgetSpent, Flag, StopReason
from terminalbench.trial.trial import Trial

ADVICE = "To go on all the same, add --allow-differences."

_GRACE = 10
"""Seconds that a request may come later than twice its stored time."""
_BETWEEN_LOOKS = 0.01
_MAX_FLAGS = 5
_OWN_ENDINGS = (StopReason.COMPLETED, StopReason.ERROR, StopReason.SHELL_EXITED)
_PORTABLE_ID = re.compile(r"[A-Za-z0-9_-]{1,40}")


@dataclass(frozen=True)
class ReplayPlan:
    """This says how much of a stored attempt is replayed, and for which model."""

    stored: StoredAttempt
    turn: int
    allows_differences: bool
    is_same_model: bool
    is_same_task: bool
    translations: Collection[str]
    """Those that the stored attempt's requests went through."""
    doubts: Sequence[str] = ()
    """Why the replay may be inexact, whatever it shows."""
    is_whole: bool = False
    """There is no live model, so the attempt ends where the stored one did."""

    @classmethod
    def whole(cls, stored: StoredAttempt, translations: Collection[str] | None) -> Self:
        """Make a replay of every turn, to be graded by other tests, whose rewards may differ."""
        return cls(
            stored,
            len(stored.turns),
            allows_differences=False,
            is_same_model=True,
            is_same_task=False,
            translations=translations or (),
            is_whole=True,
        )

    def replayer(self, trial: Trial) -> "Replayer":
        return Replayer(self, trial)


class Replayer:
    """This replays the turns of a plan in one trial."""

    def __init__(self, plan: ReplayPlan, trial: Trial) -> None:
        self._plan, self._trial = plan, trial
        self._outputs, self.pacing = Outputs(), Pacing(trial)
        self._due = {turn: asyncio.Event() for turn in plan.stored.turns[: plan.turn]}
        """The turns that are yet to be replayed, in order."""
        self._open = list(plan.stored.requests)
        """The stored requests that none has been matched with."""
        self._call_ids: set[str] = set()
        self._is_live = self._lacks_reasoning = False
        self._flags = self._task_step = 0
        self.summary: Summary | None = None
        """What the latest reply answered, if terminus2 had summarised for it."""
        self._transcript = self._new_transcript()
        self._awaited: StoredTurn | None = None
        """The replayed turn whose output the agent has yet to report."""
        self._latest: tuple[StoredTurn, float] | None = None
        """The turn that was replayed last, and when."""
        self.difference: str | None = None
        """The first that stopped it."""
        self.obstacle: str | None = None
        """What stopped it, if no other replay would get further."""
        for doubt in plan.doubts:
            self._differs(doubt)

    @property
    def next_turn(self) -> StoredTurn | None:
        return next(iter(self._due), None)

    @property
    def _is_replaying(self) -> bool:
        return bool(self._due) or self._plan.is_whole

    async def answer(self, request: Request) -> Reply | None:
        """Return the stored reply, or None if the live model is to answer.

        Raises a `Fault` where the replay is not exact.
        """
        original, prompt, arrival = request.original, request.prompt, timers.running_time()
        if original and not original.is_turn:
            if original.is_billed and self._is_replaying:
                self._refuse("had the provider compact its conversation")
            if self._plan.is_whole:  # An agent manages without a count of tokens.
                raise Failure(Cause.UNTRANSLATABLE, "is not asked in a replay")
            return None
        if prompt.follows and not self._is_live:
            self._refuse("has the provider keep its conversation (previous_response_id)")

        turn = self._match(prompt)
        if turn:
            self._open.remove(turn)
            self._check(turn, prompt)
            if turn.failure and self._is_replaying:
                raise Failure(turn.failure, "did not take this request in the stored attempt")
        await self._await_turns_before(turn)
        if turn and turn in self._due:
            return await self._replay(turn, request, arrival)
        if self._is_replaying:
            await self._end_as_stored(turn, arrival)
        if turn and not self._is_live:
            self.pacing.set_clock(turn.asked.clock)
        self._is_live = True
        return None

    def end_step(self, reason: StopReason) -> None:
        """The agent has stopped working on this step of the task."""
        due = [turn for turn in self._due if turn.task_step == self._task_step]
        for turn in due:
            if reason is StopReason.TIMEOUT and turn.extra.get("cut_off"):  # Nothing of it was run.
                self._done(turn)
        self._skip([turn for turn in due if turn in self._due], f"The agent stopped ({reason})")
        if not self._plan.is_whole:
            return
        # No request has brought what the last turn showed.
        for turn in [one for one in self._open if one.follows and one.follows is self._awaited][:1]:
            self._compare(turn, shown_since_last_turn(self._trial.trajectory.to_atif()))
        if reason is not (was := self._plan.stored.steps[self._task_step].stop_reason):
            self._differs(f"The agent stopped ({reason}), where it had ended otherwise ({was}).")

    def graded(self, reward: float | None, *, goes_on: bool) -> None:
        steps, step = self._plan.stored.steps, self._task_step + 1
        if self._plan.is_whole:
            if goes_on and step == len(steps):
                self._stop(f"The task now goes on after step {step}, where the attempt had ended.")
        elif first := self.next_turn:
            was = steps[self._task_step].reward
            if not goes_on:
                self._skip([*self._due], f"The task ended after its step {step}")
            elif reward != was and self._plan.is_same_task:
                self._differs(
                    f"Before turn {first.number}, step {step} of the task has the reward "
                    f"{reward}, where it had {was}."
                )
        self._task_step += 1
        self._transcript, self._awaited = self._new_transcript(), None

    def blame(self, fault: Fault) -> Fault:
        """Where the stored attempt got past a fault, that is no failure of the model's."""
        if fault.party is not Party.AGENT:
            return fault
        current = self._plan.stored.steps[self._task_step :][:1]
        if turn := self.next_turn:
            self.difference = f"The replay did not come to turn {turn.number}. {fault}"
        elif self._plan.is_whole and self._trial.is_under_way and current[0].stop_reason:
            self.difference = f"The replay did not come to its end. {fault}"
        return Fault(Party.HARNESS, self.difference) if self.difference else fault

    def is_behind(self, new_output: str | None) -> bool:
        """Whether the stored attempt saw more of its terminal after the latest turn."""
        turn, transcript = self._awaited, self._transcript
        return bool(turn and transcript and transcript.is_behind(turn, new_output))

    def _new_transcript(self) -> Transcript | None:
        stored = self._plan.stored
        own = [turn for turn in stored.requests if turn.task_step == self._task_step]
        return Transcript(own) if stored.types else None

    def _match(self, prompt: Prompt) -> StoredTurn | None:
        shown = _since_last_reply(prompt)
        ids = {message.call_id for message in shown if message.call_id}
        may_call = prompt.tools or prompt.untranslatable  # A provider's own tools are among those.
        candidates = [
            turn
            for turn in self._open
            if turn.task_step == self._task_step
            and (turn.follows is None or self._was_replayed(turn.follows))
            and (may_call or not (turn.step and self._plan.stored.reply_to(turn).calls))
            # Once the model is live, only the results of replayed calls are left to check.
            and (not self._is_live or any(message.call_id in ids for message in turn.shown))
        ]
        if len(candidates) < 2:
            return next(iter(candidates), None)
        words = _words(shown)

        def likeness(turn: StoredTurn) -> tuple[float, bool, float]:
            theirs = _words(turn.shown)
            shared = len(words & theirs) / (len(words | theirs) or 1)
            return shared, turn.failure is not None, -turn.number

        return max(candidates, key=likeness)

    def _was_replayed(self, turn: StoredTurn) -> bool:
        return turn.number <= self._plan.turn and turn not in self._due

    def _check(self, turn: StoredTurn, prompt: Prompt) -> None:
        if prompt.tools and not turn.follows:
            return  # It has only the task and the agent's own words, which may name the model.
        self._compare(turn, _since_last_reply(prompt))

    def _compare(self, turn: StoredTurn, messages: Sequence[Message]) -> None:
        stored, shown = (
            [message.text for message in some if message.role != "system"]
            for some in (turn.shown, messages)
        )
        if turn.step or not self._plan.is_whole or _is_answered(turn):
            # An agent that drops a reply repeats what came before it.
            shown = shown[max(len(shown) - len(stored), 0) :]
        now = self._trial.settings.redactor.text("\n".join(shown))
        before, commands, self._awaited = turn.follows, _commands(turn.follows), None
        if transcript := self._transcript:
            transcript.add(now)
            if before and transcript.is_ahead(
                before, self._outputs, commands + _commands(before.follows)
            ):
                return
        if difference := self._outputs.difference("\n".join(stored), now, commands):
            self._transcript = None  # Its lines no longer pair up.
            what = f"Turn {before.number}" if before else "The opening of a conversation"
            self._differs(f"{what} differs. {difference}")

    async def _await_turns_before(self, turn: StoredTurn | None) -> None:
        earlier = [
            one
            for one in self._due
            if one.task_step == self._task_step and (not turn or one.number < turn.number)
        ]
        if not earlier:
            return
        expected = max(earlier[-1].answered.passed - self._trial.clock.elapsed, 0)
        try:
            async with timers.timeout(2 * expected + _GRACE):
                for done in [self._due[one] for one in earlier]:
                    await done.wait()
        except TimeoutError:
            self._skip([one for one in earlier if one in self._due], "The agent went on")

    async def _await_other_conversations(self, turn: StoredTurn) -> None:
        """Their commands get the lead that they had. A conversation's next request ends them."""
        for other in [] if self._plan.stored.types else [*self._open]:
            before = other.follows
            if not before or before is turn.follows or not self._was_replayed(before):
                continue
            if other.task_step != turn.task_step or other.failure:
                continue
            if other.step and other.asked.passed <= turn.answered.passed:
                took = other.asked.passed - before.answered.passed
                if not await self._comes(other, timers.running_time() + 2 * took + _GRACE):
                    self._differs(f"Turn {before.number} did not end before turn {turn.number}.")
            elif self._latest and self._latest[0] is before:
                lead = turn.answered.passed - before.answered.passed
                await self._comes(other, self._latest[1] + lead)

    async def _comes(self, request: StoredTurn, until: float) -> bool:
        while request in self._open and timers.running_time() < until:
            await asyncio.sleep(_BETWEEN_LOOKS)
        return request not in self._open

    async def _replay(self, turn: StoredTurn, request: Request, arrival: float) -> Reply:
        reply = self._reply(turn, request)
        await self._await_other_conversations(turn)
        await self.pacing.advance(turn.asked, turn.answered, arrival)
        self._latest = (turn, timers.running_time())
        self._done(turn)
        if turn.extra.get("cut_off"):
            if request.listener:
                request.listener.cut_off(reply)
            else:
                self._trial.trajectory.add_reply(reply, (), turn.extra)
            later = self.next_turn
            if later.task_step > self._task_step if later else self._plan.is_whole:
                await self._end_as_stored(None, arrival, is_cut=True)
            await asyncio.Future()  # The agent had given this request up.
        self.summary, self._awaited = turn.summary, turn
        if request.listener:
            request.listener.expect(None, {})
        return reply

    def _reply(self, turn: StoredTurn, request: Request) -> Reply:
        reply, prompt = self._plan.stored.reply_to(turn), request.prompt
        known = {tool.name for tool in prompt.tools}
        answered = {result.call_id for result in turn.results}
        for call in reply.calls:
            if request.original and call.name not in known and call.id not in answered:
                self._refuse(f"used the provider's own tool {call.name} in turn {turn.number}")
        if _wants_compaction(request) and not reply.text:  # It came encrypted.
            self._refuse(f"had the provider compact its conversation in turn {turn.number}")
        return replace(
            reply,
            # Tests that read the trajectory must find the attempt's own turns and tokens.
            replayed_from=None if self._plan.is_whole else reply.replayed_from,
            text=self._outputs.renamed(reply.text),
            calls=tuple(map(self._call, reply.calls)),
            reasoning=reply.reasoning and self._reasoning(reply, request),
        )

    def _call(self, call: ToolCall) -> ToolCall:
        """Another provider may refuse an id that the first one made."""
        is_usable = _PORTABLE_ID.fullmatch(call.id) and call.id not in self._call_ids
        id = call.id if self._plan.is_same_model or is_usable else f"call_r{len(self._call_ids)}"
        self._call_ids.add(id)
        return replace(call, id=id, arguments=self._outputs.renamed(call.arguments))

    def _reasoning(self, reply: Reply, request: Request) -> str:
        """Only Chat Completions takes it back with no signature, and those are not stored."""
        protocol = request.original.protocol if request.original else "openai-chat"
        was_translated = f"{protocol} to openai-chat" in self._plan.translations
        if self._plan.is_same_model and (protocol == "openai-chat" or was_translated):
            return reply.reasoning
        if not self._lacks_reasoning:
            self._trial.note("The model is not given the reasoning of the replayed turns.")
        self._lacks_reasoning = True
        return ""

    async def _end_as_stored(
        self, turn: StoredTurn | None, arrival: float, *, is_cut: bool = False
    ) -> NoReturn:
        """This request got no reply, in a step of the task that is replayed to its end."""
        stored = self._plan.stored.steps[self._task_step]
        if stored.stop_reason in _OWN_ENDINGS:  # The agent did not wait for it.
            expected = max(stored.stopped.passed - self._trial.clock.elapsed, 0)
            await asyncio.sleep(2 * expected + _GRACE)
            self._differs(f"The agent goes on where it had ended step {self._task_step + 1}.")
        elif turn:
            await self.pacing.advance(turn.asked, stored.stopped, arrival)
        elif self._plan.is_whole and not is_cut:
            self._differs("The agent made a request that the stored attempt did not.")
        raise BudgetSpent(stored.stop_reason or StopReason.ERROR)

    def _skip(self, turns: Sequence[StoredTurn], how: str) -> None:
        if turns:
            self._differs(f"{how}, and did not come to turn {turns[0].number}.")
        for turn in turns:
            self._done(turn)

    def _done(self, turn: StoredTurn) -> None:
        if done := self._due.pop(turn, None):
            done.set()

    def _differs(self, finding: str) -> None:
        if not self._plan.allows_differences:
            self.difference = self.difference or finding
            raise Fault(Party.HARNESS, f"The replay is not exact. {finding} {ADVICE}")
        self._flags += 1
        if self._flags <= _MAX_FLAGS:
            self._trial.flag(Flag(INEXACT_REPLAY, f"The replay is not exact. {finding}"))

    def _refuse(self, what: str) -> NoReturn:
        cause = f"The agent {what}. The provider's part is not stored, so it cannot be replayed."
        self._stop(cause)

    def _stop(self, obstacle: str) -> NoReturn:
        self.obstacle = obstacle
        raise Fault(Party.HARNESS, f"{obstacle} Choose an earlier --turn.", stops_run=True)


def _since_last_reply(prompt: Prompt) -> Sequence[Message]:
    replies = (n for n, message in enumerate(prompt.messages, 1) if message.role == "assistant")
    return prompt.messages[max(replies, default=0) :]


def _is_answered(turn: StoredTurn) -> bool:
    """Whether the commands before this request had all ended. A limit may have cut them short."""
    calls = turn.follows.step.get("tool_calls", ()) if turn.follows else ()
    return len(turn.shown) >= max(len(calls), 1)


def _wants_compaction(request: Request) -> bool:
    items = request.original.body.get("input") if request.original else None
    return any(type_of(item) == "compaction_trigger" for item in objects(items))


def _commands(turn: StoredTurn | None) -> str:
    return str(turn.step.get("tool_calls") or turn.step["message"]) if turn else ""


def _words(messages: Sequence[Message]) -> set[str]:
    return {word for one in messages for word in words_of(f"{one.call_id or ''} {one.text}")}
