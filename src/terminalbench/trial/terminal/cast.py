"""This module records the terminal, in asciicast version 2."""

import codecs
import json
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

from terminalbench.core.redaction import Redactor

MAX_RECORDED = 8 * 2**20
"""Bytes of the file. After that the recording says that it was cut, and takes no more."""


class Cast:
    """A cast writes the terminal's input and output to a file, with secrets redacted."""

    def __init__(self, path: Path, size: tuple[int, int], redactor: Redactor) -> None:
        self._path, self._redactor = path, redactor
        self._started = time.monotonic()
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = b""
        self._room = MAX_RECORDED
        self.events = 0
        """How many it has recorded."""
        self._asides: set[int] = set()
        self.tap: Callable[[bytes], None] | None = None
        """Gets all output as it arrives, in place of the recording."""
        header = {"version": 2, "width": size[0], "height": size[1], "timestamp": int(time.time())}
        self._unwritten = [json.dumps(header | {"env": {"TERM": "xterm-256color"}})]

    @property
    def is_full(self) -> bool:
        return self._room <= 0

    def output(self, data: bytes) -> None:
        if self.tap:
            self.tap(data)
        elif not self.is_full:
            ready, self._held = self._redactor.split(self._held + data[: self._room])
            self._event("o", self._decoder.decode(ready))

    @contextmanager
    def aside(self) -> Iterator[None]:
        """What is recorded meanwhile comes of our own typing, and not of the agent's."""
        first = self.events
        try:
            yield
        finally:
            self._asides.update(range(first, self.events))

    def output_since(self, event: int) -> str:
        """It leaves out what was recorded within `aside`."""
        self.flush()
        return recorded_output(self._path, event, self._asides)

    def input(self, text: str) -> None:
        self._event("i", self._redactor.text(text))

    def marker(self, label: str) -> None:
        self._event("m", label)

    def flush(self) -> None:
        """Called between turns and not as output arrives, so that a full disk has a caller."""
        lines, self._unwritten = self._unwritten, []
        if lines:
            with self._path.open("a", encoding="utf-8", errors="replace") as file:
                file.write("\n".join(lines) + "\n")

    def close(self) -> None:
        self._event("o", self._decoder.decode(self._held, final=True))
        self._held = b""
        self.flush()

    def _event(self, kind: str, text: str) -> None:
        if not text or self.is_full:
            return
        self.events += 1
        elapsed = round(time.monotonic() - self._started, 4)
        self._unwritten.append(json.dumps([elapsed, kind, text], ensure_ascii=False))
        self._room -= len(self._unwritten[-1].encode(errors="replace"))
        if self.is_full:
            notice = f"\r\n[... the recording stops here, at {MAX_RECORDED // 2**20} MB ...]\r\n"
            self._unwritten.append(json.dumps([elapsed, "o", notice]))


def recorded_output(path: Path, first: int = 0, skipped: Collection[int] = ()) -> str:
    """What the terminal was sent, without the times."""
    with path.open("rb") as file:
        lines = enumerate(islice(file, first + 1, None), first)
        events = [json.loads(line) for number, line in lines if number not in skipped]
    return "".join(text for _, kind, text in events if kind == "o")
