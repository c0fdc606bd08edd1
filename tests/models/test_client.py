import asyncio
import gzip
import json
import ssl
import subprocess
import sys
import time
import traceback
from email.utils import formatdate

import pytest

from support.model_server import (
    CUT_SHORT,
    DROP,
    ENDLESS,
    HANG,
    NOT_JSON,
    OVERFLOW,
    PROTOCOLS,
    Answer,
    ModelServer,
    Raw,
    Status,
)
from support.programs import require
from support.senders import KEY, Notes, served
from terminalbench.core.errors import Fault, Party
from terminalbench.models.client import Model
from terminalbench.models.failures import retry_after
from terminalbench.models.model import ContextOverflow, Message
from terminalbench.models.receiving import MAX_TEXT_CHARACTERS
from terminalbench.models.settings import resolve_model
from terminalbench.models.usage import Usage

ADAPTIVE = {"thinking": {"type": "adaptive"}, "output_config": {"effort": "high"}}
HELLO = [Message("user", "Hello")]


@pytest.fixture(params=PROTOCOLS)
def protocol(request):
    return request.param


async def fault_of(model):
    with pytest.raises(Fault) as raised:
        await model.complete(HELLO)
    assert raised.value.party is Party.MODEL
    assert KEY not in "".join(traceback.format_exception(raised.value))
    return raised.value


async def test_a_reply_with_its_reasoning_and_counts(protocol):
    answer = Answer("héllo", "hmm", prompt_tokens=100, completion_tokens=7, cached_tokens=60)
    history = [Message("user", "a"), Message("assistant", "b"), Message("user", "c \ud83d")]
    async with served([answer], protocol, temperature=0.5) as (model, server):
        reply = await model.complete(history)
    assert (reply.text, reply.reasoning, reply.truncated) == ("héllo", "hmm", False)
    assert reply.usage == Usage(100, 7, 60, cost_usd=None, calls=1)
    assert (model.endpoint.prices.priced, model.endpoint.context_limit) == (False, None)
    [request] = server.requests
    assert (request.protocol, request.key) == (protocol, KEY)
    assert [message["content"] for message in request.messages] == ["a", "b", "c ?"]
    assert request.body["temperature"] == 0.5
    assert "retry_delay" not in request.body


async def test_the_scripted_replies_are_what_the_sdks_describe():
    from anthropic.types import Message as AnthropicMessage
    from openai.types.chat import ChatCompletion
    from openai.types.responses import Response

    from support.model_replies import REPLIES

    for protocol, shape in zip(
        PROTOCOLS, (ChatCompletion, Response, AnthropicMessage), strict=True
    ):
        body = REPLIES[protocol](Answer("a", "b", truncated=True), "m")
        assert shape.model_validate(body).model == "m"


async def test_reasoning_goes_back_in_the_protocols_own_form(protocol):
    async with served([Answer("a", reasoning="my thought"), "b"], protocol) as (model, server):
        reply = await model.complete(HELLO)
        await model.complete([*HELLO, Message("assistant", reply.text, reply.verbatim), *HELLO])
    assert "my thought" in json.dumps(server.requests[1].body)
    assert [message["content"] for message in server.requests[1].messages] == [
        "Hello",
        "a",
        "Hello",
    ]


async def test_every_item_sent_over_responses_names_its_type():
    async with served(["a"], "openai-responses") as (model, server):
        await model.complete([*HELLO, Message("assistant", "b"), *HELLO])
    assert [item["type"] for item in server.requests[0].body["input"]] == ["message"] * 3


async def test_thoughts_left_in_the_text_become_reasoning():
    async with served(["<think>draft</think>final"]) as (model, _):
        reply = await model.complete(HELLO)
    assert (reply.reasoning, reply.text) == ("draft", "final")


@pytest.mark.parametrize(
    ("protocol", "expected"),
    [
        ("openai-chat", {"max_tokens": 9, "reasoning_effort": "high", "top_k": 3}),
        ("openai-responses", {"max_output_tokens": 9, "reasoning": {"effort": "high"}, "top_k": 3}),
        ("anthropic", {"max_tokens": 9, "top_k": 3} | ADAPTIVE),
    ],
)
async def test_common_parameters_get_each_protocols_name(protocol, expected):
    params = {"max_tokens": 9, "reasoning_effort": "high", "extra_body": {"top_k": 3}}
    async with served(["a", "b"], protocol, **params) as (model, server):
        await model.complete(HELLO)
        await model.complete(HELLO)
    for request in server.requests:
        ours = ("model", "messages", "input", "stream", "stream_options")
        sent = {k: v for k, v in request.body.items() if k not in ours}
        assert request.body["stream"] is True
        assert sent == expected


@pytest.mark.parametrize(("caching", "marks"), [(True, 1), (False, 0)])
async def test_anthropic_caches_up_to_the_last_message(caching, marks):
    history = [*HELLO, Message("assistant", "b"), *HELLO]
    async with served(["a"], "anthropic", prompt_caching=caching) as (model, server):
        await model.complete(history)
    sent = [json.dumps(turn).count("cache_control") for turn in server.requests[0].body["messages"]]
    assert sent == [0, 0, marks]


async def test_no_key_of_the_process_reaches_a_keyless_server(protocol, monkeypatch):
    for variable in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "ANTHROPIC_API_KEY"):
        monkeypatch.setenv(variable, KEY)
    async with served(["a"], protocol, key=None) as (model, server):
        assert (await model.complete(HELLO)).text == "a"
    assert KEY not in repr(server.requests)


async def test_a_prefix_is_dropped_only_for_a_server_that_does_not_know_it():
    async with served(lambda _: "a", name="openai/m", server={"model": "m"}) as (model, server):
        await model.complete(HELLO)
        await model.complete(HELLO)
    assert [request.body["model"] for request in server.requests] == ["openai/m", "m", "m"]


async def test_passing_troubles_are_retried(protocol):
    troubles = [
        *(Status(status) for status in (408, 429, 500, 504, 529)),
        *(CUT_SHORT, DROP, NOT_JSON, Raw(b""), Raw(b"[]"), Raw(b"{}"), Raw(b"[" * 100_000)),
        Raw(b'{"choices": [], "output": 1, "content": [1]}'),
        Raw(b'{"error": {"message": "upstream failed"}}'),
        Raw(b"not gzip", headers={"Content-Encoding": "gzip"}),
    ]
    async with served([*troubles, "at last"], protocol, max_retries=len(troubles)) as (model, _):
        reply = await model.complete(HELLO)
    assert (reply.text, reply.usage.calls) == ("at last", 1)


async def test_a_connection_that_the_server_did_not_keep_is_no_failure():
    async with served(["one", DROP, "two", DROP, DROP], max_retries=0) as (model, _):
        assert [(await model.complete(HELLO)).text for _ in range(2)] == ["one", "two"]
        assert "broke off" in (await fault_of(model)).message


async def test_a_hung_request_is_retried_and_then_a_fault(protocol):
    async with served(lambda _: HANG, protocol, request_timeout=0.05, max_retries=1) as (model, _):
        fault = await fault_of(model)
    assert "sent nothing for 0.05 s" in fault.message
    assert "after 2 tries" in fault.message
    assert not fault.stops_run


async def test_waits_double_and_honour_retry_after(monkeypatch):
    waits, sleep = [], asyncio.sleep
    monkeypatch.setattr("random.uniform", lambda low, _: low)
    monkeypatch.setattr("asyncio.sleep", lambda seconds: waits.append(seconds) or sleep(0))
    script = [Status(500), Status(500), Status(429, headers={"Retry-After": 17}), Status(504)]
    async with served([*script, Status(504)], retry_delay=1, max_retries=4) as (model, server):
        fault = await fault_of(model)
    assert [seconds for seconds in waits if seconds] == [1, 2, 17, 8]
    assert (server.count, fault.stops_run) == (5, False)
    assert "answered 504" in fault.message


def test_retry_after_in_every_spelling():
    assert retry_after({"retry-after-ms": "250", "retry-after": "1"}) == 0.25
    assert 900 < retry_after({"retry-after": formatdate(time.time() + 1000, usegmt=True)}) <= 1000
    assert [retry_after({"retry-after": odd}) for odd in ("", "soon", "nan", "-3")] == [0] * 4


@pytest.mark.parametrize(
    ("refusal", "fix"),
    [
        (Status(401, f"Incorrect API key provided: {KEY}"), "Check the key in --model-api-key"),
        (Status(404, "No such model"), "Check the model's name"),
        (Status(429, "You ran out.", "credit_balance_exhausted"), "quota is used up"),
        (Status(400, "Unsupported value: 'temperature'"), "Check --model-params"),
    ],
)
async def test_what_every_trial_would_meet_stops_the_run_at_once(protocol, refusal, fix):
    async with served([refusal, "unused"], protocol, temperature=0) as (model, server):
        fault = await fault_of(model)
    assert (fault.stops_run, server.count) == (True, 1)
    assert fix in fault.message


@pytest.mark.parametrize("answered_before", [False, True])
async def test_a_server_that_takes_no_words_stops_the_run_unless_it_once_did(answered_before):
    refusals = [Status(400, "Bad template\x1b[2J" + "!" * 9999)] * 2
    async with served(["a"] * answered_before + refusals) as (model, server):
        if answered_before:
            await model.complete(HELLO)
        fault = await fault_of(model)
    assert (fault.stops_run, server.count) == (not answered_before, 2 + answered_before)
    assert fault.message.isprintable()
    assert len(fault.message) < 600


@pytest.mark.parametrize("answered_before", [False, True])
async def test_a_server_that_never_answered_stops_the_run(protocol, answered_before):
    with ModelServer(["a"]) as server:
        params = {"retry_delay": 0}
        model = Model(
            resolve_model("m", protocol=protocol, base_url=server.url, params=params, environ={})
        )
        sender = await model.sender(Notes())
        if answered_before:
            await sender.complete(HELLO)
    fault = await fault_of(sender)
    await model.aclose()
    assert "could not be reached" in fault.message
    assert fault.stops_run is not answered_before


async def test_overflow_and_the_output_limit_are_distinct_outcomes(protocol):
    async with served([OVERFLOW, Answer("par", truncated=True)], protocol) as (model, _):
        with pytest.raises(ContextOverflow, match="too long"):
            await model.complete(HELLO)
        reply = await model.complete(HELLO)
    assert (reply.text, reply.truncated, reply.usage.completion_tokens) == ("par", True, 20)


async def test_a_redirect_is_followed_and_a_compressed_reply_is_read(protocol):
    packed = Raw(gzip.compress(b'{"error": "unpacked"}'), 400, {"Content-Encoding": "gzip"})
    moved = Raw(b"", 307, {"Location": "?moved"})
    async with served([moved, "there", packed, packed], protocol, max_retries=0) as (model, _):
        assert (await model.complete(HELLO)).text == "there"
        assert "unpacked" in (await fault_of(model)).message


@pytest.mark.parametrize(("bypass", "answer"), [("", "proxy"), ("127.0.0.1", "server")])
async def test_the_users_proxy_is_used_unless_bypassed(bypass, answer, monkeypatch):
    with ModelServer(["proxy"]) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url.removeprefix("http://").removesuffix("/v1"))
        monkeypatch.setenv("no_proxy", bypass)
        async with served(["server"]) as (model, _):
            assert (await model.complete(HELLO)).text == answer


async def test_a_certificate_must_be_one_that_the_user_trusts(tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    making = "req -x509 -nodes -newkey rsa:2048 -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    files = ("-keyout", key, "-out", certificate)
    subprocess.run([require("openssl"), *making.split(), *files], check=True, capture_output=True)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(certificate, key)
    async with served(["unheard"], server={"tls": tls}) as (model, _):
        assert "certificate verify failed" in (await fault_of(model)).message
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    async with served(["heard"], server={"tls": tls}) as (model, _):
        assert (await model.complete(HELLO)).text == "heard"


async def test_replies_are_bounded(protocol):
    script = [ENDLESS, "x" * (MAX_TEXT_CHARACTERS + 1), "half \ud83d"]
    async with served(script, protocol, max_retries=0) as (model, _):
        assert "over 8 MiB" in (await fault_of(model)).message
        long = await model.complete(HELLO)
        assert (len(long.text), long.truncated) == (MAX_TEXT_CHARACTERS, True)
        assert (await model.complete(HELLO)).text == "half ?"


@pytest.mark.parametrize(
    ("name", "params", "cost"),
    [
        ("gpt-5", {}, (600 * 1.25 + 400 * 0.125 + 100 * 10) / 1e6),
        ("openai/gpt-5", {}, (600 * 1.25 + 400 * 0.125 + 100 * 10) / 1e6),
        ("gpt-5", {"prices": {"input": 0, "output": 0}}, 0),
        ("mine", {"prices": {"input": 2, "output": 4}}, (1000 * 2 + 100 * 4) / 1e6),
        ("mine", {"prices": {"input": 2, "output": 4, "cache_read": 1}}, 2000 / 1e6),
    ],
)
async def test_cost(name, params, cost):
    answer = Answer("a", prompt_tokens=1000, completion_tokens=100, cached_tokens=400)
    async with served([answer], name=name, **params) as (model, _):
        assert (await model.complete(HELLO)).usage.cost_usd == pytest.approx(cost)
    assert model.endpoint.prices.priced


async def test_anthropics_cache_writes_are_counted_and_priced():
    counts = {"input_tokens": 10, "output_tokens": 100}
    counts |= {"cache_creation_input_tokens": 1000, "cache_read_input_tokens": 5000}
    body = Raw(json.dumps({"content": [], "usage": counts}).encode())
    async with served([body], "anthropic", name="claude-sonnet-4-5") as (model, _):
        usage = (await model.complete(HELLO)).usage
    assert (usage.prompt_tokens, usage.cached_tokens, model.endpoint.context_limit) == (
        6010,
        5000,
        200_000,
    )
    assert usage.cost_usd == pytest.approx((10 * 3 + 1000 * 3.75 + 5000 * 0.3 + 100 * 15) / 1e6)


async def test_a_reply_without_counts_has_an_unknown_cost_and_so_has_the_sum():
    body = Raw(b'{"choices": [{"message": {"content": null}}], "usage": null}')
    async with served([body, "a"], name="gpt-5") as (model, _):
        unknown, known = [(await model.complete(HELLO)).usage for _ in range(2)]
    assert known.cost_usd > 0
    assert Usage() + known + unknown == Usage(80, 20, 0, cost_usd=None, calls=2)


async def test_one_cancelled_caller_does_not_disturb_the_others(protocol):
    async with served(lambda messages: messages[0]["content"], protocol) as (model, _):
        calls = [asyncio.create_task(model.complete([Message("user", str(n))])) for n in range(20)]
        await asyncio.sleep(0)
        calls[0].cancel()
        replies = await asyncio.gather(*calls[1:])
    assert [reply.text for reply in replies] == [str(n) for n in range(1, 20)]


def test_nothing_heavy_is_imported_before_first_use():
    code = (
        "import sys, terminalbench.models.client, terminalbench.agents.terminus2.agent;"
        "print(*{'openai', 'anthropic', 'genai_prices', 'httpx2'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []
