"""A random delimiter tells our scripts' own lines from the output around them."""

import os
import re
from collections.abc import Callable

from terminalbench.sandbox.protocol import Sink

_MAX_DIGITS = 12


def new_delimiter() -> str:
    """A random delimiter, which output cannot hold by chance and a command cannot guess."""
    return "\x1e" + os.urandom(12).hex()


class FrameReader:
    """This reader splits a stream, in pieces of any size, into output and our own lines.

    A line of ours is the delimiter, a number and a newline.
    """

    def __init__(self, delimiter: str, output: Sink, number: Callable[[int], None]) -> None:
        self._delimiter = delimiter.encode()
        self._line = re.compile(re.escape(self._delimiter) + rb"(\d{1,%d})\n" % _MAX_DIGITS)
        self._output, self._number = output, number
        self._held = b""

    def feed(self, data: bytes) -> None:
        data, start = self._held + data, 0
        for line in self._line.finditer(data):
            self._emit(data[start : line.start()])
            self._number(int(line[1]))
            start = line.end()
        earliest = max(start, len(data) - len(self._delimiter) - _MAX_DIGITS)
        end = data.rfind(self._delimiter[:1], earliest)
        if end < 0 or not self._delimiter.startswith(data[end : end + len(self._delimiter)]):
            end = len(data)
        self._held = data[end:]
        self._emit(data[start:end])

    def _emit(self, data: bytes) -> None:
        if data:
            self._output(data)
