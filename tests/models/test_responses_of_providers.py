"""How each kind of response is told from the others, and what the sender then does."""

import asyncio
import json
from contextlib import suppress

import pytest

from support.model_server import PROTOCOLS, Answer, Raw, Status, stream_of
from support.senders import Notes, opened, served
from terminalbench.core.errors import Fault
from terminalbench.models.failures import Cause, diagnose
from terminalbench.models.model import ContextOverflow, Message, Tool

HELLO = [Message("user", "Hello")]
TOOLS = [Tool("bash", "Runs it.", {"type": "object"})]
BILLING = "You exceeded your current quota, please check your plan and billing details."


def coded(code, message="", **more):
    return json.dumps({"error": {"code": code, "message": message, **more}})


ERRORS = {
    Cause.OVERFLOW: [
        (400, "This model's maximum context length is 8192 tokens"),
        (400, "prompt is too long: 200001 tokens > 200000 maximum"),
        (400, "input length and `max_tokens` exceed context limit"),
        (400, coded(400, type="exceed_context_size_error")),
        (400, "Input length (9000 tokens) exceeds the maximum allowed length (8186 tokens)."),
        (422, "Input validation error: `inputs` tokens + `max_new_tokens` must be <= 4096."),
        (422, "Input validation error: `inputs` must have less than 4096 tokens. Given: 5000"),
        (400, '[{"error": {"message": "The input token count exceeds the maximum number"}}]'),
        (400, coded(400, "Provider returned error", metadata={"raw": "prompt is too long"})),
        (200, coded("context_length_exceeded", type="invalid_request_error")),
        (413, ""),
    ],
    Cause.SHARED_CONTEXT: [(500, coded(500, "Context size has been exceeded."))],
    Cause.REFUSAL: [
        (403, "Your input was flagged by moderation"),
        (403, coded(403, metadata={"error_type": "content_policy_violation"})),
        (403, coded(403, metadata={"flagged_input": "insufficient balance; the context size"})),
        (403, coded("misalignment_policy_violation")),
        (403, '{"code": "x", "error": "Content violates usage guidelines."}'),
        (400, "Output blocked by content filtering policy"),
        (400, coded("content_filter")),
        (400, coded("data_inspection_failed")),
        (400, "Content Exists Risk"),
        (200, coded("invalid_prompt")),
        (200, coded("cyber_policy")),
    ],
    Cause.GARBLED: [(500, "The model produced output that does not match the expected x format")],
    Cause.TRANSIENT: [
        (429, f"{BILLING} Please retry in 30.6s."),
        (429, "Too many tokens for your context window tier, please wait"),
        (402, coded(402, metadata={"reason": "in_flight_budget_exhausted"})),
        (200, coded("rate_limit_exceeded", type="invalid_request_error")),
        (200, coded("server_error")),
        (200, coded(502, "Provider disconnected")),
        (200, coded(None, type="overloaded_error")),
        (503, "Loading model"),
    ],
    Cause.THROTTLED_OR_QUOTA: [(429, coded("insufficient_quota", f"{BILLING} #token-limit"))],
    Cause.QUOTA: [
        (429, coded("insufficient_quota", f"{BILLING} See platform.openai.com")),
        (429, coded("project_spend_limit_exceeded", type="insufficient_quota")),
        (
            429,
            coded(
                None,
                type="rate_limit_error",
                details={"error_code": "enforced_spend_limit_reached"},
            ),
        ),
        (400, "Your credit balance is too low"),
        (403, "Your team has either used all available credits or reached its limit."),
        (402, ""),
    ],
    Cause.KEY: [(400, "API key not valid"), (400, "Incorrect API key provided"), (401, "")],
    Cause.FORBIDDEN: [(403, "Denied")],
    Cause.UNKNOWN_MODEL: [
        (400, "x is not a valid model ID"),
        (404, "model: x"),
        (404, "No endpoints found matching your guardrail restrictions"),
    ],
    Cause.NO_ROUTE: [
        (404, '{"detail": "Not Found"}'),
        (404, "This model is only supported in v1/responses and not in v1/chat/completions."),
    ],
    Cause.PARAMETER: [(400, "Unsupported value: 'temperature'")],
    Cause.REQUEST: [(200, coded("invalid_base64_image")), (500, "Jinja Exception: roles must")],
}


@pytest.mark.parametrize(
    ("status", "body", "cause"), [(*error, cause) for cause in ERRORS for error in ERRORS[cause]]
)
def test_errors_as_servers_word_them(status, body, cause):
    assert diagnose(status, body, ["temperature"]) is cause


def choice(**fields):
    return Raw(json.dumps({"choices": [fields]}).encode())


@pytest.mark.parametrize(
    ("protocol", "answer"),
    [
        *((protocol, Answer("No.", refused=True)) for protocol in PROTOCOLS),
        ("openai-chat", choice(message={"content": None, "refusal": "No."})),
        ("openai-chat", choice(finish_reason="content_filter: PROHIBITED_CONTENT")),
        (
            "openai-responses",
            Raw(b'{"output": [{"type": "message", "content": [{"refusal": "No"}]}]}'),
        ),
        ("openai-chat", Status(400, "Blocked.", "content_policy_violation")),
        ("anthropic", Status(403, "Your input was flagged.")),
    ],
)
async def test_a_refusal_is_known_at_once(protocol, answer):
    async with served([answer], protocol) as (sender, server):
        assert (await sender.complete(HELLO)).refused and server.count == 1


@pytest.mark.parametrize("status", [400, 403])
async def test_a_block_in_unknown_words_is_told_from_a_mistake_by_other_words(status):
    def script(messages):
        return Status(status, "Nej.") if messages[0]["content"] == "Hello" else "OK"

    async with opened(script, "openai-chat") as (model, server):
        sender = await model.sender(notes := Notes())
        assert (await sender.complete(HELLO, TOOLS)).refused and notes.charged.calls == 1
        assert server.requests[1].body["tools"] == server.requests[0].body["tools"]
    async with served(lambda _: Status(status, "Nej.")) as (sender, _):
        with pytest.raises(Fault) as raised:
            await sender.complete(HELLO)
    assert raised.value.stops_run


@pytest.mark.parametrize(
    "trouble",
    [
        Answer("half", finish_reason="error"),
        Answer("half", finish_reason="abort"),
        Answer("half a reply, and then nothing", events=2),
        choice(message={"content": "half"}, finish_reason="error"),
        choice(message={"content": "half"}, error={"code": 502, "message": "gone"}),
        stream_of({"choices": [{"delta": {"content": "a"}}]}, {"error": {"code": 500}}),
        Status(402, "Wait for the others.", headers={"Retry-After": "0.01"}),
        Status(429, BILLING, "insufficient_quota"),
    ],
)
async def test_a_failure_that_looks_like_a_reply_or_an_empty_account_is_tried_again(trouble):
    async with opened([trouble, "whole"], "openai-chat") as (model, _):
        sender = await model.sender(notes := Notes())
        assert (await sender.complete(HELLO)).text == "whole" and len(notes.failures) == 1


async def test_a_refusal_in_unknown_words_that_does_not_recur_was_a_passing_failure():
    async with served([Status(400, "Provider returned error"), "OK", "whole"]) as (sender, _):
        assert (await sender.complete(HELLO)).text == "whole"


async def test_a_quota_that_does_not_come_back_stops_the_run():
    async with served(lambda _: Status(429, BILLING, "insufficient_quota")) as (sender, _):
        with pytest.raises(Fault, match="quota is used up") as raised:
            await sender.complete(HELLO)
    assert raised.value.stops_run


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_a_slow_reply_outlasts_the_timeout_while_it_keeps_coming(protocol):
    slow = Answer("word " * 100, pace=0.05)
    async with served([slow], protocol, request_timeout=1, max_retries=0) as (sender, _):
        assert (await sender.complete(HELLO)).text == slow.text


async def test_llama_cpps_shared_context_is_full_only_for_a_request_that_was_alone():
    full = Status(500, "Context size has been exceeded.")
    async with served([full]) as (sender, _):
        with pytest.raises(ContextOverflow):
            await sender.complete(HELLO)
    async with served([full, full, "a", "a"]) as (sender, _):
        replies = await asyncio.gather(sender.complete(HELLO), sender.complete(HELLO))
    assert [reply.text for reply in replies] == ["a", "a"]


@pytest.mark.parametrize(("context", "turns"), [(1500, 4), (2048, 6), (None, 12)])
async def test_a_prompt_that_the_server_cut_is_a_full_context(context, turns):
    def script(messages):
        """As Ollama does, it drops the oldest messages."""
        sizes = [len(message["content"]) // 4 for message in messages]
        while context and sum(sizes) > context:
            del sizes[0]
        return Answer("ok", prompt_tokens=sum(sizes))

    history = []
    async with served(script) as (sender, _):
        with suppress(ContextOverflow):
            while len(history) < 24:
                asked = Message("user", f"{len(history)} " + "some words " * 120)
                history += [asked, (await sender.complete([*history, asked])).message]
    assert len(history) // 2 == turns


async def test_a_first_prompt_cut_to_a_usual_size_is_noticed_but_made_up_counts_are_not():
    long = [Message("user", "word " * 9000)]
    async with served(lambda _: Answer("ok", prompt_tokens=2050)) as (sender, _):
        with pytest.raises(ContextOverflow, match="cut the prompt to 2050"):
            await sender.complete(long)
    async with served(lambda _: Answer("ok", prompt_tokens=700)) as (sender, _):
        first = await sender.complete(HELLO)
        assert (await sender.complete([*HELLO, first.message, *long])).text == "ok"


@pytest.mark.parametrize("protocol", PROTOCOLS[:2])
async def test_arguments_that_are_not_json_go_back_as_json(protocol):
    async with served([Answer("", calls=[("bash", '{"a": ')]), "b"], protocol) as (sender, server):
        reply = await sender.complete(HELLO, TOOLS)
        told = Message("tool", "Not JSON.", call_id=reply.calls[0].id)
        await sender.complete([*HELLO, reply.message, told], TOOLS)
    assert reply.calls[0].is_malformed
    assert json.dumps(json.dumps({"input": '{"a": '})) in json.dumps(server.requests[1].body)


@pytest.mark.parametrize(
    ("protocol", "params", "complaint", "key", "value"),
    [
        (
            "openai-chat",
            {},
            "stream_options: Extra inputs are not permitted",
            "stream_options",
            None,
        ),
        (
            "openai-chat",
            {},
            "Your organization must be verified to stream this model",
            "stream",
            None,
        ),
        (
            "openai-chat",
            {"return_token_ids": True},
            "return_token_ids is not supported with streaming on /v1/chat/completions.",
            "stream",
            None,
        ),
        (
            "openai-chat",
            {"max_tokens": 9},
            "'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead.",
            "max_completion_tokens",
            9,
        ),
        ("anthropic", {}, "max_tokens: 32000 > 8192, which is the maximum", "max_tokens", 8192),
    ],
)
async def test_what_a_server_asks_to_have_changed_stays_changed(
    protocol, params, complaint, key, value
):
    async with served([Status(400, complaint), "a", "b"], protocol, **params) as (sender, server):
        assert [(await sender.complete(HELLO)).text for _ in "ab"] == ["a", "b"]
    assert [request.body.get(key) == value for request in server.requests] == [False, True, True]


async def test_a_limit_that_the_user_set_is_not_changed():
    complaint = Status(400, "max_tokens: 99999 > 8192, which is the maximum")
    async with served([complaint], "anthropic", max_tokens=99_999) as (sender, _):
        with pytest.raises(Fault, match="Check --model-params"):
            await sender.complete(HELLO)


async def test_tools_go_over_responses_for_a_model_that_says_so():
    complaint = "Function tools with reasoning_effort are not supported. Use /v1/responses."
    script = [Status(400, complaint), "a", "b"]
    async with served(script, None, reasoning_effort="high") as (sender, server):
        assert [(await sender.complete(HELLO, TOOLS)).text for _ in "ab"] == ["a", "b"]
    assert [request.protocol for request in server.requests] == [PROTOCOLS[0], *[PROTOCOLS[1]] * 2]
