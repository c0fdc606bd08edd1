"""`tbench shell` shows the sandbox's terminal on the user's, or as plain text in a pipe."""

import sys
from contextlib import suppress

from terminalbench.tasks.grading import without_escapes

_LONGEST_LINE = 2**16


class Screen:
    """A screen writes to standard output, without escape sequences if that is no terminal."""

    def __init__(self) -> None:
        self._is_terminal = sys.stdout.isatty()
        self._unfinished = b""

    def show(self, data: bytes) -> None:
        if not self._is_terminal:
            # Whole lines only, since an escape sequence or a character may come in two parts.
            data = self._unfinished + data.replace(b"\r", b"")
            end = len(data) if len(data) > _LONGEST_LINE else data.rfind(b"\n") + 1
            text, self._unfinished = data[:end].decode(errors="surrogateescape"), data[end:]
            data = without_escapes(text).encode(errors="surrogateescape")
        with suppress(BrokenPipeError):
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()

    def say(self, text: str) -> None:
        self.show(f"\r\n[tbench] {text}\r\n".encode(errors="replace"))
