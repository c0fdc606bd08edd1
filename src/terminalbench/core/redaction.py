"""This keeps keys out of what we store. Known values are matched, whatever their shape."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mmap import mmap

MASK = "[redacted]"

_SHORTEST = 8  # Below this are placeholders such as EMPTY, and words of ordinary output.
_SHORTEST_PASSED = 4
# A passed value may be any word, and must not spoil the fields that we read back.
_OUR_FIELDS = """
    format schema_version task_digest stop_reason party kind event source role at timestamp image
    backend limits_hit
""".split()  # noqa: SIM905
_SECRET_NAME = re.compile(r"KEY|TOKEN|SECRET|PASSW|CREDENTIAL|AUTH", re.IGNORECASE)
_NOT_SECRET_NAME = re.compile(r"AUTHOR(?!IZ)|MAX_.*TOKENS|KEYBOARD|KEYMAP", re.IGNORECASE)


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name)) and not _NOT_SECRET_NAME.search(name)


class Redactor:
    """This masks a set of secrets in text, in JSON data and in bytes."""

    def __init__(
        self, secrets: Iterable[str] = (), passed: Mapping[str, str] | None = None
    ) -> None:
        """`passed` has the variables that the user gave to tasks, by name."""
        self.passed = {k: v for k, v in (passed or {}).items() if len(v) >= _SHORTEST_PASSED}
        named = (value for name, value in self.passed.items() if is_secret_name(name))
        self._keys = {secret for secret in (*secrets, *named) if len(secret) >= _SHORTEST}
        self.keys_only: Redactor = Redactor(self._keys) if self.passed else self
        self._secrets = sorted({*self._keys, *self.passed.values()}, key=len, reverse=True)
        # A screen wraps a long line, which puts a line break anywhere in a key.
        wrapped = (r"(?:\r?\n)?".join(map(re.escape, secret)) for secret in self._secrets)
        self._pattern = re.compile("|".join(wrapped)) if self._secrets else None
        self._encoded = [secret.encode(errors="surrogateescape") for secret in self._secrets]

    def __or__(self, other: "Redactor") -> "Redactor":
        return Redactor([*self._keys, *other._keys], self.passed | other.passed)

    def text(self, text: str) -> str:
        return self._pattern.sub(MASK, text) if self._pattern else text

    def data(self, value: Any) -> Any:
        """JSON data, with every string redacted."""
        if self._pattern is None:
            return value
        if isinstance(value, Mapping):
            return dict(self._item(key, item) for key, item in value.items())
        if isinstance(value, list | tuple):
            return [self.data(item) for item in value]
        return self.text(value) if isinstance(value, str) else value

    def json(self, value: object, indent: int | None = None) -> str:
        return json.dumps(self.data(value), indent=indent, ensure_ascii=False)

    def _item(self, key: object, value: object) -> tuple[object, object]:
        is_ours = isinstance(key, str) and re.fullmatch("[a-z_]+", key)
        for_key = self.keys_only if is_ours else self
        return for_key.data(key), (self.keys_only if key in _OUR_FIELDS else self).data(value)

    def content(self, content: bytes) -> bytes:
        """Keeps the length, so that an archive or a binary file stays readable."""
        for secret in self._encoded:
            content = content.replace(secret, b"*" * len(secret))
        return content

    def occurs_in(self, content: "bytes | mmap") -> bool:
        return any(content.find(secret) >= 0 for secret in self._encoded)

    def split(self, content: bytes) -> tuple[bytes, bytes]:
        """For a stream: the part that is safe to write, and an end that may begin a key."""
        content = self.content(content)
        held = 0
        for secret in self._encoded:
            for length in range(min(len(secret) - 1, len(content)), held, -1):
                if content.endswith(secret[:length]):
                    held = length
                    break
        return content[: len(content) - held], content[len(content) - held :]
