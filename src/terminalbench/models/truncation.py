"""This notices that a server cut a prompt to fit its context, as Ollama does without a word."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from terminalbench.models.model import Message, Prompt, Tool

_CONVERSATIONS = 8
_SMALLEST_CONTEXT = 128
_MARGIN = 32
"""Tokens by which a chat template may make a longer history shorter."""
_USUAL_CONTEXTS = [2**power for power in range(10, 19)]


@dataclass(frozen=True)
class _Counted:
    """This is an earlier prompt, with the server's count of it."""

    messages: Sequence[Message]
    tools: Sequence[Tool]
    tokens: int
    is_cut: bool = False


class TruncationWatch:
    """A prompt has at least as many tokens as its beginning had, plus one for each further word."""

    def __init__(self) -> None:
        self._counted: deque[_Counted] = deque(maxlen=_CONVERSATIONS)
        self._counts: set[int] = set()

    def extends_cut(self, prompt: Prompt) -> bool:
        earlier = self._beginning(prompt)
        return bool(earlier and earlier.is_cut)

    def is_cut(self, prompt: Prompt, tokens: int) -> bool:
        """`tokens` is the server's count of `prompt`."""
        if len(self._counts) < 2:
            self._counts.add(tokens)
        earlier = self._beginning(prompt)
        known = earlier or _Counted((), (), 0)
        added = prompt.messages[len(known.messages) :]
        least, is_short = known.tokens, False
        words = (len(message.text.split()) for message in added if not _thinks(message))
        for least in accumulate(words, initial=known.tokens):
            if is_short := tokens < least - _MARGIN - least // 100:
                break
        # Some servers make their counts up, so a short one needs more evidence.
        is_at_limit = any(abs(tokens - size) <= 4 for size in _USUAL_CONTEXTS)
        is_counting = earlier is not None and len(self._counts) > 1 and tokens >= _SMALLEST_CONTEXT
        is_cut = is_short and (is_at_limit or is_counting)
        # Templates leave out the reasoning of past turns, so a count with any in it is no floor.
        if is_cut or (tokens >= least and not any(map(_thinks, added))):
            if earlier and not is_cut:
                self._counted.remove(earlier)
            self._counted.appendleft(_Counted(tuple(prompt.messages), prompt.tools, tokens, is_cut))
        return is_cut

    def _beginning(self, prompt: Prompt) -> _Counted | None:
        messages = tuple(prompt.messages)
        alike = (one for one in self._counted if one.tools == prompt.tools)
        found = (one for one in alike if messages[: len(one.messages)] == one.messages)
        return max(found, key=lambda one: len(one.messages), default=None)


def _thinks(message: Message) -> bool:
    texts = (message.text, *(str(turn.get("content")) for turn in message.verbatim))
    fields = (key for turn in message.verbatim for key in turn)
    is_inline = message.role == "assistant" and any("</think>" in text for text in texts)
    return is_inline or bool(message.reasoning) or any(key.startswith("reason") for key in fields)
