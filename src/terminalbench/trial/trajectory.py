"""This records what an agent was told and did, in ATIF (Agent Trajectory Interchange Format)."""

import math
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from terminalbench.core.json_type import Json
from terminalbench.models.model import Reply, Sampled, Tool, ToolCall
from terminalbench.models.usage import Usage
from terminalbench.trial.log import now

SCHEMA_VERSION = "ATIF-v1.7"

NEW_CONTEXT = {"new_context": True}
"""In a step's `extra`: the model saw none of the steps before it."""

_MAX_FAILURES = 100


@dataclass(frozen=True)
class RecordedCall:
    """This is a tool call, or typing, as a trajectory keeps it."""

    name: str
    arguments: Mapping[str, object] = field(default_factory=dict)
    id: str | None = None
    """The model's own, if it gave one."""


def bash_command(keystrokes: str, duration: float = 0) -> RecordedCall:
    """Typing, under the name that readers of ATIF know it by."""
    return RecordedCall("bash_command", {"keystrokes": keystrokes, "duration": duration})


@dataclass(frozen=True)
class _SideConversation:
    """These steps belong to a conversation other than the main one."""

    step_ids: Sequence[int]
    tools: Sequence[Tool]
    follows: int | None


class Trajectory:
    """This holds the steps in order, and the usage of every model call, with or without a step.

    `on_step` gets each step as it is added, and again, with the same `step_id`, when it gains an
    observation. So a reply is on record before its commands run. `on_charge` gets the dollars that
    no step shows.
    """

    def __init__(
        self,
        agent_name: str,
        agent_version: str,
        model_name: str | None = None,
        on_step: Callable[[Json], None] | None = None,
        on_charge: Callable[[float], None] | None = None,
    ) -> None:
        self.usage = Usage()
        self.replayed = Usage()
        """What the replayed turns used in their own attempt. It is no part of `usage`."""
        self.turns = 0
        """Agent steps so far."""
        self._agent = _plain(
            _present(name=agent_name, version=agent_version, model_name=model_name)
        )
        self._on_step, self._on_charge = on_step, on_charge
        self._session_id = str(uuid.uuid4())
        self._steps: list[Json] = []
        self._segment = 0
        self._latest_reply = 0
        self._side_conversations: list[_SideConversation] = []

    def copy(self) -> "Trajectory":
        """It tells nobody of its steps, and can be pickled."""
        copy = Trajectory("", "")
        copy.go_on_from(self)
        return copy

    def go_on_from(self, other: "Trajectory") -> None:
        """Take the steps of `other` in place of these. A step is replaced, and never changed."""
        self.usage, self.turns, self._agent = other.usage, other.turns, dict(other._agent)
        self._steps, self._side_conversations = [*other._steps], [*other._side_conversations]
        self._segment, self._latest_reply = other._segment, other._latest_reply

    def charge(self, usage: Usage) -> None:
        """Count a model call that makes no agent step, such as a summary."""
        self.usage += usage
        if self._on_charge and usage.estimated_cost_usd:
            self._on_charge(usage.estimated_cost_usd)

    def declare_tools(self, tools: Sequence[Tool]) -> None:
        self._agent |= _tool_definitions(tools)

    def set_aside(
        self, step_ids: Sequence[int], tools: Sequence[Tool], follows: int | None
    ) -> None:
        """These steps are a conversation of their own, which may branch off after `follows`."""
        self._side_conversations.append(_SideConversation(step_ids, tools, follows))

    def mark_new_context(self, step_id: int) -> None:
        step = self._steps[step_id - 1]
        self._steps[step_id - 1] = step | {"extra": step.get("extra", {}) | NEW_CONTEXT}

    def note_failure(self, step_id: int, cause: str) -> None:
        """A request that ended with this step, or its results, got an error that the agent saw."""
        step = self._steps[step_id - 1]
        extra = step.get("extra", {})
        causes = [*extra.get("failed_requests", ()), cause][:_MAX_FAILURES]
        self._steps[step_id - 1] = step | {"extra": extra | {"failed_requests": causes}}

    def name_model(self, step_id: int, name: str) -> None:
        """For a step of another model than the run's."""
        self._steps[step_id - 1] = self._steps[step_id - 1] | {"model_name": _plain(name)}

    def set_agent_version(self, version: str) -> None:
        """For an agent whose version is known only once it is in the sandbox."""
        self._agent["version"] = _plain(version)

    def add_user(self, message: str) -> int:
        return self._add("user", message)

    def add_system(self, message: str, extra: Json | None = None) -> int:
        return self._add("system", message, **_present(extra=extra))

    def add_copied(self, message: str, calls: Sequence[RecordedCall], reasoning: str) -> int:
        """Add what a request gave as the model's earlier words."""
        fields = _present(tool_calls=_calls(calls, "copied"), reasoning_content=reasoning or None)
        return self._add("agent", message, is_copied_context=True, **fields)

    def add_reply(
        self,
        reply: Reply,
        calls: Sequence[RecordedCall],
        extra: Json | None = None,
        follows: int | None = None,
    ) -> int:
        """`follows` is the reply before it, if not the latest, and 0 if there is none."""
        extra = (extra or {}) | _oddities(reply)
        if reply.replayed_from:
            return self._add_replayed(reply, calls, extra)
        return self.add_agent(
            reply.text,
            calls,
            usage=reply.usage,
            reasoning=reply.reasoning,
            sampled=reply.sampled,
            extra=extra or None,
            follows=follows,
        )

    def add_agent(
        self,
        message: str,
        calls: Sequence[RecordedCall] = (),
        *,
        usage: Usage | None = None,
        reasoning: str | None = None,
        sampled: Sampled | None = None,
        extra: Json | None = None,
        is_turn: bool = True,
        follows: int | None = None,
    ) -> int:
        """Add a step, charge its `usage` and give its id. Without `usage`, no model took part."""
        batch = self.turns if is_turn else f"step{len(self._steps) + 1}"
        self.turns += is_turn
        fields = _present(tool_calls=_calls(calls, batch), llm_call_count=0, extra=extra)
        if usage is not None and usage.calls:
            if usage.cost_usd is None:
                self.charge(usage)
            else:
                self.usage += usage
            earlier = self._latest_reply if follows is None else follows
            self._latest_reply = len(self._steps) + 1
            fields |= _present(
                llm_call_count=usage.calls,
                model_name=self._agent.get("model_name"),
                reasoning_content=reasoning or None,
                metrics=_metrics(usage)
                | (self._token_metrics(sampled, earlier) if sampled else {}),
            )
        return self._add("agent", message, **fields)

    def observe(self, content: str, step_id: int | None = None, call_id: str | None = None) -> None:
        """Attach to a step, by default the latest, what came of it or of one of its calls."""
        index = step_id - 1 if step_id else -1
        step = self._steps[index]
        calls = step.get("tool_calls", ())
        # One capture covers a whole batch, so it belongs to a call only when there was just one.
        source = call_id or (calls[0]["tool_call_id"] if len(calls) == 1 else None)
        result = _present(source_call_id=source, content=_plain(content))
        self._steps[index] = step | {"observation": {"results": [*results_of(step), result]}}
        self._announce(index)

    def to_atif(self) -> Json:
        """Plain data that `json.dumps` can always write as strict UTF-8 JSON."""
        totals = {f"total_{name}": value for name, value in _metrics(self.usage).items()}
        main, others = self._conversations()
        # The format requires a step.
        steps = main or [{"step_id": 1, "source": "system", "message": "The agent did not start."}]
        return {
            "schema_version": SCHEMA_VERSION,
            "session_id": self._session_id,
            "agent": dict(self._agent),
            "steps": list(steps),
            "final_metrics": totals | {"total_steps": len(steps)},
            **_present(subagent_trajectories=others or None),
        }

    def _add_replayed(self, reply: Reply, calls: Sequence[RecordedCall], extra: Json) -> int:
        """Its metrics stand apart, so that no reader counts them again."""
        fields = _present(
            model_name=reply.replayed_from,
            reasoning_content=reply.reasoning or None,
            tool_calls=_calls(calls, self.turns),
            extra=extra | {"replayed": {"metrics": _metrics(reply.usage)}},
        )
        self.turns += 1
        self.replayed += reply.usage
        return self._add("agent", reply.text, is_copied_context=True, **fields)

    def _conversations(self) -> tuple[list[Json], list[Json]]:
        """The main one's steps, and the others as trajectories. Each numbers its steps from 1."""
        aside = {step_id for side in self._side_conversations for step_id in side.step_ids}
        main = [step_id for step_id in range(1, len(self._steps) + 1) if step_id not in aside]
        places: dict[int, Json] = {step_id: {"step_id": n} for n, step_id in enumerate(main, 1)}
        names = [f"side-{n}" for n, _ in enumerate(self._side_conversations, 1)]
        for name, side in zip(names, self._side_conversations, strict=True):
            for n, step_id in enumerate(side.step_ids, 1):
                places[step_id] = {"trajectory_id": name, "step_id": n}

        def renumbered(step_ids: Sequence[int]) -> list[Json]:
            return [self._steps[i - 1] | {"step_id": n} for n, i in enumerate(step_ids, 1)]

        agent = {key: value for key, value in self._agent.items() if key != "tool_definitions"}
        return renumbered(main), [
            {
                "schema_version": SCHEMA_VERSION,
                "trajectory_id": name,
                "agent": agent | _tool_definitions(side.tools),
                "steps": renumbered(side.step_ids),
                **({"extra": {"follows": places[side.follows]}} if side.follows else {}),
            }
            for name, side in zip(names, self._side_conversations, strict=True)
        ]

    def _token_metrics(self, sampled: Sampled, follows: int) -> Json:
        """A prompt that does not extend the tokens so far begins a segment: a new sequence."""
        metrics = _present(**vars(sampled))
        prompt, completion = sampled.prompt_token_ids, sampled.completion_token_ids
        if not (prompt and completion):
            return metrics
        before = self._steps[follows - 1].get("metrics", {}) if follows else {}
        if "extra" in before:
            so_far = before["prompt_token_ids"] + before["completion_token_ids"]
            if prompt[: len(so_far)] == so_far:
                return metrics | {"extra": before["extra"]}
        self._segment += 1
        return metrics | {"extra": {"segment": self._segment}}

    def _add(self, source: str, message: str, **fields: object) -> int:
        step = {
            "step_id": len(self._steps) + 1,
            "timestamp": now(),
            "source": source,
            "message": message,
            **fields,
        }
        self._steps.append(_plain(step))
        self._announce()
        return len(self._steps)

    def _announce(self, index: int = -1) -> None:
        if self._on_step:
            self._on_step(self._steps[index])


def conversations_of(trajectory: Mapping[str, Any]) -> list[Any]:
    """The main conversation comes first, and then those of sub-agents and side calls."""
    return [trajectory, *trajectory.get("subagent_trajectories", ())]


def results_of(step: Json) -> list[Json]:
    return list(step.get("observation", {}).get("results", ()))


def timestamp_of(step: Json) -> str:
    """It sorts by time. It is empty for the one step of an agent that did not start."""
    return str(step.get("timestamp", ""))


def recorded_calls(calls: Sequence[ToolCall]) -> list[RecordedCall]:
    return [RecordedCall(call.name, call.arguments, call.id) for call in calls]


def is_replayed(step: Json) -> bool:
    """Whether it is a turn that a retry took from a stored attempt."""
    return "replayed" in step.get("extra", {})


def is_turn(step: Json) -> bool:
    """Whether it has a number for readers. A history that the agent was given has none."""
    return step["source"] == "agent" and (is_replayed(step) or not step.get("is_copied_context"))


def _oddities(reply: Reply) -> Json:
    found = {name: getattr(reply, name) for name in ("refused", "truncated", "garbled")}
    found["malformed"] = [call.id for call in reply.calls if call.is_malformed]
    return {name: value for name, value in found.items() if value}


def _calls(calls: Sequence[RecordedCall], batch: object) -> list[Json] | None:
    return [
        {
            "tool_call_id": call.id or f"call_{batch}_{number}",
            "function_name": call.name,
            "arguments": call.arguments,
        }
        for number, call in enumerate(calls, 1)
    ] or None


def _tool_definitions(tools: Sequence[Tool]) -> Json:
    return _present(tool_definitions=_plain([tool.definition for tool in tools]) or None)


def _metrics(usage: Usage) -> Json:
    return _present(
        prompt_tokens=usage.prompt_tokens,
        completion_tokens=usage.completion_tokens,
        cached_tokens=usage.cached_tokens,
        cost_usd=_plain(usage.cost_usd),
    )


def _present(**fields: object) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def _plain(value: Any) -> Any:
    """A copy without what JSON cannot hold: lone surrogates, NaN and the infinities."""
    match value:
        case str():
            return value if value.isascii() else value.encode("utf-8", "replace").decode()
        case int():
            return value
        case float():
            return value if math.isfinite(value) else None
        case Mapping():
            return {_plain(str(key)): _plain(item) for key, item in value.items()}
        case list() | tuple():
            return [_plain(item) for item in value]
    return value
