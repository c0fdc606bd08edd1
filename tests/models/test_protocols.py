"""The rarer shapes that the providers document for requests, replies and errors."""

import json

import pytest

from terminalbench.models.gateway.requests import ROUTES, confine
from terminalbench.models.model import Message, Prompt
from terminalbench.models.usage import Tokens
from terminalbench.models.wire import DIALECTS

OWN = {"type": "function", "name": "web_search"}
LOCAL_SHELL = {"type": "shell", "environment": {"type": "local"}}
ONLINE = [{"type": "web_search"}, {"type": "shell", "environment": {"type": "container_auto"}}]
OTHER_MODELS = [{"type": "advisor_20260301", "model": "other"}, {"type": "image_generation"}]
URL = "https://example.test/answer"


def sent(body, online):
    return confine(body, ROUTES["/responses"], online=online)


def additions(tools):
    defined = ({"type": "tool_definition", "definition": tool} for tool in tools)
    return [{"type": "tool_addition", "tool": tool} for tool in defined]


@pytest.mark.parametrize(
    "declare",
    [
        lambda tools: {"tools": tools},
        lambda tools: {"input": [{"type": "additional_tools", "tools": tools}]},
        lambda tools: {"input": [{"type": "tool_search_output", "tools": tools}]},
        lambda tools: {"messages": [{"role": "system", "content": additions(tools)}]},
        lambda tools: {"messages": [{"content": [{"tool_changes": additions(tools)}]}]},
    ],
)
def test_a_tool_is_withheld_wherever_it_is_declared(declare):
    asked = declare([OWN, LOCAL_SHELL, *ONLINE, *OTHER_MODELS])
    assert sent(asked, online=False) == declare([OWN, LOCAL_SHELL])
    assert sent(asked, online=True) == declare([OWN, LOCAL_SHELL, *ONLINE])


@pytest.mark.parametrize(
    "block",
    [
        {"type": "image_url", "image_url": {"url": URL}},
        {"type": "input_image", "image_url": URL},
        {"type": "input_file", "file_url": URL},
        {"type": "computer_call_output", "output": {"image_url": URL}},
        {"type": "tool_result", "content": [{"source": {"type": "url", "url": URL}}]},
    ],
)
def test_the_provider_fetches_no_file_for_a_task_without_a_network(block):
    body = {"messages": [{"role": "user", "content": [block]}]}
    assert sent(body, online=True) == body
    with pytest.raises(ValueError, match="no network"):
        sent(body, online=False)


def test_inline_files_and_past_calls_pass_without_a_network():
    image = {"type": "input_image", "image_url": "data:image/png;base64,AA=="}
    call = {"type": "tool_use", "input": {"type": "url", "file_url": URL}}
    body = {"input": [{"content": [image, call]}, {"type": "web_search_call"}]}
    assert sent(body, online=False) == body


def test_a_compaction_is_counted_beside_the_totals():
    turn = {"input_tokens": 10, "output_tokens": 2}
    compaction = {"input_tokens": 300, "output_tokens": 40, "cache_read_input_tokens": 5000}
    iterations = [{"type": "compaction", **compaction}, {"type": "message", **turn}]
    assembly = DIALECTS["anthropic"].assembly()
    for event in (
        {"type": "message_start", "message": {"usage": turn}},
        {"type": "message_delta", "delta": {}, "usage": {**turn, "iterations": iterations}},
    ):
        list(assembly.events(f"data: {json.dumps(event)}\n\n".encode()))
    assert DIALECTS["anthropic"].read(assembly.body()).tokens == Tokens(5310, 42, 5000)


def read_chat(**message):
    return DIALECTS["openai-chat"].read({"choices": [{"message": message}]})


def test_a_custom_tools_call_has_its_name_and_input():
    custom = {"id": "1", "type": "custom", "custom": {"name": "patch", "input": "+a"}}
    [call] = read_chat(tool_calls=[custom]).calls
    assert (call.name, call.arguments) == ("patch", {"input": "+a"})


def test_a_refusal_goes_back_with_content():
    answer = read_chat(content=None, refusal="No.")
    assert answer.verbatim == ({"role": "assistant", "content": "No."},)


def assembled(*deltas):
    assembly = DIALECTS["openai-chat"].assembly()
    for delta in deltas:
        for byte in f"data: {json.dumps({'choices': [{'delta': delta}]})}\r\n\r\n".encode():
            assembly.events(bytes([byte]))
    return DIALECTS["openai-chat"].read(assembly.body())


@pytest.mark.parametrize("numbering", [{}, {"index": 0}])
def test_whole_calls_stay_apart_and_keep_geminis_signature(numbering):
    signed = {"extra_content": {"google": {"thought_signature": "s"}}}
    made = [{"id": id, "function": {"name": "f", "arguments": "{}"}} | numbering for id in "ab"]
    answer = assembled({"tool_calls": [made[0] | signed]}, {"tool_calls": [made[1]]})
    assert [(call.id, call.arguments) for call in answer.calls] == [("a", {}), ("b", {})]
    assert answer.verbatim[0]["tool_calls"][0]["extra_content"] == signed["extra_content"]


def test_openrouters_fragments_of_a_signed_thought_go_back_whole():
    text = {"type": "reasoning.text", "index": 0}
    sealed = {"type": "reasoning.encrypted", "data": "x", "index": 0}
    pieces = [text | {"text": "a"}, text | {"text": "b"}, text | {"signature": "s"}, sealed]
    answer = assembled(*({"reasoning_details": [piece]} for piece in pieces))
    whole = text | {"text": "ab", "signature": "s"}
    assert answer.verbatim[0]["reasoning_details"] == [whole, sealed]


@pytest.mark.parametrize(
    ("content", "text"),
    [
        ('Try {"commands": []}? No.\n</think>\n{"commands": [1]}', '\n{"commands": [1]}'),
        ('{"draft": 1} will do</think>{"final": 2}', '{"final": 2}'),
        ("<think>a</think>b</think>c", "b</think>c"),
        ('{"keystrokes": "grep </think> log"}', None),
        ("<keystrokes>grep </think> log</keystrokes>", None),
        ("It ends with `</think>`.", None),
        ("Write <think>a</think> there.", None),
    ],
)
def test_a_closing_tag_ends_the_thoughts_unless_the_answer_is_about_it(content, text):
    assert read_chat(content=content).text == (text or content)


@pytest.mark.parametrize(
    ("usage", "tokens"),
    [
        ({"completion_tokens": 20, "total_tokens": 520}, Tokens(100, 420)),
        ({"completion_tokens": 20, "prompt_cache_hit_tokens": 64}, Tokens(100, 20, 64)),
        ({"prompt_tokens": 0, "completion_tokens": 0}, None),
    ],
)
def test_counts_as_providers_give_them(usage, tokens):
    body = {"choices": [{"message": {"content": "a"}}], "usage": {"prompt_tokens": 100} | usage}
    assert DIALECTS["openai-chat"].read(body).tokens == tokens


def written(protocol, model, **options):
    return DIALECTS[protocol].write(Prompt([Message("user", "a")], options=options), model, True)


@pytest.mark.parametrize(
    ("model", "thinking", "most"),
    [
        ("claude-sonnet-5-5", "adaptive", 128_000),
        ("claude-opus-4-6", "adaptive", 128_000),
        ("claude-haiku-4-5-20251001", "enabled", 64_000),
        ("anthropic/claude-opus-4.5", "enabled", 64_000),
        ("claude-sonnet-4-20250514", "enabled", 64_000),
    ],
)
def test_an_effort_makes_claude_think_and_its_reply_may_be_as_long_as_it_can(model, thinking, most):
    body = written("anthropic", model, reasoning_effort="high")
    assert (body["thinking"]["type"], body["max_tokens"]) == (thinking, most)
    assert ("output_config" in body) is (thinking == "adaptive")
    assert "thinking" not in written("anthropic", model, reasoning_effort="none")


@pytest.mark.parametrize(
    ("model", "name"),
    [("gpt-6.2-sol", "max_completion_tokens"), ("openai/gpt-oss-20b", "max_tokens")],
)
def test_the_limit_has_the_name_that_the_model_takes(model, name):
    assert written("openai-chat", model, max_tokens=9)[name] == 9


@pytest.mark.parametrize(("model", "marks"), [("anthropic/claude-sonnet-5-5", 1), ("qwen", 0)])
def test_claude_is_asked_to_cache_over_chat_completions_too(model, marks):
    assert json.dumps(written("openai-chat", model)).count("cache_control") == marks
