"""A scripted model on loopback that speaks Chat Completions, Responses and Anthropic Messages.

    with ModelServer([Status(429), json_reply("ls\\n"), HANG]) as server:
        ...  # server.url is a base URL for any of the protocols

A script is a list of answers, or a function from the request's messages (each a dict of `role` and
`content`, as plain text) to an answer. A string is `Answer(string)`.
"""

import json
import socket
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PROTOCOLS = ("openai-chat", "openai-responses", "anthropic")
_PATHS = dict(
    zip(("/v1/chat/completions", "/v1/responses", "/v1/messages"), PROTOCOLS, strict=True)
)

HANG = object()
"""Never answer."""
DROP = object()
"""Close the connection without a word."""
CUT_SHORT = object()
"""Close the connection halfway through a body."""
ENDLESS = object()
"""Send a body that never ends."""


@dataclass(frozen=True)
class Answer:
    text: str
    reasoning: str = ""
    prompt_tokens: int = 80
    """Cached tokens included."""
    completion_tokens: int = 20
    cached_tokens: int = 0
    truncated: bool = False
    delay: float = 0


@dataclass(frozen=True)
class Status:
    """An error in the protocol's own envelope."""

    status: int
    message: str = "The script says no."
    code: str | None = None
    headers: dict = field(default_factory=dict)


@dataclass(frozen=True)
class Raw:
    body: bytes
    status: int = 200
    headers: dict = field(default_factory=dict)


NOT_JSON = Raw(b"<html>Bad gateway</html>")
OVERFLOW = Status(400, "The prompt is too long for this model.", "context_length_exceeded")


@dataclass(frozen=True)
class Request:
    protocol: str
    headers: dict
    """With lower-case names."""
    body: dict
    messages: list

    @property
    def key(self):
        bearer = self.headers.get("authorization", "").removeprefix("Bearer ")
        return self.headers.get("x-api-key", bearer)


def json_reply(*keystrokes, done=False, duration=0):
    commands = [{"keystrokes": keys, "duration": duration} for keys in keystrokes]
    return json.dumps({"analysis": "a", "plan": "p", "commands": commands, "task_complete": done})


def xml_reply(*keystrokes, done=False, duration=0):
    commands = "".join(f'<keystrokes duration="{duration}">{k}</keystrokes>' for k in keystrokes)
    return (
        f"<response><analysis>a</analysis><plan>p</plan><commands>{commands}</commands>"
        f"<task_complete>{str(done).lower()}</task_complete></response>"
    )


def types_then_finishes(*keystrokes, reply=json_reply, duration=0.2):
    """A script for any number of terminus2 trials: a command a turn, then claims of completion."""

    def script(messages):
        turn = sum(message["role"] == "assistant" for message in messages)
        if turn < len(keystrokes):
            return reply(keystrokes[turn], duration=duration)
        return reply(done=True)

    return script


class ModelServer:
    """With `key` or `model`, it refuses any other. `keep=False` leaves `requests` empty."""

    def __init__(self, script, *, key=None, model=None, keep=True):
        self.requests = []
        self.count = 0
        self._script = script if callable(script) else self._in_order(script)
        self._key, self._model, self._keep = key, model, keep
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._connections = set()

    def __enter__(self):
        self._http = _Server(("127.0.0.1", 0), _Handler)
        self._http.owner = self
        self.url = f"http://127.0.0.1:{self._http.server_port}/v1"
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._closing.set()
        self._http.shutdown()
        self._http.server_close()
        for connection in list(self._connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    @staticmethod
    def _in_order(answers):
        remaining = iter(answers)
        return lambda _: next(remaining, Status(400, "The script has run out."))

    def _answer(self, request):
        with self._lock:
            self.count += 1
            if self._keep:
                self.requests.append(request)
        if self._key and request.key != self._key:
            return Status(401, f"Incorrect API key provided: {request.key}", "invalid_api_key")
        if self._model and request.body["model"] != self._model:
            return Status(404, f"No model is called {request.body['model']}.", "model_not_found")
        if not all(message["content"].strip() for message in request.messages):
            return Status(400, "Text content must not be empty.")
        if request.protocol == "anthropic" and "max_tokens" not in request.body:
            return Status(400, "max_tokens: Field required")
        answer = self._script(request.messages)
        return Answer(answer) if isinstance(answer, str) else answer


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        self.server.owner._connections.add(self.connection)
        try:
            with suppress(ConnectionError):  # Clients give up, and get killed.
                super().handle()
        finally:
            self.server.owner._connections.discard(self.connection)

    def do_POST(self):
        owner = self.server.owner
        length = int(self.headers["Content-Length"])
        content = self.rfile.read(length)
        if len(content) < length:
            raise ConnectionAbortedError
        protocol = _PATHS.get(self.path.partition("?")[0])
        if protocol is None:
            self._send(Raw(b"Not found", 404))
            return
        body = json.loads(content)
        headers = {name.lower(): value for name, value in self.headers.items()}
        answer = owner._answer(Request(protocol, headers, body, _messages(body)))
        if isinstance(answer, Answer):
            if answer.delay:
                owner._closing.wait(answer.delay)
            self._send(Raw(json.dumps(_REPLIES[protocol](answer, body["model"])).encode()))
        elif isinstance(answer, Status):
            self._send(Raw(_error(protocol, answer), answer.status, answer.headers))
        elif isinstance(answer, Raw):
            self._send(answer)
        else:
            self._misbehave(answer)

    def _misbehave(self, how):
        self.close_connection = True
        if how is HANG:
            self.rfile.read(1)  # Returns when either side closes the connection.
        elif how is CUT_SHORT:
            self._send(Raw(b'{"id": "scripted", "obj', headers={"Content-Length": 500}))
        elif how is ENDLESS:
            self._send(Raw(b'{"id": "', headers={"Content-Length": 2**50}))
            while True:
                self.wfile.write(b"x" * 2**16)
        else:
            assert how is DROP, f"not an answer: {how!r}"

    def _send(self, raw):
        headers = {"Content-Type": "application/json", "Content-Length": len(raw.body)}
        lines = "".join(f"{name}: {value}\r\n" for name, value in (headers | raw.headers).items())
        self.wfile.write(f"HTTP/1.1 {raw.status} Scripted\r\n{lines}\r\n".encode() + raw.body)


def _messages(body):
    def text(content):
        return content if isinstance(content, str) else "".join(b.get("text", "") for b in content)

    items = body.get("messages") or body["input"]
    return [{"role": i["role"], "content": text(i["content"])} for i in items if "role" in i]


def _error(protocol, answer):
    if protocol == "anthropic":
        error = {"type": answer.code or "api_error", "message": answer.message}
        return json.dumps({"type": "error", "error": error}).encode()
    error = {"message": answer.message, "type": "api_error", "param": None, "code": answer.code}
    return json.dumps({"error": error}).encode()


def _chat(answer, model):
    message = {"role": "assistant", "content": answer.text}
    if answer.reasoning:
        message["reasoning_content"] = answer.reasoning
    finish_reason = "length" if answer.truncated else "stop"
    return {
        "id": "chatcmpl-scripted",
        "object": "chat.completion",
        "created": 0,
        "model": model,
        "choices": [{"index": 0, "message": message, "finish_reason": finish_reason}],
        "usage": {
            "prompt_tokens": answer.prompt_tokens,
            "completion_tokens": answer.completion_tokens,
            "total_tokens": answer.prompt_tokens + answer.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": answer.cached_tokens},
        },
    }


def _responses(answer, model):
    status = "incomplete" if answer.truncated else "completed"
    summary = [{"type": "summary_text", "text": answer.reasoning}]
    thought = [{"id": "rs_1", "type": "reasoning", "summary": summary}] if answer.reasoning else []
    content = [{"type": "output_text", "text": answer.text, "annotations": []}]
    message = {"id": "msg_1", "type": "message", "role": "assistant", "status": status}
    return {
        "id": "resp_scripted",
        "object": "response",
        "created_at": 0,
        "model": model,
        "status": status,
        "error": None,
        "incomplete_details": {"reason": "max_output_tokens"} if answer.truncated else None,
        "output": [*thought, message | {"content": content}],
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
    return {
        "id": "msg_scripted",
        "type": "message",
        "role": "assistant",
        "model": model,
        "content": [
            *([thought] if answer.reasoning else []),
            {"type": "text", "text": answer.text},
        ],
        "stop_reason": "max_tokens" if answer.truncated else "end_turn",
        "stop_sequence": None,
        "usage": {
            "input_tokens": answer.prompt_tokens - answer.cached_tokens,
            "output_tokens": answer.completion_tokens,
            "cache_read_input_tokens": answer.cached_tokens,
            "cache_creation_input_tokens": 0,
        },
    }


_REPLIES = {"openai-chat": _chat, "openai-responses": _responses, "anthropic": _anthropic}
