"""A scripted answer in each protocol's own form, whole and as a stream of events."""

import json
from itertools import count

_numbers = count(1)
_PIECE = 16


def _functions(answer):
    return [
        {"name": name, "arguments": given if isinstance(given, str) else json.dumps(given)}
        for name, given in answer.calls
    ]


def _chat(answer, model):
    message = {"role": "assistant", "content": answer.text}
    if answer.reasoning:
        message["reasoning_content"] = answer.reasoning
    if answer.calls:
        message["tool_calls"] = [
            {"id": f"call_{next(_numbers)}", "type": "function", "function": function}
            for function in _functions(answer)
        ]
    finish_reason = "length" if answer.truncated else "tool_calls" if answer.calls else "stop"
    finish_reason = "content_filter" if answer.refused else answer.finish_reason or finish_reason
    choice, sampled = {"index": 0, "message": message, "finish_reason": finish_reason}, {}
    if answer.token_ids:
        sampled["prompt_token_ids"], choice["token_ids"] = answer.token_ids
        content = [{"token": "t", "logprob": -id / 100} for id in choice["token_ids"]]
        choice["logprobs"] = {"content": content}
    return sampled | {
        "id": "chatcmpl-scripted",
        "object": "chat.completion",
        "created": 0,
        "model": model,
        "choices": [choice],
        "usage": {
            "prompt_tokens": answer.prompt_tokens,
            "completion_tokens": answer.completion_tokens,
            "total_tokens": answer.prompt_tokens + answer.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": answer.cached_tokens},
        },
    }


def _responses(answer, model):
    reason = "content_filter" if answer.refused else answer.truncated and "max_output_tokens"
    status = "incomplete" if reason else "completed"
    summary = [{"type": "summary_text", "text": answer.reasoning}]
    thought = [{"id": "rs_1", "type": "reasoning", "summary": summary}] if answer.reasoning else []
    content = [{"type": "output_text", "text": answer.text, "annotations": []}]
    message = {"id": "msg_1", "type": "message", "role": "assistant", "status": status}
    said = [message | {"content": content}] if answer.text or not answer.calls else []
    calls = [
        {"type": "function_call", "id": f"fc_{n}", "call_id": f"call_{n}", **function}
        for function, n in zip(_functions(answer), _numbers, strict=False)
    ]
    return {
        "id": "resp_scripted",
        "object": "response",
        "created_at": 0,
        "model": model,
        "status": status,
        "error": None,
        "incomplete_details": {"reason": reason} if reason else None,
        "output": [*thought, *said, *calls],
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": {
            "input_tokens": answer.prompt_tokens,
            "output_tokens": answer.completion_tokens,
            "total_tokens": answer.prompt_tokens + answer.completion_tokens,
            "input_tokens_details": {
                "cached_tokens": answer.cached_tokens,
                "cache_write_tokens": 0,
            },
            "output_tokens_details": {"reasoning_tokens": 0},
        },
    }


def _anthropic(answer, model):
    thought = {"type": "thinking", "thinking": answer.reasoning, "signature": "signed"}
    calls = [
        {"type": "tool_use", "id": f"toolu_{next(_numbers)}", "name": name, "input": arguments}
        for name, arguments in answer.calls
    ]
    ending = "refusal" if answer.refused else "tool_use" if calls else "end_turn"
    return {
        "id": f"msg_{next(_numbers)}",
        "type": "message",
        "role": "assistant",
        "model": model,
        "content": [
            *([thought] if answer.reasoning else []),
            *([{"type": "text", "text": answer.text}] if answer.text or not calls else []),
            *calls,
        ],
        "stop_reason": "max_tokens" if answer.truncated else ending,
        "stop_sequence": None,
        "usage": {
            "input_tokens": answer.prompt_tokens - answer.cached_tokens,
            "output_tokens": answer.completion_tokens,
            "cache_read_input_tokens": answer.cached_tokens,
            "cache_creation_input_tokens": 0,
        },
    }


REPLIES = {"openai-chat": _chat, "openai-responses": _responses, "anthropic": _anthropic}


def _pieces(text):
    return [text[start : start + _PIECE] for start in range(0, len(text), _PIECE)]


def _stream_chat(reply, request):
    def chunk(delta, finish_reason=None):
        return head | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}

    head = {key: reply[key] for key in ("id", "created", "model")}
    head["object"] = "chat.completion.chunk"
    [choice] = reply["choices"]
    ids = {key: reply[key] for key in ["prompt_token_ids"] if key in reply}
    yield chunk({"role": "assistant"}) | ids
    for n, token in enumerate(choice.get("token_ids", ())):
        sampled = {
            "token_ids": [token],
            "logprobs": {"content": [choice["logprobs"]["content"][n]]},
        }
        yield head | {"choices": [{"index": 0, "delta": {}, **sampled}]}
    for field in ("reasoning_content", "content"):
        yield from (chunk({field: piece}) for piece in _pieces(choice["message"].get(field, "")))
    for index, call in enumerate(choice["message"].get("tool_calls", ())):
        begun = call | {"index": index, "function": call["function"] | {"arguments": ""}}
        yield chunk({"tool_calls": [begun]})
        for piece in _pieces(call["function"]["arguments"]):
            yield chunk({"tool_calls": [{"index": index, "function": {"arguments": piece}}]})
    yield chunk({}, choice["finish_reason"])
    if reply["usage"] and request.get("stream_options", {}).get("include_usage"):
        yield head | {"choices": [], "usage": reply["usage"]}
    yield "[DONE]"


def _stream_responses(reply, _):
    yield {"type": "response.created", "response": reply | {"output": [], "usage": None}}
    for index, item in enumerate(reply["output"]):
        at = {"output_index": index, "item_id": item["id"], "content_index": 0}
        is_text = item["type"] == "message"
        begun = item | {"content": []} if is_text else item
        yield {"type": "response.output_item.added", "item": begun, **at}
        for piece in (p for part in item.get("summary", ()) for p in _pieces(part["text"])):
            yield {"type": "response.reasoning_summary_text.delta", "delta": piece, **at}
        if is_text:
            [part] = item["content"]
            yield {"type": "response.content_part.added", "part": part | {"text": ""}, **at}
            for piece in _pieces(part["text"]):
                yield {"type": "response.output_text.delta", "delta": piece, **at}
        yield {"type": "response.output_item.done", "item": item, **at}
    yield {"type": f"response.{reply['status']}", "response": reply}


def _stream_anthropic(reply, _):
    usage = reply["usage"] | {"output_tokens": 1}
    begun = reply | {"content": [], "stop_reason": None, "usage": usage}
    yield {"type": "message_start", "message": begun}
    for index, block in enumerate(reply["content"]):
        field = kind = name = block["type"]
        whole, empty = block.get(field), ""
        if field == "tool_use":
            field, kind, name = "input", "input_json", "partial_json"
            whole, empty = json.dumps(block["input"]), {}
        yield {
            "type": "content_block_start",
            "index": index,
            "content_block": block
            | {field: empty}
            | ({"signature": ""} if "signature" in block else {}),
        }
        for piece in _pieces(whole):
            delta = {"type": f"{kind}_delta", name: piece}
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        if "signature" in block:
            delta = {"type": "signature_delta", "signature": block["signature"]}
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    yield {
        "type": "message_delta",
        "delta": {"stop_reason": reply["stop_reason"], "stop_sequence": None},
        "usage": {"output_tokens": reply["usage"]["output_tokens"]},
    }
    yield {"type": "message_stop"}


STREAMS = {
    "openai-chat": _stream_chat,
    "openai-responses": _stream_responses,
    "anthropic": _stream_anthropic,
}
