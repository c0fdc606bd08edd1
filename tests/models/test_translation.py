"""The official SDKs as clients of the gateway, on a server of each other protocol."""

import json

import anthropic
import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from support.model_server import OVERFLOW, PROTOCOLS, Answer, Status, stream_of
from support.senders import gateway_to

PAIRS = [(client, server) for client in PROTOCOLS for server in PROTOCOLS if client != server]
SCHEMA = {"type": "object", "properties": {"command": {"type": "string"}}}
PIXELS = "iVBORw0KGgo="
IMAGE = f"data:image/png;base64,{PIXELS}"
COUNTS = {"prompt_tokens": 700, "cached_tokens": 300, "completion_tokens": 9}
API_ERRORS = (openai.APIStatusError, anthropic.APIStatusError)


class Chat:
    """Each of these keeps a conversation as a program would, and gives a reply's facts."""

    def __init__(self, access):
        self.client = openai.AsyncOpenAI(**access)
        shown = [
            {"type": "text", "text": "Look."},
            {"type": "image_url", "image_url": {"url": IMAGE}},
        ]
        self.history = [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": shown},
        ]

    async def ask(self, streams, **more):
        tools = [{"type": "function", "function": {"name": "bash", "parameters": SCHEMA}}]
        given = {"model": "x", "messages": self.history, "tools": tools, **more}
        if streams:
            state, options = ChatCompletionStreamState(), {"include_usage": True}
            create = self.client.chat.completions.create
            async for chunk in await create(**given, stream=True, stream_options=options):
                state.handle_chunk(chunk)
            reply = state.current_completion_snapshot
        else:
            reply = await self.client.chat.completions.create(**given)
        message, usage = reply.choices[0].message, reply.usage
        calls = message.tool_calls or []
        made = [
            call.model_dump(include={"id": 1, "type": 1, "function": {"name", "arguments"}})
            for call in calls
        ]
        self.history.append({"role": "assistant", "content": message.content, "tool_calls": made})
        self.history += [
            {"role": "tool", "tool_call_id": c.id, "content": "Listed."} for c in calls
        ]
        return {
            "text": message.content,
            "reasoning": getattr(message, "reasoning_content", ""),
            "calls": [(call.function.name, json.loads(call.function.arguments)) for call in calls],
            "counts": (
                usage.prompt_tokens,
                usage.prompt_tokens_details.cached_tokens,
                usage.completion_tokens,
            ),
            "ending": {"length": "cut", "content_filter": "refused"}.get(
                reply.choices[0].finish_reason
            ),
        }


class Responses:
    def __init__(self, access):
        self.client = openai.AsyncOpenAI(**access)
        shown = [
            {"type": "input_text", "text": "Look."},
            {"type": "input_image", "image_url": IMAGE},
        ]
        self.history = [{"role": "user", "content": shown}]

    async def ask(self, streams, **more):
        tools = [{"type": "function", "name": "bash", "parameters": SCHEMA}]
        given = {"model": "x", "instructions": "Be brief.", "input": self.history, "tools": tools}
        if streams:
            async with self.client.responses.stream(**given | more) as stream:
                events = [event async for event in stream]
            reply = events[-1].response
            deltas = [e.delta for e in events if e.type == "response.output_text.delta"]
            assert "".join(deltas) == reply.output_text
        else:
            reply = await self.client.responses.create(**given | more)
        calls = [item for item in reply.output if item.type == "function_call"]
        self.history += [
            item.model_dump(exclude_none=True, warnings=False) for item in reply.output
        ]
        self.history += [
            {"type": "function_call_output", "call_id": c.call_id, "output": "Listed."}
            for c in calls
        ]
        usage, reason = reply.usage, reply.incomplete_details and reply.incomplete_details.reason
        return {
            "text": reply.output_text,
            "reasoning": "".join(i.summary[0].text for i in reply.output if i.type == "reasoning"),
            "calls": [(call.name, json.loads(call.arguments)) for call in calls],
            "counts": (
                usage.input_tokens,
                usage.input_tokens_details.cached_tokens,
                usage.output_tokens,
            ),
            "ending": {"max_output_tokens": "cut", "content_filter": "refused"}.get(reason),
        }


class Messages:
    def __init__(self, access):
        self.client = anthropic.AsyncAnthropic(**access)
        source = {"type": "base64", "media_type": "image/png", "data": PIXELS}
        shown = [{"type": "text", "text": "Look."}, {"type": "image", "source": source}]
        self.history = [{"role": "user", "content": shown}]

    async def ask(self, streams, **more):
        given = {"model": "x", "system": "Be brief.", "messages": self.history, "max_tokens": 99}
        given |= {"tools": [{"name": "bash", "input_schema": SCHEMA}], **more}
        if streams:
            async with self.client.messages.stream(**given) as stream:
                reply = await stream.get_final_message()
        else:
            reply = await self.client.messages.create(**given)
        calls = [block for block in reply.content if block.type == "tool_use"]
        results = [
            {"type": "tool_result", "tool_use_id": c.id, "content": "Listed."} for c in calls
        ]
        self.history += [
            {"role": "assistant", "content": reply.content},
            {"role": "user", "content": results},
        ]
        usage, cached = reply.usage, reply.usage.cache_read_input_tokens
        return {
            "text": "".join(block.text for block in reply.content if block.type == "text"),
            "reasoning": "".join(b.thinking for b in reply.content if b.type == "thinking"),
            "calls": [(call.name, call.input) for call in calls],
            "counts": (usage.input_tokens + cached, cached, usage.output_tokens),
            "ending": {"max_tokens": "cut", "refusal": "refused"}.get(reply.stop_reason),
        }


CLIENTS = dict(zip(PROTOCOLS, (Chat, Responses, Messages), strict=True))


@pytest.mark.parametrize("streams", [True, False])
@pytest.mark.parametrize(("theirs", "servers"), PAIRS)
async def test_a_conversation_with_calls_an_image_reasoning_and_counts(theirs, servers, streams):
    calls = [("bash", {"command": "ls é"}), ("bash", {"command": "pwd"})]
    first = Answer("I will list the files now.", "A thought of some length.", calls=calls, **COUNTS)
    script = [first, Answer("Par", truncated=True), Answer("No.", refused=True)]
    async with gateway_to(script, servers) as (access, server, notes):
        client = CLIENTS[theirs](access)
        one, two = await client.ask(streams), await client.ask(streams)
        three = await CLIENTS[theirs](access).ask(streams)
    said = {"text": first.text, "reasoning": first.reasoning, "calls": calls}
    assert one == said | {"counts": (700, 300, 9), "ending": None}
    assert (two["text"], two["ending"], three["ending"]) == ("Par", "cut", "refused")
    assert notes.translations == {f"{theirs} to {servers}"}
    assert {request.protocol for request in server.requests} == {servers}
    sent = json.dumps(server.requests[1].body)
    assert all(word in sent for word in (PIXELS, "Be brief.", json.dumps(SCHEMA), first.reasoning))
    assert ("signed" in sent) is (servers == "anthropic")
    assert [sent.count(call.id) for call in notes.replies[0].calls] == [2, 2]


@pytest.mark.parametrize(("theirs", "servers"), PAIRS)
async def test_a_server_with_one_route_is_found_with_no_flag(theirs, servers):
    async with gateway_to(["a"], None, server={"protocols": [servers]}) as (access, _, notes):
        assert (await CLIENTS[theirs](access).ask(True))["text"] == "a"
    assert notes.translations == {f"{theirs} to {servers}"}


async def test_a_server_with_part_of_a_protocol_is_spoken_to_in_another():
    def script(_):
        return (
            Status(400, "Bad tool type.") if server.requests[-1].protocol != PROTOCOLS[0] else "a"
        )

    async with gateway_to(script, None) as (access, server, notes):
        assert [(await Responses(access).ask(True))["text"] for _ in "12"] == ["a", "a"]
    assert [request.protocol for request in server.requests[2:]] == [PROTOCOLS[0]] * 2
    assert notes.translations == {"openai-responses to openai-chat"}


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_a_request_that_needs_none_passes_untouched(protocol):
    async with gateway_to(["a"], None) as (access, server, notes):
        client = CLIENTS[protocol](access)
        history = list(client.history)
        await client.ask(False, extra_body={"new_thing": [1]})
    body = server.requests[0].body
    assert (body["new_thing"], body.get("messages") or body["input"]) == ([1], history)
    assert "stream" not in body and not notes.translations


@pytest.mark.parametrize(
    ("theirs", "servers", "more", "named"),
    [
        ("openai-responses", "openai-chat", {"previous_response_id": "r"}, "previous_response_id"),
        ("openai-responses", "openai-chat", {"tools": [{"type": "web_search"}]}, "web_search"),
        (
            "openai-responses",
            "anthropic",
            {"input": [{"type": "item_reference"}]},
            "item_reference",
        ),
        (
            "anthropic",
            "openai-chat",
            {"tools": [{"type": "bash_20250124", "name": "bash"}]},
            "bash_2025",
        ),
        ("openai-chat", "anthropic", {"n": 2}, ": n"),
        ("openai-chat", "anthropic", {"seed": 1, "logprobs": True}, "logprobs, seed"),
        ("openai-chat", "openai-responses", {"stop": ["x"]}, "stop"),
    ],
)
async def test_what_cannot_be_carried_over_is_refused_by_name(theirs, servers, more, named):
    async with gateway_to([], servers) as (access, server, _):
        with pytest.raises(API_ERRORS, match=named) as raised:
            await CLIENTS[theirs](access).ask(False, **more)
    assert (raised.value.status_code, server.count) == (400, 0)


async def test_options_get_the_servers_names_and_the_users_win():
    asked = {"thinking": {"type": "enabled", "budget_tokens": 20_000}, "stop_sequences": ["x"]}
    asked |= {"tool_choice": {"type": "any", "disable_parallel_tool_use": True}}
    async with gateway_to(["a"], "openai-chat", max_tokens=7) as (access, server, _):
        await Messages(access).ask(True, **asked)
    expected = {"reasoning_effort": "high", "stop": ["x"], "max_tokens": 7}
    expected |= {"tool_choice": "required", "parallel_tool_calls": False}
    assert {key: server.requests[0].body.get(key) for key in expected} == expected


async def test_tools_that_take_free_text_or_lie_in_a_namespace_come_back_as_declared():
    patch = {
        "type": "custom",
        "name": "patch",
        "format": {"syntax": "lark", "definition": "start: X"},
    }
    team = {"type": "namespace", "name": "team", "tools": [{"type": "function", "name": "spawn"}]}
    made = Answer("", calls=[("patch", {"input": "+a\n"}), ("team__spawn", {"n": 1})])
    async with gateway_to([made]) as (access, server, _):
        create = openai.AsyncOpenAI(**access).responses.create
        text, spawn = (await create(model="x", input="Go.", tools=[patch, team])).output
    assert (text.type, text.name, text.input) == ("custom_tool_call", "patch", "+a\n")
    assert (spawn.namespace, spawn.name, spawn.arguments) == ("team", "spawn", '{"n": 1}')
    assert "start: X" in server.requests[0].body["tools"][0]["function"]["description"]


async def test_a_compaction_is_a_summary_that_comes_back_as_text():
    async with gateway_to(["All so far.", "a"]) as (access, server, _):
        create = openai.AsyncOpenAI(**access).responses.create
        asked = [{"role": "user", "content": "Go."}, {"type": "compaction_trigger"}]
        [item] = (await create(model="x", input=asked)).output
        await create(model="x", input=[item.model_dump()])
    assert item.type == "compaction" and "All so far." in server.requests[1].messages[0]["content"]


async def test_an_image_in_a_result_follows_it_and_a_late_system_message_is_the_users():
    image = {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": PIXELS},
    }
    history = [
        {"role": "user", "content": "Go."},
        {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": "1", "name": "see", "input": {}}],
        },
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "1", "content": [image]}],
        },
        {"role": "system", "content": "Mind the time."},
    ]
    async with gateway_to(["a"]) as (access, server, _):
        await Messages(access).ask(False, messages=history)
    sent = server.requests[0].body["messages"]
    assert [turn["role"] for turn in sent] == ["system", "user", "assistant", "tool", "user"]
    assert [part.get("text") or part["image_url"]["url"] for part in sent[-1]["content"]][1:] == [
        IMAGE,
        "Mind the time.",
    ]


async def test_inline_thoughts_reach_the_client_as_reasoning():
    async with gateway_to(["<think>A long first draft.</think>Done."]) as (access, _, _):
        reply = await Messages(access).ask(True)
    assert (reply["reasoning"], reply["text"]) == ("A long first draft.", "Done.")


async def test_a_translated_reply_streams_before_the_server_has_finished():
    async with gateway_to([Answer("word " * 1000, pace=0.05)]) as (access, server, _):
        given = {"model": "x", "max_tokens": 9, "messages": [{"role": "user", "content": "Go."}]}
        async with anthropic.AsyncAnthropic(**access).messages.stream(**given) as stream:
            assert (await anext(stream.text_stream)).startswith("word") and not server.answers


@pytest.mark.parametrize("servers", PROTOCOLS)
@pytest.mark.parametrize(
    ("theirs", "words"),
    [("openai-chat", "maximum context length|too long"), ("anthropic", "prompt is too long")],
)
async def test_a_full_context_comes_in_the_words_that_the_client_knows(theirs, servers, words):
    foreign = Status(400, "Input length (9 tokens) exceeds the maximum allowed length (8 tokens).")
    async with gateway_to([foreign, OVERFLOW], servers) as (access, _, _):
        for _ in range(2):
            with pytest.raises(API_ERRORS, match=words) as raised:
                await CLIENTS[theirs](access).ask(True)
            assert "context_length_exceeded" in str(raised.value.body)


@pytest.mark.parametrize("theirs", PROTOCOLS)
async def test_a_stream_that_fails_before_the_model_has_written_is_tried_again_unseen(theirs):
    broken = stream_of({"choices": [{"delta": {"role": "assistant"}}]}, {"error": {"code": 502}})
    async with gateway_to([broken, "whole"]) as (access, _, notes):
        assert (await CLIENTS[theirs](access).ask(True))["text"] == "whole"
    assert len(notes.failures) == 1


async def test_a_history_that_the_server_refuses_for_its_arguments_is_mended():
    call = {"id": "1", "type": "function", "function": {"name": "bash", "arguments": "{oops"}}
    history = [
        {"role": "user", "content": "Go."},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "Not JSON."},
    ]
    async with gateway_to([Status(400, "Expecting property name"), "a"]) as (access, server, _):
        assert (await Chat(access).ask(False, messages=history))["text"] == "a"
    sent = [
        r.body["messages"][1]["tool_calls"][0]["function"]["arguments"] for r in server.requests
    ]
    assert sent == ["{oops", '{"input": "{oops"}']


async def test_calls_with_one_id_stay_apart():
    def call(command):
        function = {"name": "bash", "arguments": json.dumps({"command": command})}
        delta = {"tool_calls": [{"index": 0, "id": "call_0", "function": function}]}
        return stream_of({"choices": [{"delta": delta, "finish_reason": "tool_calls"}]})

    async with gateway_to([call("one"), call("two"), "Done."]) as (access, server, _):
        client = Messages(access)
        for _ in range(3):
            await client.ask(True)
    sent = server.requests[-1].body["messages"]
    made = [turn["tool_calls"][0] for turn in sent if "tool_calls" in turn]
    assert [json.loads(one["function"]["arguments"])["command"] for one in made] == ["one", "two"]
    answered = [turn["tool_call_id"] for turn in sent if turn["role"] == "tool"]
    assert answered == [one["id"] for one in made] and len(set(answered)) == 2


async def test_a_malformed_request_and_a_garbled_reply_are_errors_for_the_client():
    async with gateway_to([], "anthropic") as (access, _, _):
        with pytest.raises(openai.BadRequestError, match="cannot be sent"):
            await Chat(access).ask(False, tool_choice=["f"], parallel_tool_calls=False)
    async with gateway_to([Answer("", finish_reason="MALFORMED_FUNCTION_CALL")]) as (access, _, _):
        with pytest.raises(openai.InternalServerError, match="could not read"):
            await Responses(access).ask(True)
