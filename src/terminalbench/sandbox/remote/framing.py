"""Our scripts mark the parts of a stream: with a random delimiter, or as frames with a header."""

import os
import re
import struct
from collections.abc import AsyncIterator, Callable

from terminalbench.sandbox.protocol import Sink
from terminalbench.sandbox.remote.provider import Stream

_MAX_DIGITS = 12
_HEADER = struct.Struct("!BII")


def write_frame(stream: Stream, kind: int, number: int, data: bytes) -> None:
    stream.write(_HEADER.pack(kind, number, len(data)) + data)


async def read_frames(stream: Stream, errors: Sink) -> AsyncIterator[tuple[int, int, bytes]]:
    """The kind, number and data of each frame in the stream's standard output."""
    held = bytearray()
    while piece := await stream.read():
        (held.extend if piece[0] == 1 else errors)(piece[1])
        while len(held) >= _HEADER.size:
            kind, number, size = _HEADER.unpack_from(held)
            if len(held) < (end := _HEADER.size + size):
                break
            yield kind, number, bytes(held[_HEADER.size : end])
            del held[:end]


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
