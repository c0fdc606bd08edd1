"""A scripted model on loopback that speaks Chat Completions, Responses and Anthropic Messages.

    with ModelServer([Status(429), json_reply("ls\\n"), HANG]) as server:
        ...  # server.url is a base URL for any of the protocols

A script is a list of answers, or a function from the request's messages (each a dict of `role` and
`content`, as plain text; a tool's result has the role `tool`) to an answer.
A string is `Answer(string)`.
"""

import json
import socket
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import islice
from urllib.parse import urlsplit

from support.model_replies import REPLIES, STREAMS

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
    calls: tuple = ()
    """Pairs of a tool's name and its arguments. A string is sent as it is."""
    refused: bool = False
    finish_reason: str | None = None
    """Of Chat Completions, in place of the usual one."""
    counted: bool = True
    """Otherwise Chat Completions gives no usage."""
    pace: float = 0
    """Seconds between the events of a stream."""
    events: int | None = None
    """A stream breaks off after this many."""
    token_ids: tuple | None = None
    """The prompt's and the completion's, which Chat Completions then gives as vLLM does."""


def calls(name, **arguments):
    return Answer("", calls=((name, arguments),))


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


def stream_of(*events):
    body = "".join(f"data: {json.dumps(event)}\n\n" for event in events)
    return Raw(body.encode(), headers={"Content-Type": "text/event-stream"})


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


def calls_then_finishes(*answers):
    """A script for any number of trials of an agent that uses tools: one answer a turn."""

    def script(messages):
        turn = sum(message["role"] == "tool" for message in messages)
        return answers[turn] if turn < len(answers) else "Done."

    return script


class ModelServer:
    """With `key` or `model`, it refuses any other. `keep=False` leaves `requests` empty.

    It has a route for each of `protocols`, and lists its model if it is given a `context`.
    """

    def __init__(
        self,
        script,
        *,
        key=None,
        model=None,
        keep=True,
        tls=None,
        protocols=PROTOCOLS,
        context=None,
    ):
        self._tls, self._protocols, self._context = tls, protocols, context
        self.requests = []
        self.count = 0
        self.answers = []
        """Those that were sent whole."""
        self.hang_ups = 0
        """Streams that the client left before their end."""
        self._script = script if callable(script) else self._in_order(script)
        self._key, self._model, self._keep = key, model, keep
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._connections = set()

    def __enter__(self):
        self._http = _Server(("127.0.0.1", 0), _Handler)
        self._http.owner = self
        if self._tls:
            self._http.socket = self._tls.wrap_socket(self._http.socket, server_side=True)
        self.url = f"http{'s' * bool(self._tls)}://127.0.0.1:{self._http.server_port}/v1"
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
        if not all(m["content"].strip() or m.get("calls") for m in request.messages):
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

    def do_GET(self):
        context = self.server.owner._context
        listing = json.dumps({"data": [{"id": "scripted", "max_model_len": context}]}).encode()
        self._send(
            Raw(listing) if context and self.path == "/v1/models" else Raw(b"Not found", 404)
        )

    def do_POST(self):
        owner = self.server.owner
        length = int(self.headers["Content-Length"])
        content = self.rfile.read(length)
        if len(content) < length:
            raise ConnectionAbortedError
        protocol = _PATHS.get(urlsplit(self.path).path)  # So it can play a proxy too.
        if protocol not in owner._protocols:
            self._send(Raw(b"Not found", 404))
            return
        body = json.loads(content)
        headers = {name.lower(): value for name, value in self.headers.items()}
        answer = owner._answer(Request(protocol, headers, body, _messages(body)))
        if isinstance(answer, Answer):
            if answer.delay:
                owner._closing.wait(answer.delay)
            reply = REPLIES[protocol](answer, body["model"])
            if not answer.counted:
                reply["usage"] = None
            if body.get("stream"):
                self._stream(STREAMS[protocol](reply, body), answer)
            else:
                self._send(Raw(json.dumps(reply).encode()))
            if owner._keep and answer.events is None:
                owner.answers.append(answer)
        elif isinstance(answer, Status):
            self._send(Raw(_error(protocol, answer), answer.status, answer.headers))
        elif isinstance(answer, Raw):
            self._send(answer)
        else:
            self._misbehave(answer)

    def _stream(self, events, answer):
        self.wfile.write(
            b"HTTP/1.1 200 Scripted\r\nContent-Type: text/event-stream\r\n"
            b"Transfer-Encoding: chunked\r\n\r\n"
        )
        try:
            for event in islice(events, answer.events):
                name = f"event: {event['type']}\n" if "type" in event else ""
                data = f"{name}data: {event if event == '[DONE]' else json.dumps(event)}\n\n"
                self.wfile.write(f"{len(data):x}\r\n{data}\r\n".encode())
                if answer.pace:
                    self.server.owner._closing.wait(answer.pace)
            if answer.events is None:
                self.wfile.write(b"0\r\n\r\n")
            else:
                self.close_connection = True
        except ConnectionError:
            self.server.owner.hang_ups += 1
            raise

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
        if isinstance(content, list):
            return "".join(b.get("text") or text(b.get("content")) for b in content)
        return content or ""

    def read(item):
        if item.get("type") == "additional_tools":
            return None
        content = item.get("content")
        kinds = {block.get("type") for block in content} if isinstance(content, list) else ()
        if item.get("type", "").endswith("_output"):
            return {"role": "tool", "content": text(item["output"]) or "(empty)"}
        if "tool_result" in kinds or item.get("role") == "tool":
            return {"role": "tool", "content": text(content) or "(empty)"}
        if "tool_use" in kinds or item.get("tool_calls") or item.get("type", "").endswith("_call"):
            return {"role": "assistant", "content": text(content), "calls": True}
        return {"role": item["role"], "content": text(content)} if "role" in item else None

    items = body.get("messages") or body["input"]
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    return list(filter(None, map(read, items)))


def _error(protocol, answer):
    if protocol == "anthropic":
        error = {"type": answer.code or "api_error", "message": answer.message}
        return json.dumps({"type": "error", "error": error}).encode()
    error = {"message": answer.message, "type": "api_error", "param": None, "code": answer.code}
    return json.dumps({"error": error}).encode()
