"""Telling our scripts' own lines from the output around them."""

import os
import re
from collections.abc import Callable

from terminalbench.sandbox.protocol import Sink

_MAX_DIGITS = 12


def new_mark() -> str:
    """Output cannot hold it by chance, and a command that was not told it cannot guess it."""
    return "\x1e" + os.urandom(12).hex()


class FrameReader:
    """Takes a stream in pieces of any size. A line of ours is the mark, a number and a newline."""

    def __init__(self, mark: str, output: Sink, number: Callable[[int], None]) -> None:
        self._mark = mark.encode()
        self._line = re.compile(re.escape(self._mark) + rb"(\d{1,%d})\n" % _MAX_DIGITS)
        self._output, self._number = output, number
        self._held = b""

    def feed(self, data: bytes) -> None:
        data, start = self._held + data, 0
        for line in self._line.finditer(data):
            self._emit(data[start : line.start()])
            self._number(int(line[1]))
            start = line.end()
        end = data.rfind(self._mark[:1], max(start, len(data) - len(self._mark) - _MAX_DIGITS))
        if end < 0 or not self._mark.startswith(data[end : end + len(self._mark)]):
            end = len(data)
        self._held = data[end:]
        self._emit(data[start:end])

    def _emit(self, data: bytes) -> None:
        if data:
            self._output(data)
