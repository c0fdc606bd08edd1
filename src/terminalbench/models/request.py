"""This describes one request to the model, whether our agent makes it or a program."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from terminalbench.core.json_type import Json
from terminalbench.models.failures import Cause, Failure
from terminalbench.models.model import Message, Prompt, Reply
from terminalbench.models.providers import ApiProtocol
from terminalbench.models.settings import ModelParams
from terminalbench.models.wire import DIALECTS
from terminalbench.models.wire.dialect import Assembly

_HARMLESS = "Say OK."
_WORDED = ("text", "content", "input", "system", "instructions")
_SAME_SETTING = (
    {"max_tokens", "max_completion_tokens", "max_output_tokens"},
    {"reasoning_effort", "reasoning", "thinking"},
)


@dataclass(frozen=True)
class Original:
    """This is a program's request as it wrote it, less what it may not ask for."""

    protocol: ApiProtocol
    path: str
    headers: Mapping[str, str]
    body: Json
    is_turn: bool = True
    is_billed: bool = True


class Listener(Protocol):
    """A listener passes a reply on while it comes."""

    @property
    def has_begun(self) -> bool:
        """Some of it has gone out, so the request cannot be tried again."""

    def expect(self, protocol: ApiProtocol | None, headers: Mapping[str, str]) -> None:
        """A try has been accepted. Whatever an earlier one left unsent is void.

        There is no `protocol` for a stored reply.
        """

    async def receive(self, events: Sequence[tuple[bytes, Json]], assembly: Assembly) -> None:
        """Raises `ConnectionError` once the agent has hung up."""

    def receive_whole(self, content: bytes) -> None: ...

    @property
    def cut_off(self) -> Callable[[Reply], None]:
        """Records a reply that a limit or the agent ended early."""

    @property
    def has_provoked(self) -> Callable[[Failure], bool]: ...


@dataclass(frozen=True)
class Request:
    """This is a request that can be written in any protocol, or passed through in its own."""

    prompt: Prompt
    original: Original | None = None
    listener: Listener | None = field(default=None, repr=False)
    remembered: Mapping[tuple[str, ...], tuple[Json, ...]] = field(default_factory=dict)
    """The server's own form of earlier replies, by the ids of their calls."""
    is_control: bool = False
    """It is ours, to learn why another was refused."""

    def passes_through(self, protocol: ApiProtocol) -> bool:
        return self.original is not None and self.original.protocol == protocol

    def body(self, protocol: ApiProtocol, model: str, params: ModelParams) -> Json:
        """The user's parameters win over the agent's. Raises `Failure` if it cannot be written."""
        dialect, users = DIALECTS[protocol], params.body
        if self.original and self.passes_through(protocol):
            spelt = dialect.spell(users, model) if self.original.is_turn else {}
            return _overridden(self.original.body, spelt)
        prompt = self.prompt
        if self.original:
            lacking = [name for name in dialect.lacks if prompt.options.get(name)]
            if not self.original.is_turn:
                lacking = [self.original.path.partition("?")[0]]
            if names := [*dict.fromkeys([*prompt.untranslatable, *lacking])]:
                listed = ", ".join(name[:60] for name in names[:10])
                detail = f"speaks {protocol}, to which this cannot be translated: {listed}"
                raise Failure(Cause.UNTRANSLATABLE, detail)
            prompt = replace(prompt, messages=[*map(self._as_written, prompt.messages)])
        overruled = {name for same in _SAME_SETTING if same & users.keys() for name in same}
        overruled.update(dialect.lacks)
        options = {key: value for key, value in prompt.options.items() if key not in overruled}
        return dialect.write(replace(prompt, options=options | users), model, params.prompt_caching)

    def reworded(self) -> "Request":
        """Its opening in harmless words, with the same tools and settings."""
        opening = []
        for message in self.prompt.messages[:10]:
            if message.role not in ("system", "user"):
                break
            opening.append(Message(message.role, _HARMLESS))
        if not opening or opening[-1].role != "user":
            opening.append(Message("user", _HARMLESS))
        original = self.original and replace(self.original, body=_reworded(self.original.body))
        return Request(replace(self.prompt, messages=opening), original)

    def _as_written(self, message: Message) -> Message:
        """Providers want signed reasoning back with a call, and no other protocol holds it."""
        verbatim = self.remembered.get(tuple(call.id for call in message.calls))
        return replace(message, verbatim=verbatim) if verbatim else message


PLAIN = Request(Prompt([Message("user", _HARMLESS)]))


def _overridden(body: Json, users: Json) -> Json:
    limits = _SAME_SETTING[0] if _SAME_SETTING[0] & users.keys() else ()
    body = {key: value for key, value in body.items() if key not in limits}
    for key, value in users.items():
        theirs = body.get(key)
        is_merged = isinstance(theirs, dict) and isinstance(value, dict) and "type" not in value
        body[key] = theirs | value if is_merged else value
    match users, body:
        case {"thinking": {"budget_tokens": int(budget)}}, {"max_tokens": int(most)} if (
            most <= budget
        ):
            body["max_tokens"] += budget
    return body


def _reworded(body: Json) -> Json:
    def reword(value: Any, key: str) -> Any:
        if isinstance(value, str):
            return _HARMLESS if key in _WORDED else value
        if isinstance(value, list):
            return [reword(item, key) for item in value]
        if isinstance(value, dict):
            return {k: reword(v, k) if k in _WORDED else v for k, v in value.items()}
        return value

    key = "messages" if "messages" in body else "input"
    if isinstance(items := body.get(key), list):
        opening = []
        for item in items:
            if not isinstance(item, dict) or item.get("role") in (None, "assistant", "tool"):
                break
            opening.append(item)
        body = body | {key: opening}
    return body | {name: reword(body[name], name) for name in (key, *_WORDED[3:]) if name in body}
