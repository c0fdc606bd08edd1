"""This turns attempts' trajectories into chat conversations."""

import json
from collections.abc import Iterator

from terminalbench.core.json_type import Json
from terminalbench.runs.records import last_finished
from terminalbench.runs.store import RunStore
from terminalbench.trial.outcome import flag_kinds
from terminalbench.trial.segments import segments_of
from terminalbench.trial.trajectory import NEW_CONTEXT, conversations_of, is_replayed, results_of

FORMAT = "terminalbench.chat.v1"


def conversations(store: RunStore, min_reward: float, keep_flagged: bool) -> Iterator[Json]:
    for row in store.rows.values():
        if row.reward is None or row.reward < min_reward or (row.flags and not keep_flagged):
            continue
        last = last_finished(store.tries((row.task_id, row.attempt)))
        trajectory = last.trajectory() if last else None
        if not trajectory:
            continue
        about = {"format": FORMAT, "task_id": row.task_id, "attempt": row.attempt}
        about |= {"reward": row.reward, "flags": flag_kinds(row.flags)}
        types = trajectory["agent"]["name"] == "terminus2"
        for one in conversations_of(trajectory):
            named = {} if one is trajectory else {"conversation": one["trajectory_id"]}
            if tools := one["agent"].get("tool_definitions"):
                named["tools"] = tools
            earlier = [m for step in _inherited(one, trajectory) for m in _messages(step, types)]
            for line in _parts(one["steps"], earlier, types):
                yield {"messages": line["messages"]} | about | named | line


def _parts(every_step: list[Json], earlier: list[Json], types: bool) -> Iterator[Json]:
    # Without metrics, no model took part.
    parts = [part for part in _contexts(every_step, types) if any("metrics" in s for s in part)]
    for number, steps in enumerate(parts, 1):
        opening = earlier
        if types and steps[0]["source"] == "system":
            if "extra" not in steps[0]:  # The context after this summary was not recorded.
                continue
            opening, steps = steps[0]["extra"]["context"], steps[1:]
        messages = [*opening, *(message for s in steps for message in _messages(s, types))]
        while messages[-1]["role"] != "assistant":
            messages.pop()
        place = {"part": number, "parts": len(parts)} if len(parts) > 1 else {}
        segments = {"segments": found} if (found := [*map(vars, segments_of(steps))]) else {}
        yield {"messages": messages, **place, **segments}


def _inherited(side: Json, main: Json) -> list[Json]:
    """The steps that a conversation shares with those that it branched from."""
    by_id = {one["trajectory_id"]: one for one in main.get("subagent_trajectories", ())}
    steps: list[Json] = []
    while follows := side.get("extra", {}).get("follows"):
        side = by_id.get(follows.get("trajectory_id"), main)
        steps[:0] = [*_contexts(side["steps"][: follows["step_id"]], types=False)][-1]
    return steps


def _contexts(steps: list[Json], types: bool) -> Iterator[list[Json]]:
    """terminus2 begins anew at each step of a task, and at each summary, which is a system step."""
    context: list[Json] = []
    for before, step in zip([None, *steps], steps, strict=False):
        follows_summary = before and before["source"] == "system" and step["source"] == "user"
        is_marked = NEW_CONTEXT.keys() <= step.get("extra", {}).keys()
        if is_marked or (types and step["source"] != "agent" and not follows_summary):
            yield context
            context = []
        context.append(step)
    yield context


def _messages(step: Json, types: bool) -> Iterator[Json]:
    """An agent that `types` has its commands in the text: its tool calls are only our reading."""
    if step["source"] != "agent":
        yield {"role": step["source"], "content": step["message"]}
        return
    message = {"role": "assistant", "content": step["message"]}
    if is_replayed(step):  # It is context, and must not be trained on.
        message["weight"] = 0
    if reasoning := step.get("reasoning_content"):
        message["reasoning_content"] = reasoning
    if calls := not types and step.get("tool_calls"):
        message["tool_calls"] = [*map(_call, calls)]
    yield message
    for result in results_of(step):
        if calls:
            yield {
                "role": "tool",
                "tool_call_id": result["source_call_id"],
                "content": result["content"],
            }
        else:
            yield {"role": "user", "content": result["content"]}


def _call(call: Json) -> Json:
    function = {"name": call["function_name"], "arguments": json.dumps(call["arguments"])}
    return {"id": call["tool_call_id"], "type": "function", "function": function}
