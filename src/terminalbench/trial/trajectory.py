"""The record of what an agent was told and did, in ATIF (Agent Trajectory Interchange Format)."""

import math
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from terminalbench.models.model import Reply, Sampled
from terminalbench.models.usage import Usage

SCHEMA_VERSION = "ATIF-v1.7"

Json = dict[str, Any]


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: Mapping[str, object] = field(default_factory=dict)
    id: str | None = None
    """The model's own, if it gave one."""


def bash_command(keystrokes: str, duration: float = 0) -> ToolCall:
    """Typing, under the name that readers of ATIF know it by."""
    return ToolCall("bash_command", {"keystrokes": keystrokes, "duration": duration})


class Trajectory:
    """Steps in order, and the usage of every model call, whether or not it made a step.

    `on_step` gets each step as it is added, and again, with the same `step_id`, when it gains an
    observation. So a reply is on record before its commands run.
    """

    def __init__(
        self,
        agent_name: str,
        agent_version: str,
        model_name: str | None = None,
        on_step: Callable[[Json], None] | None = None,
    ) -> None:
        self.usage = Usage()
        self.turns = 0
        """Agent steps so far."""
        self._agent = _plain(
            _present(name=agent_name, version=agent_version, model_name=model_name)
        )
        self._on_step = on_step
        self._session_id = str(uuid.uuid4())
        self._steps: list[Json] = []
        self._segment = 0
        self._token_ids: list[int] = []
        """Of the latest prompt and completion."""

    def charge(self, usage: Usage) -> None:
        """Count a model call that makes no agent step, such as a summary."""
        self.usage += usage

    def set_agent_version(self, version: str) -> None:
        """For an agent whose version is known only once it is in the sandbox."""
        self._agent["version"] = _plain(version)

    def add_user(self, message: str) -> None:
        self._add("user", message)

    def add_system(self, message: str, extra: Json | None = None) -> None:
        self._add("system", message, **_present(extra=extra))

    def add_reply(self, reply: Reply, calls: Sequence[ToolCall], extra: Json | None = None) -> int:
        return self.add_agent(
            reply.text,
            calls,
            usage=reply.usage,
            reasoning=reply.reasoning,
            sampled=reply.sampled,
            extra=extra,
        )

    def add_agent(
        self,
        message: str,
        calls: Sequence[ToolCall] = (),
        *,
        usage: Usage | None = None,
        reasoning: str | None = None,
        sampled: Sampled | None = None,
        extra: Json | None = None,
        is_turn: bool = True,
    ) -> int:
        """Add a step, charge its `usage` and give its id. Without `usage`, no model took part."""
        batch = self.turns if is_turn else f"step{len(self._steps) + 1}"
        tool_calls = [
            {
                "tool_call_id": call.id or f"call_{batch}_{number}",
                "function_name": call.name,
                "arguments": call.arguments,
            }
            for number, call in enumerate(calls, 1)
        ]
        self.turns += is_turn
        fields = _present(tool_calls=tool_calls or None, llm_call_count=0, extra=extra)
        if usage is not None and usage.calls:
            self.charge(usage)
            fields |= _present(
                llm_call_count=usage.calls,
                model_name=self._agent.get("model_name"),
                reasoning_content=reasoning or None,
                metrics=_metrics(usage) | (self._token_metrics(sampled) if sampled else {}),
            )
        self._add("agent", message, **fields)
        return len(self._steps)

    def observe(self, content: str, step_id: int | None = None, call_id: str | None = None) -> None:
        """Attach to a step, by default the latest, what came of it or of one of its calls."""
        index = step_id - 1 if step_id else -1
        step = self._steps[index]
        calls = step.get("tool_calls", ())
        # One capture covers a whole batch, so it belongs to a call only when there was just one.
        source = call_id or (calls[0]["tool_call_id"] if len(calls) == 1 else None)
        earlier = step.get("observation", {}).get("results", ())
        result = _present(source_call_id=source, content=_plain(content))
        self._steps[index] = step | {"observation": {"results": [*earlier, result]}}
        self._announce(index)

    def to_atif(self) -> Json:
        """Plain data that `json.dumps` can always write as strict UTF-8 JSON."""
        totals = {f"total_{name}": value for name, value in _metrics(self.usage).items()}
        # The format requires a step.
        steps = self._steps or [
            {"step_id": 1, "source": "system", "message": "The agent did not start."}
        ]
        return {
            "schema_version": SCHEMA_VERSION,
            "session_id": self._session_id,
            "agent": dict(self._agent),
            "steps": list(steps),
            "final_metrics": totals | {"total_steps": len(steps)},
        }

    def _token_metrics(self, sampled: Sampled) -> Json:
        """A prompt that does not extend the tokens so far begins a segment: a new sequence."""
        metrics = _present(**vars(sampled))
        prompt, completion = sampled.prompt_token_ids, sampled.completion_token_ids
        if not (prompt and completion):
            return metrics
        if not self._token_ids or prompt[: len(self._token_ids)] != self._token_ids:
            self._segment += 1
        self._token_ids = prompt + completion
        return metrics | {"extra": {"segment": self._segment}}

    def _add(self, source: str, message: str, **fields: object) -> None:
        step = {
            "step_id": len(self._steps) + 1,
            "timestamp": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "source": source,
            "message": message,
            **fields,
        }
        self._steps.append(_plain(step))
        self._announce()

    def _announce(self, index: int = -1) -> None:
        if self._on_step:
            self._on_step(self._steps[index])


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
        case str() if not value.isascii():
            return value.encode("utf-8", "replace").decode()
        case float() if not math.isfinite(value):
            return None
        case Mapping():
            return {_plain(str(key)): _plain(item) for key, item in value.items()}
        case list() | tuple():
            return [_plain(item) for item in value]
    return value
