"""This keeps a conversation as one sequence of tokens, in which replies stay as they were sampled.

Tokenising a reply again could give other ids, and many chat templates rewrite earlier turns. So
the sequence only ever grows, and the template supplies just what stands between two replies.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from terminalbench.core.errors import UsageError

_REPLY, _PROMPT = "TBENCHREPLY", "TBENCHPROMPT"
"""Each stands for a message's text, so that its place in a rendered template can be found."""


@dataclass(frozen=True)
class ChatTemplate:
    """This tokenises what a model is told, with a tokenizer of the transformers library."""

    tokenizer: Any
    options: Mapping[str, Any]
    """For `apply_chat_template`."""
    stop_ids: Collection[int]

    def opening(self, prompt: str, system_prompt: str | None) -> list[int]:
        return self._encode([_message("system", system_prompt)] if system_prompt else [], prompt)

    def after(self, reply: Sequence[int], prompt: str) -> list[int]:
        """What ends that reply's turn, the prompt, and what begins the next reply."""
        ids = self._encode([_message("user", "Begin."), _message("assistant", _REPLY)], prompt)
        # A model that was not cut off has ended its turn itself. A space may precede that token.
        is_ended = self.is_whole(reply) and reply[-1] in ids[:2]
        return ids[ids.index(reply[-1]) + 1 :] if is_ended else ids

    def is_whole(self, reply: Sequence[int]) -> bool:
        return bool(reply) and reply[-1] in self.stop_ids

    def text(self, reply: Sequence[int]) -> str:
        return str(self.tokenizer.decode(reply, skip_special_tokens=True))

    def _encode(self, earlier: list[dict[str, str]], prompt: str) -> list[int]:
        as_text = self._ids(prompt, split_special_tokens=True)
        if as_text == self._ids(prompt):
            return self._ids(self._render(earlier, prompt))
        # A terminal that prints a special token's name must not end the turn with it.
        before, _, after = self._render(earlier, _PROMPT).rpartition(_PROMPT)
        return self._ids(before) + as_text + self._ids(after)

    def _render(self, earlier: list[dict[str, str]], prompt: str) -> str:
        """The text from the start, or from the end of the reply if `earlier` has one."""
        text: str = self.tokenizer.apply_chat_template(
            [*earlier, _message("user", prompt)],
            tokenize=False,
            add_generation_prompt=True,
            **self.options,
        )
        if not earlier or earlier[-1]["role"] != "assistant":
            return text
        if _REPLY not in text:
            raise UsageError("The chat template leaves out earlier replies. Use one that has them.")
        return text.partition(_REPLY)[2]

    def _ids(self, text: str, **options: bool) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False, **options))


@dataclass
class TokenSequence:
    """This is a first prompt and all that follows it, up to the end of the latest reply."""

    prompt_ids: list[int] = field(default_factory=list)
    completion_ids: list[int] = field(default_factory=list)
    env_mask: list[int] = field(default_factory=list)
    """For each of `completion_ids`, 1 if it was sampled."""
    logprobs: list[float] = field(default_factory=list)

    @property
    def ids(self) -> list[int]:
        return self.prompt_ids + self.completion_ids

    def add_turn(self, given: list[int], reply: list[int], logprobs: list[float] | None) -> None:
        if not self.prompt_ids:
            self.prompt_ids, given = given, []
        self.completion_ids += given + reply
        self.env_mask += [0] * len(given) + [1] * len(reply)
        self.logprobs += [0.0] * len(given) + (logprobs or [0.0] * len(reply))


def _message(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}
