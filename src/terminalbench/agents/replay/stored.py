"""This reads a stored attempt as the requests that its agent made, and the replies to them."""

import heapq
import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import NamedTuple

from terminalbench.core.json_type import Json
from terminalbench.models.failures import Cause
from terminalbench.models.model import Message, Reply, ToolCall
from terminalbench.models.usage import Usage
from terminalbench.trial.outcome import StopReason
from terminalbench.trial.trajectory import (
    NEW_CONTEXT,
    conversations_of,
    is_turn,
    results_of,
    timestamp_of,
)

_COUNTS = ("prompt_tokens", "completion_tokens", "cached_tokens")


class Moment(NamedTuple):
    """This is a time within one step of a task, in seconds."""

    clock: float = 0
    """What the agent's clock showed."""
    lost: float = 0
    """What the provider's failures had taken besides. The sandbox ran on meanwhile."""

    @property
    def passed(self) -> float:
        return self.clock + self.lost


class Summary(NamedTuple):
    """This is a new context that terminus2 began."""

    description: str
    messages: list[Message] | None
    """None if they were not recorded."""


@dataclass(eq=False)
class StoredTurn:
    """This is one request of the agent, with its reply if it got one."""

    task_step: int
    follows: "StoredTurn | None" = None
    """The turn before it in its conversation."""
    shown: list[Message] = field(default_factory=list)
    """What the model was told after its last reply."""
    summary: Summary | None = None
    """What the model was given in place of the conversation."""
    asked: Moment = field(default_factory=Moment)
    answered: Moment = field(default_factory=Moment)
    number: float = math.inf
    """As `tbench show` counts. A request with no reply comes after every turn."""
    step: Json = field(default_factory=dict)
    """The reply, as the trajectory has it."""
    failure: Cause | None = None
    """The error that it got in place of a reply, such as a full context."""

    @property
    def extra(self) -> Json:
        return dict(self.step.get("extra", {}))

    @property
    def results(self) -> list[Message]:
        return _results(self.step)

    @property
    def reply(self) -> Reply:
        step, extra = self.step, self.extra
        metrics = step.get("metrics") or extra.get("replayed", {}).get("metrics", {})
        counts = {name: metrics.get(name, 0) for name in _COUNTS}
        cost = metrics.get("cost_usd")
        calls = (
            ToolCall(id, call["function_name"], call["arguments"], id in extra.get("malformed", ()))
            for call in step.get("tool_calls", ())
            for id in [call["tool_call_id"]]
        )
        return Reply(
            step["message"],
            Usage(**counts, cost_usd=cost, calls=1, estimated_cost_usd=cost or 0),
            step.get("reasoning_content", ""),
            truncated=extra.get("truncated", False),
            calls=tuple(calls),
            refused=extra.get("refused", False),
            garbled=extra.get("garbled", False),
            replayed_from=step["model_name"],
        )


@dataclass
class StoredStep:
    """This says how one step of the task ended."""

    began: float
    """By the wall clock."""
    stop_reason: StopReason | None = None
    stopped: Moment = field(default_factory=Moment)
    reward: float | None = None


class StoredAttempt:
    """This holds an attempt's requests. Raises LookupError, TypeError or ValueError if damaged."""

    def __init__(self, events: Iterable[Json], trajectory: Json | None, *, types: bool) -> None:
        """An agent that `types` has its commands in the text, and calls no tools.

        An interrupted attempt has no `trajectory`, and its log is read as one conversation.
        """
        self.types = types
        self.steps: list[StoredStep] = []
        self._moments: dict[tuple[str, str], list[Moment]] = {}
        logged = self._read_log(events)
        main = trajectory or {"steps": logged}
        conversations = conversations_of(main)
        self._by_place: dict[tuple[str | None, int], StoredTurn] = {}
        self.requests = [turn for one in conversations for turn in self._requests(one)]
        in_order = heapq.merge(*(one["steps"] for one in conversations), key=timestamp_of)
        by_step = {id(turn.step): turn for turn in self.requests}
        self.turns = [by_step[id(step)] for step in in_order if is_turn(step)]
        for number, turn in enumerate(self.turns, 1):
            turn.number = number

    def _read_log(self, events: Iterable[Json]) -> list[Json]:
        """A step is logged when it is made, and again with each result."""
        logged, lost = {}, 0.0
        for event in events:
            kind, at = event["event"], _seconds(event["at"])
            if kind == "began":
                self.steps.append(StoredStep(at))
                lost = 0
            if not self.steps:
                continue
            current = self.steps[-1]
            moment = Moment(event.get("clock") or max(at - current.began - lost, 0), lost)
            if kind == "provider-failed":
                lost += event["seconds"]
            elif kind == "turn":
                logged[event["step"]["step_id"]] = step = event["step"]
                self._moments.setdefault((step["timestamp"], step["source"]), []).append(moment)
            elif kind == "stopped":
                current.stop_reason, current.stopped = StopReason(event["reason"]), moment
            elif kind == "graded":
                current.reward = event["reward"]
        return [*logged.values()]

    def _requests(self, conversation: Json) -> Iterator[StoredTurn]:
        name, steps = conversation.get("trajectory_id"), conversation["steps"]
        steps = [step for step in steps if "timestamp" in step]
        turn = StoredTurn(self._task_step(steps[0]) if steps else 0)
        branch = conversation.get("extra", {}).get("follows", {})
        if parent := self._by_place.get((branch.get("trajectory_id"), branch.get("step_id"))):
            turn = self._after(parent)
        for before, step in zip([Json(), *steps], steps, strict=False):
            is_new = NEW_CONTEXT.keys() <= step.get("extra", {}).keys()
            if self._task_step(step) != turn.task_step or (is_new and turn.follows):
                yield turn
                turn = StoredTurn(self._task_step(step))
            if is_turn(step):
                turn.step, turn.answered = step, self._logged(step)[0]
                self._by_place[name, step["step_id"]] = turn
                yield turn
                turn = self._after(turn)
            elif step["source"] == "agent":
                turn.shown = _results(step)
            elif self.types and before.get("source") == "system" and turn.shown:
                turn.summary = _summary(before, step)
            elif not (self.types and step["source"] == "system"):
                turn.shown.append(Message(step["source"], step["message"]))
                turn.asked = self._logged(step)[0]
            for cause in step.get("extra", {}).get("failed_requests", ()):
                yield replace(turn, shown=[*turn.shown], failure=Cause[cause.upper()])
        yield turn

    def _after(self, turn: StoredTurn) -> StoredTurn:
        return StoredTurn(turn.task_step, turn, turn.results, asked=self._logged(turn.step)[-1])

    def _logged(self, step: Json) -> Sequence[Moment]:
        return self._moments[step["timestamp"], step["source"]]

    def _task_step(self, step: Json) -> int:
        at = _seconds(step["timestamp"])
        return max(bisect_right(self.steps, at, key=lambda one: one.began) - 1, 0)

    def reply_to(self, turn: StoredTurn) -> Reply:
        return replace(turn.reply, calls=()) if self.types else turn.reply


def shown_since_last_turn(trajectory: Json) -> list[Message]:
    """Return the messages that follow the latest reply, in that reply's conversation."""
    conversations = conversations_of(trajectory)
    tails = [one["steps"][n:] for one in conversations for n in _turn_places(one)[-1:]]
    if not tails:
        return []
    last, *later = max(tails, key=lambda steps: timestamp_of(steps[0]))
    return _results(last) + [Message(step["source"], step["message"]) for step in later]


def _turn_places(conversation: Json) -> list[int]:
    return [n for n, step in enumerate(conversation["steps"]) if is_turn(step)]


def _summary(system: Json, user: Json) -> Summary:
    if (context := system.get("extra", {}).get("context")) is None:
        return Summary(system["message"], None)
    messages = [Message(message["role"], message["content"]) for message in context]
    return Summary(system["message"], [*messages, Message("user", user["message"])])


def _results(step: Json) -> list[Message]:
    results = results_of(step)
    return [Message("tool", one["content"], call_id=one.get("source_call_id")) for one in results]


def _seconds(timestamp: str) -> float:
    return datetime.fromisoformat(timestamp).timestamp()
