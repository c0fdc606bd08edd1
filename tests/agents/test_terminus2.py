import asyncio
from contextlib import asynccontextmanager

import pytest
from pydantic import ValidationError

from support.atif import atif_errors
from support.model_server import (
    HANG,
    OVERFLOW,
    PROTOCOLS,
    Answer,
    ModelServer,
    json_reply,
    types_then_finishes,
    xml_reply,
)
from support.trials import open_trial
from terminalbench.agents.terminus2 import prompts
from terminalbench.agents.terminus2.agent import Terminus2
from terminalbench.agents.terminus2.params import Terminus2Params
from terminalbench.core.errors import UsageError
from terminalbench.models.client import Model
from terminalbench.models.settings import resolve_model
from terminalbench.models.usage import Usage
from terminalbench.trial.outcome import BudgetSpent, StopReason
from terminalbench.trial.settings import TrialSettings

SOLVE = "echo 'Hello, terminal!' > hello.txt\n"
DONE = json_reply(done=True)
WAIT = json_reply()
PAUSE = 0.5
"""Ample for a shell's built-in command on a busy machine."""


@asynccontextmanager
async def scripted(script, protocol="openai-chat", model_params=None, **params):
    with ModelServer(script) as server:
        model = Model(
            resolve_model(
                "scripted", protocol=protocol, base_url=server.url, params=model_params, environ={}
            )
        )
        try:
            yield Terminus2(model, Terminus2Params(**params)), server
        finally:
            await model.aclose()


@pytest.fixture
def play(tmp_path):
    """Runs a script on `hello-file`. Gives the attempt and the server's requests."""

    async def play(script, protocol="openai-chat", **params):
        async with (
            scripted(script, protocol, **params) as (agent, server),
            open_trial("hello-file", tmp_path) as trial,
        ):
            return await trial.finish(await agent.run(trial)), server.requests

    return play


def last(request):
    return request.messages[-1]["content"]


def sources(attempt):
    return [step["source"] for step in attempt.trajectory["steps"]]


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize(("parser", "reply"), [("json", json_reply), ("xml", xml_reply)])
async def test_it_solves_a_demo_task(play, protocol, parser, reply):
    script = types_then_finishes(SOLVE, reply=reply, duration=PAUSE)
    attempt, requests = await play(script, protocol, parser_name=parser)
    assert (attempt.reward, attempt.stop_reason) == (1, StopReason.COMPLETED)
    assert (attempt.metrics.turns, attempt.metrics.prompt_tokens) == (3, 240)
    assert {request.protocol for request in requests} == {protocol}
    assert [message["role"] for message in requests[1].messages] == ["user", "assistant", "user"]
    assert "Create a file named `hello.txt`" in last(requests[0])
    assert SOLVE.strip() in last(requests[1])


async def test_completion_needs_two_claims_in_a_row_with_bad_replies_not_counting(play):
    second_claim = json_reply(SOLVE, done=True, duration=PAUSE)
    attempt, requests = await play([DONE, WAIT, DONE, "oops", second_claim])
    assert (attempt.reward, attempt.stop_reason) == (1, StopReason.COMPLETED)
    assert ["To confirm" in last(request) for request in requests] == [0, 1, 0, 1, 0]


async def test_bad_replies_are_corrected_run_nothing_and_use_up_turns(play):
    solve = json_reply(SOLVE)
    script = [solve.replace("}]", "},]"), "", Answer(solve[:-1], truncated=True), f"Sure! {WAIT}"]
    attempt, requests = await play([*script, WAIT], max_turns=5)
    assert (attempt.reward, attempt.stop_reason) == (0, StopReason.MAX_TURNS)
    told = [last(request) for request in requests[1:]]
    for text, expected in zip(told, ["not valid", "no JSON", "cut off", "alone"], strict=True):
        assert expected in text


async def test_a_whole_xml_response_counts_even_if_the_reply_ran_on_to_the_limit(play):
    whole = Answer(xml_reply(SOLVE, duration=PAUSE) + " and then", truncated=True)
    part = Answer(xml_reply("rm hello.txt\n").removesuffix("</response>"), truncated=True)
    attempt, _ = await play([whole, part], parser_name="xml", max_turns=2)
    assert attempt.reward == 1


async def test_long_output_is_cut_in_the_middle(play):
    flood = json_reply("printf '%s\\n' {1..900}\n", duration=PAUSE)
    _, requests = await play([flood, WAIT], max_turns=2, max_observation_bytes=500)
    head, _, tail = last(requests[1]).partition("bytes left out")
    assert "\n1\n2\n" in head
    assert "\n900\n" in tail
    assert len(head + tail) < 600


async def test_a_shell_that_exits_ends_the_work_which_is_still_graded(play):
    attempt, requests = await play([json_reply(SOLVE + "exit\n", duration=30)])
    assert (attempt.reward, attempt.stop_reason, len(requests)) == (1, StopReason.SHELL_EXITED, 1)


@pytest.mark.parametrize("interleaved", [False, True])
async def test_reasoning_is_recorded_and_sent_back_only_if_asked(play, interleaved):
    script = [Answer(DONE, reasoning="my thought"), DONE]
    attempt, requests = await play(script, "anthropic", interleaved_thinking=interleaved)
    assert attempt.trajectory["steps"][1]["reasoning_content"] == "my thought"
    assert ("my thought" in repr(requests[1].body)) is interleaved


HAND_OVER = ["the summary", "the questions", "the answers"]


async def test_a_nearly_full_context_is_handed_over(play, tmp_path):
    full = Answer(json_reply("echo $((6*7))x\n", duration=PAUSE), prompt_tokens=95_000)
    script = [WAIT, full, *HAND_OVER, "oops", json_reply(SOLVE, "", done=True), DONE]
    attempt, requests = await play(script, context_limit=100_000)
    assert attempt.stop_reason is StopReason.COMPLETED
    summarise, ask, answer, resumed = requests[2:6]
    assert [len(request.messages) for request in (summarise, ask, answer, resumed)] == [5, 1, 7, 3]
    assert "the summary" in last(ask)
    assert "the questions" in last(answer)
    assert resumed.messages[0]["content"].startswith(last(requests[0]))
    assert "the answers" in last(resumed)
    assert "42x" in last(resumed), "the output that the model had not seen yet"
    assert (attempt.metrics.turns, attempt.metrics.calls) == (5, 8)
    assert sources(attempt)[:6] == ["user", "agent", "agent", "system", "user", "agent"]
    assert atif_errors([attempt.trajectory], tmp_path) == [[]]


async def test_a_small_context_is_not_summarised_until_it_fills(play):
    attempt, _ = await play([WAIT, WAIT, DONE, DONE], context_limit=4096)
    assert (attempt.stop_reason, attempt.metrics.calls) == (StopReason.COMPLETED, 4)


async def test_a_refused_context_is_summarised_from_a_shorter_history(play):
    long = WAIT.replace('"a"', f'"{"a" * 5000}"')
    attempt, requests = await play([WAIT, WAIT, long, OVERFLOW, *HAND_OVER, DONE, DONE])
    assert attempt.stop_reason is StopReason.COMPLETED
    assert (len(requests[3].messages), len(requests[4].messages)) == (7, 5)


@pytest.mark.parametrize(("after", "noted"), [("the note", True), (OVERFLOW, False)])
async def test_when_no_summary_fits_it_starts_again(play, after, noted):
    attempt, requests = await play([WAIT, WAIT, OVERFLOW, OVERFLOW, after, DONE, DONE])
    assert attempt.stop_reason is StopReason.COMPLETED
    [opening] = requests[5].messages
    assert "already begun" in opening["content"]
    assert "hello.txt" in opening["content"]
    assert ("the note" in opening["content"]) is noted


@pytest.mark.parametrize(("summarise", "calls"), [(True, 4), (False, 2)])
async def test_a_context_that_cannot_fit_is_an_ending_and_is_graded(play, summarise, calls):
    script = [json_reply(SOLVE, duration=PAUSE), *[OVERFLOW] * 9]
    attempt, requests = await play(script, enable_summarize=summarise)
    assert (attempt.reward, attempt.stop_reason) == (1, StopReason.CONTEXT_LIMIT)
    assert (attempt.fault, len(requests)) == (None, calls)
    assert "too long" in attempt.trajectory["steps"][-1]["message"]


@pytest.mark.parametrize("ending", [HANG, json_reply("sleep 99\n", duration=60)])
async def test_cancelling_in_mid_turn_keeps_every_token(tmp_path, ending):
    turns = 3 if ending is HANG else 4
    async with (
        scripted([WAIT, WAIT, WAIT, ending]) as (agent, server),
        open_trial("hello-file", tmp_path) as trial,
    ):
        running = asyncio.create_task(agent.run(trial))
        while (server.count, trial.trajectory.turns) != (4, turns) and not running.done():
            await asyncio.sleep(0.01)
        running.cancel()
        with pytest.raises(asyncio.CancelledError):
            await running
    assert trial.trajectory.usage == Usage(80 * turns, 20 * turns, cost_usd=None, calls=turns)


async def test_a_cost_limit_holds_in_the_middle_of_a_summary(tmp_path):
    a_dollar_a_call = {"prices": {"input": 0, "output": 50_000}}
    script = [WAIT, WAIT, OVERFLOW, *HAND_OVER]
    async with (
        scripted(script, model_params=a_dollar_a_call) as (agent, server),
        open_trial("hello-file", tmp_path, TrialSettings(max_trial_cost=2.5)) as trial,
    ):
        with pytest.raises(BudgetSpent):
            await agent.run(trial)
    assert (server.count, trial.trajectory.usage.cost_usd) == (4, 3)


async def test_each_run_on_a_trial_is_a_new_conversation_in_the_same_trajectory(tmp_path):
    async with (
        scripted([WAIT, DONE, DONE, DONE], max_turns=2) as (agent, server),
        open_trial("hello-file", tmp_path) as trial,
    ):
        reasons = [await agent.run(trial), await agent.run(trial)]
    assert reasons == [StopReason.MAX_TURNS, StopReason.COMPLETED]
    assert [len(request.messages) for request in server.requests] == [1, 3, 1, 3]
    assert trial.trajectory.turns == 4


async def test_one_agent_serves_trials_at_once(tmp_path):
    async def attempt(agent, name):
        async with open_trial("hello-file", tmp_path / name) as trial:
            return await trial.finish(await agent.run(trial))

    async with scripted(types_then_finishes(SOLVE, duration=PAUSE)) as (agent, _):
        attempts = await asyncio.gather(*(attempt(agent, name) for name in "abc"))
    assert [(a.reward, a.metrics.turns) for a in attempts] == [(1, 3)] * 3


@pytest.mark.parametrize(
    "content",
    [
        b'Say {"a": {"b": 1}}\n{instruction}\n{terminal_state}',
        b'\xef\xbb\xbfSay {{"a": {{"b": 1}}}}\r\n{instruction}\r\n{terminal_state}',
    ],
)
async def test_a_template_of_ones_own(play, tmp_path, content):
    (path := tmp_path / "my prompt.txt").write_bytes(content)
    _, requests = await play([WAIT], prompt_template=path, max_turns=1)
    assert last(requests[0]).startswith('Say {"a": {"b": 1}}\nCreate a file')


def test_braces_in_a_task_stay_text():
    assert prompts.render("{{}}{instruction}", "{terminal_state} {{", "") == "{}{terminal_state} {{"


def test_the_digest_follows_the_wording():
    digests = [
        Terminus2(None, Terminus2Params(**params)).prompt_digest
        for params in ({}, {"max_turns": 1}, {"parser_name": "xml"})
    ]
    assert digests[0] == digests[1] != digests[2]


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (None, "cannot be read"),
        (b"{instruction}", "must hold {terminal_state}"),
        (b"{{instruction}} {{terminal_state}}", "single braces"),
        ("{instruction}".encode("utf-16"), "not UTF-8"),
        pytest.param(b" " * 1_000_001, "over 1,000,000 bytes", id="huge"),
    ],
)
def test_a_bad_template_is_named_before_anything_runs(tmp_path, content, problem):
    path = tmp_path / "prompt.txt"
    if content:
        path.write_bytes(content)
    with pytest.raises(UsageError, match=f"prompt.txt .*{problem}"):
        Terminus2(None, Terminus2Params(prompt_template=path))


@pytest.mark.parametrize(
    ("params", "problem"),
    [
        ({"max_turn": 5}, "max_turn\n"),
        ({"max_turns": 0}, "max_turns"),
        ({"timeout": float("inf")}, "timeout"),
        ({"temperature": 0.7}, "move it to --model-params"),
    ],
)
def test_bad_parameters_are_refused(params, problem):
    with pytest.raises(ValidationError, match=problem):
        Terminus2Params(**params)
