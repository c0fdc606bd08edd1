"""Our harnesses, rolled out against a server that gives token ids as vLLM does."""

import asyncio
import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import terminalbench as tb
from support.gpus import describe_gpus
from support.model_server import (
    HANG,
    Answer,
    ModelServer,
    calls,
    calls_then_finishes,
    json_reply,
    types_then_finishes,
)
from support.tasks import SOLVE, harbor_task

pytestmark = pytest.mark.usefixtures("native")

NAMED = """
[ "$(cat answer)" = 42 ] && n=1 || n=0
echo "{\\"reward\\": $n, \\"style\\": 0.5}" > /logs/verifier/reward.json
"""


def with_tokens(script):
    """A token is a byte, so a prompt extends the one before only if its history is the same."""

    def turn(text):
        return [*text.encode(), 256]

    def answer(messages):
        given = script(messages)
        given = Answer(given) if isinstance(given, str) else given
        prompt = [token for message in messages for token in turn(message["content"])]
        return replace(given, token_ids=(prompt, turn(given.text)))

    return answer


def assert_exact(segments, answers):
    """Each reply is under the mask once, after just its own prompt and with its own logprobs."""
    found = []
    for segment in segments:
        ids, mask = segment.token_ids, segment.loss_mask
        assert segment.logprobs == [
            -id / 100 if m else None for id, m in zip(ids, mask, strict=True)
        ]
        edges = [
            n for n, pair in enumerate(zip([0, *mask], [*mask, 0], strict=True)) if sum(pair) == 1
        ]
        found += [(ids[:a], ids[a:b]) for a, b in zip(edges[::2], edges[1::2], strict=True)]
    assert sorted(found) == sorted(answer.token_ids for answer in answers)


async def roll_out(tmp_path, harness, script, **options):
    task = harbor_task(tmp_path / "task", test=NAMED)
    with ModelServer(script, protocols=["openai-chat"]) as server:
        async with tb.AgentPool(task, harness, "m", model_base_url=server.url, **options) as pool:
            return await pool.roll_out("task"), server


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("harness", "script"),
    [
        ("terminus2", types_then_finishes(f"{SOLVE}\n", duration=20)),
        ("tools", calls_then_finishes(calls("bash", command=SOLVE))),
        pytest.param(
            "codex", calls_then_finishes(calls("exec_command", cmd=SOLVE)), marks=pytest.mark.slow
        ),
        pytest.param(
            "claude_code",
            calls_then_finishes(calls("Bash", command=SOLVE)),
            marks=pytest.mark.exhaustive,
        ),
        pytest.param(
            "mini_swe_agent",
            calls_then_finishes(
                calls("bash", command=SOLVE),
                calls("bash", command="echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"),
            ),
            marks=pytest.mark.exhaustive,
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_the_segments_are_the_servers_tokens(tmp_path, harness, script):
    options = {"model_params": {"temperature": 0.7}, "results_dir": tmp_path / "kept"}
    options["harness_params"] = {"wait": "idle"} if harness == "terminus2" else {}
    rollout, server = await roll_out(tmp_path, harness, with_tokens(script), **options)
    assert (rollout.task_id, rollout.reward, rollout.rewards["style"]) == ("task", 1, 0.5)
    assert len(rollout.segments) == 1 < len(server.answers)
    assert_exact(rollout.segments, server.answers)
    for body in (request.body for request in server.requests):
        assert (body["return_token_ids"], body["logprobs"], body["temperature"]) == (
            True,
            True,
            0.7,
        )
    [kept] = tmp_path.glob("kept/task/*/result.json")
    assert json.loads(kept.read_text())["reward"] == 1


@pytest.mark.exhaustive
def test_the_example_of_the_docs_runs(tmp_path):
    page = (Path(__file__).parents[2] / "docs/trainers.md").read_text()
    example = re.findall(r"(?s)```python\n(.*?)```", page)[-1]
    greets = calls("exec_command", cmd="echo 'Hello, terminal!' > hello.txt")
    with ModelServer(with_tokens(calls_then_finishes(greets)), protocols=["openai-chat"]) as server:
        env = os.environ | {"OPENAI_BASE_URL": server.url}
        said = subprocess.check_output([sys.executable, "-c", example], cwd=tmp_path, env=env)
    assert said.decode().splitlines() == ["1.0 [7]"] * 2


class Branching:
    """It speaks Messages, branches its history, and asks a second model."""

    async def run(self, context):
        import aiohttp

        async def ask(access, *texts):
            roles = ["user", "assistant"] * len(texts)
            messages = [{"role": r, "content": t} for r, t in zip(roles, texts, strict=False)]
            body = {"model": access.model, "max_tokens": 9, "messages": messages}
            url, key = f"{access.base_url}/messages", {"x-api-key": access.api_key}
            async with aiohttp.request("POST", url, json=body, headers=key) as response:
                return (await response.json())["content"][0]["text"]

        first = await ask(context, context.instruction)
        await ask(context, context.instruction, first, "Aside.")
        await ask(context.extra_models["critic"], "Judge.")
        second = await ask(context, context.instruction, first, "Go on.")
        await ask(context, context.instruction, first, "Go on.", second, "End.")


async def test_a_branch_trains_shared_tokens_once_and_another_model_not_at_all(tmp_path):
    script = with_tokens(lambda messages: f"To {messages[-1]['content']}")
    params = {"extra_models": {"critic": "other"}}
    rollout, server = await roll_out(tmp_path, Branching, script, harness_params=params)
    assert (rollout.reward, len(rollout.segments)) == (0, 2)
    assert bytes(t for t in rollout.segments[0].token_ids if t < 256).endswith(b"To End.")
    assert_exact(rollout.segments, [a for a in server.answers if a.text != "To Judge."])


async def test_missing_tokens_are_an_error(tmp_path):
    done = json_reply(done=True)
    with pytest.raises(tb.UsageError, match=r"gave no token ids\. .*return_token_ids"):
        await roll_out(tmp_path, "terminus2", [done, done])
    with pytest.raises(tb.Fault, match="no token ids for one of its replies"):
        await roll_out(tmp_path, "terminus2", [Answer(done, token_ids=([1], [2])), done])


async def test_a_fault_is_raised_and_the_end_of_the_pool_stops_what_is_left(tmp_path):
    harbor_task(tmp_path / "tasks/broken", test="true")
    harbor_task(tmp_path / "tasks/slow", instruction="Think.")
    answers = with_tokens(lambda _: "Done.")
    with ModelServer(lambda m: HANG if "Think." in str(m) else answers(m)) as server:
        async with tb.AgentPool(
            tmp_path / "tasks", "tools", "m", model_base_url=server.url
        ) as pool:
            slow = asyncio.create_task(pool.roll_out("slow"))
            with pytest.raises(tb.Fault) as raised:
                await pool.roll_out("broken")
            with pytest.raises(tb.UsageError, match="Did you mean 'slow'"):
                await pool.roll_out("slo")
            with pytest.raises(tb.UsageError, match="has no task 0"):
                await pool.roll_out(0)
        await asyncio.wait([slow], timeout=10)
    assert raised.value.party == "verifier" and slow.cancelled()


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"k": 4}, "k is for a whole run"),
        ({"from_runs": ["results"]}, "from_runs is for a whole run"),
        ({"model_api_protocol": "anthropic"}, "only openai-chat"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(options, said):
    with pytest.raises(tb.UsageError, match=said):
        tb.AgentPool("demo", "codex", "m", **options)


async def test_rollouts_take_turns_on_one_gpu(tmp_path, monkeypatch):
    for name, value in (describe_gpus(tmp_path / "cdi") | {"CUDA_VISIBLE_DEVICES": "0"}).items():
        monkeypatch.setenv(name, value)
    one = 'network_mode = "no-network"\nworkdir = "/app"\ngpus = 1'
    task = harbor_task(tmp_path / "task", environment=one)
    with ModelServer(with_tokens(types_then_finishes("true\n", duration=0.2))) as server:
        options = {"model_base_url": server.url, "task_concurrency": 2}
        async with tb.AgentPool(task, "terminus2", "m", **options) as pool:
            await asyncio.gather(pool.roll_out("task"), pool.roll_out("task"))
    lengths = [len(request.messages) for request in server.requests]
    assert lengths == [1, 3, 5] * 2
