"""This keeps a long conversation's JSON, so that each turn encodes only what it adds."""

from collections.abc import Callable, Sequence

from pydantic_core import to_json

from terminalbench.core.json_type import Json
from terminalbench.models.model import Message

_SHORTEST = 12
"""Fewer messages are not worth it."""


class EncodedHistory:
    """Every protocol writes a conversation as it writes its parts, if they end in a reply."""

    def __init__(self) -> None:
        self._terms: object = None
        self._messages: list[Message] = []
        self._opening = b""
        """The body, up to the end of those messages."""

    def encode(
        self, messages: Sequence[Message], terms: object, write: Callable[[Sequence[Message]], Json]
    ) -> bytes:
        """The same as `write(messages)` in JSON. `terms` is all else that `write` depends on."""
        settled = _last_boundary(messages) if len(messages) >= _SHORTEST else 0
        if not settled:
            return to_json(write(messages))
        known = len(self._messages)
        if (
            not 0 < known <= settled
            or terms != self._terms
            or [*messages[:known]] != self._messages
        ):
            body = write(messages[:settled])
            key = _list_key(body)
            items = body.pop(key)
            opening = to_json(body | {key: items}).removesuffix(b"]}")
        else:
            opening = self._opening + _items(write, messages[known:settled])
        self._terms, self._messages, self._opening = terms, [*messages[:settled]], opening
        return b"".join((opening, _items(write, messages[settled:]), b"]}"))


def _last_boundary(messages: Sequence[Message]) -> int:
    for number in range(len(messages) - 1, 0, -1):
        reply, following = messages[number - 1], messages[number]
        is_reply = reply.role == "assistant" and (reply.text or reply.calls)
        if is_reply and following.role in ("user", "tool"):
            return number
    return 0


def _items(write: Callable[[Sequence[Message]], Json], messages: Sequence[Message]) -> bytes:
    body = write(messages) if messages else {"input": []}
    return b"".join(b"," + to_json(item) for item in body[_list_key(body)])


def _list_key(body: Json) -> str:
    return "messages" if "messages" in body else "input"
