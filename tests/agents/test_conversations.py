"""An agent's side calls and sub-agents, in its trajectory and in the export."""

import json

import pytest

from support.atif import atif_errors
from support.cli import details, evaluate, tbench
from support.model_server import Answer, ModelServer, calls
from support.tasks import harbor_task

pytestmark = pytest.mark.usefixtures("native")

AGENT = """
from openai import AsyncOpenAI

def said(text, role="user"):
    return {"role": role, "content": text}

class Agent:
    async def run(self, context):
        client = AsyncOpenAI(base_url=context.base_url, api_key=context.api_key)

        async def turn(history, *tools):
            declared = [{"type": "function", "function": {"name": name}} for name in tools]
            create = client.chat.completions.create
            reply = await create(model="m", messages=history, tools=declared)
            message = reply.choices[0].message
            made = [call.model_dump() for call in message.tool_calls or ()]
            made_any = {"tool_calls": made} if made else {}
            history.append(said(message.content, "assistant") | made_any)
            history += [said("Result.", "tool") | {"tool_call_id": call["id"]} for call in made]

        await turn([said("Give a title.", "system"), said(context.instruction)])
        main = [said("Work.", "system"), said(context.instruction)]
        await turn(main, "spawn")
        sub = [said("Help.", "system"), said("Like so?"), said("So.", "assistant"), said("Look.")]
        for _ in range(4):
            await turn(sub, "look")
        await turn([*main, said("Sum it up.")], "spawn")
        await turn(main, "spawn")
        await turn(main, "spawn")
        await context.write("answer", "42")
"""


def test_each_conversation_is_kept_and_exported_as_the_model_saw_it(tmp_path):
    harbor_task(tmp_path / "task")
    (tmp_path / "mine.py").write_text(AGENT)

    def sampled(answer, prompt, *completion):
        return Answer(answer.text, calls=answer.calls, token_ids=(prompt, list(completion)))

    script = [
        sampled(Answer("A title"), [9], 8),
        sampled(calls("spawn"), [1], 2),
        *[calls("look")] * 3,
        sampled(Answer("Seen."), [7], 6),
        "A summary",
        sampled(calls("spawn"), [1, 2, 3], 4),
        sampled(Answer("Done."), [1, 2, 3, 4, 5], 6),
    ]
    with ModelServer(script) as server:
        run = evaluate("task", "mine.py:Agent", "m", "--model-base-url", server.url, cwd=tmp_path)[
            "run_dir"
        ]
    [attempt] = details(run, "task")["attempts"]
    trajectory = attempt["trajectory"]
    assert atif_errors([trajectory], tmp_path) == [[]]
    assert [step["source"] for step in trajectory["steps"]] == ["system", "user", *["agent"] * 3]
    assert (attempt["metrics"]["turns"], trajectory["final_metrics"]["total_prompt_tokens"]) == (
        9,
        720,
    )

    lines = [*map(json.loads, tbench("export", run, cwd=run).stdout.splitlines())]
    assert [line.get("conversation") for line in lines] == [None, "side-1", "side-2", "side-3"]
    for line, last in zip(lines, (8, 0, 5, 6), strict=True):
        asked = server.requests[last].body
        assert line["messages"][:-1] == asked["messages"]
        names = [
            [tool["function"]["name"] for tool in each.get("tools", ())] for each in (line, asked)
        ]
        assert names[0] == names[1]
    assert [segment["loss_mask"] for segment in lines[0]["segments"]] == [[0, 1] * 3]
    shown = tbench("show", run, "task", "--all", cwd=run).stdout
    assert "Turn 1 of 9, in the conversation side-1" in shown and "Turn 9 of 9\n" in shown
