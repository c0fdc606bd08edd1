"""This module makes the built-in payloads, and the protocol's fixtures of one line many times.

A payload is an endless stream of self-contained pieces. A report names it by its digest, so any
change here ends comparison with older reports.
"""

import base64
import hashlib
from collections.abc import Callable, Iterator, Sequence
from itertools import cycle
from random import Random
from string import ascii_letters, digits, punctuation
from typing import NamedTuple

from terminalbench.emulator.tty import BEGIN_FRAME, END_FRAME, Size

_GLYPHS = ascii_letters + digits + punctuation
_TEXT = _GLYPHS + " " * 16

IMAGE_ID = 7411
ESCAPE_BYTES = 8000
_IMAGE_SIDE = 256
_IMAGE_CHUNK = 4096

LINE_COUNT = 100_000
_PLAIN = (
    "the quick brown fox jumps over the lazy dog 0123456789 abcdefghijklmnopqrstuvwxyz "
    "tbench-render-throughput-fixture-line"
)
_CJK = (
    "こんにちは、世界🌏 The quick brown 狐 jumps over 怠け者の犬 ASCII0123456789 "
    "絵文字✨🚀 全角テストtbench-cjk-fixture-line"
)
LINES = {
    "plain": f"{_PLAIN}\n".encode(),
    "ansi": f"\x1b[32m{_PLAIN}\x1b[0m\n".encode(),
    "cjk": f"{_CJK}\n".encode(),
}


def _span(first: int, count: int) -> list[str]:
    return [chr(first + offset) for offset in range(count)]


_SCRIPTS = (
    _span(0x4E00, 256),  # Han
    _span(0x3041, 83),  # Hiragana
    _span(0xAC00, 128),  # Hangul
    _span(0x0430, 32),  # Cyrillic
    _span(0x03B1, 25),  # Greek
    _span(0x00E0, 23),  # Accented Latin
    [letter + mark for letter in "aeiou" for mark in _span(0x0300, 5)],
    _span(0x2500, 64),  # Box drawing
    _span(0x1F600, 48),  # Emoji
)


def _between(rng: Random, low: int, high: int) -> int:
    # Of `Random`'s methods, only `random` gives the same numbers in every version of Python.
    return low + int(rng.random() * (high - low + 1))


def _some(rng: Random, alphabet: Sequence[str], count: int) -> str:
    size, draw = len(alphabet), rng.random
    return "".join([alphabet[int(draw() * size)] for _ in range(count)])


def _ascii(rng: Random, size: Size) -> Iterator[str]:
    """Lines as in a log, of which one in five wraps."""
    while True:
        yield "\r\n" + _some(rng, _TEXT, _between(rng, 0, size.columns * 5 // 4))


def _unicode(rng: Random, size: Size) -> Iterator[str]:
    while True:
        count = _between(rng, 1, size.columns // 7)
        scripts = (_SCRIPTS[_between(rng, 0, len(_SCRIPTS) - 1)] for _ in range(count))
        yield "\r\n" + " ".join(_some(rng, each, _between(rng, 2, 8)) for each in scripts)


def _dense_colour(rng: Random, size: Size) -> Iterator[str]:
    """Repaints the screen, with colours of its own for every cell."""
    for row in cycle(range(1, size.rows + 1)):
        cells = (
            f"\x1b[38;5;{_between(rng, 16, 255)};48;5;{_between(rng, 16, 255)}m{glyph}"
            for glyph in _some(rng, _GLYPHS, size.columns)
        )
        yield f"\x1b[{row};1H{''.join(cells)}\x1b[0m"


def _cursor_motion(rng: Random, size: Size) -> Iterator[str]:
    """A jump and a step for every two characters."""
    while True:
        row, column = _between(rng, 1, size.rows), _between(rng, 1, size.columns - 10)
        pair = _some(rng, _GLYPHS, 2)
        step = f"\x1b[{_between(rng, 1, 8)}{_some(rng, 'ABCD', 1)}"
        yield f"\x1b[{row};{column}H{pair[0]}{step}{pair[1]}"


def _scroll_regions(rng: Random, size: Size) -> Iterator[str]:
    """Scrolls a part of the screen up or down, as an editor or a pager does."""
    while True:
        third = size.rows // 3
        top, bottom = _between(rng, 1, third), _between(rng, size.rows - third, size.rows)
        edge, scroll = (bottom, "\r\n") if rng.random() < 0.5 else (top, "\r\x1bM")
        lines = (scroll + _some(rng, _TEXT, _between(rng, 1, 32)) for _ in range(size.rows))
        yield f"\x1b[{top};{bottom}r\x1b[{edge};1H{''.join(lines)}\x1b[r"


def image(pixels: bytes, side: int) -> str:
    """A square of RGBA, sent by kitty's graphics protocol to be kept, with no reply."""
    data = base64.b64encode(pixels).decode()
    chunks = [data[at : at + _IMAGE_CHUNK] for at in range(0, len(data), _IMAGE_CHUNK)]
    first = f"a=t,f=32,i={IMAGE_ID},s={side},v={side},"
    return "".join(
        f"\x1b_G{first if n == 1 else ''}q=2,m={int(n < len(chunks))};{chunk}\x1b\\"
        for n, chunk in enumerate(chunks, 1)
    )


def images(rng: Random, _: Size) -> Iterator[str]:
    while True:
        noise = hashlib.shake_128(_some(rng, _GLYPHS, 16).encode())
        yield image(noise.digest(4 * _IMAGE_SIDE**2), _IMAGE_SIDE)


def long_escape(text: str) -> str:
    """OSC 6, which terminals read and then have no use for."""
    return f"\x1b]6;{text}\x1b\\"


def long_escapes(rng: Random, _: Size) -> Iterator[str]:
    while True:
        yield long_escape(_some(rng, ascii_letters, ESCAPE_BYTES))


def frames(rng: Random, size: Size) -> Iterator[str]:
    """Repaints the screen, with a colour for each row, as a full-screen program does."""
    while True:
        rows = (
            f"\x1b[{row};1H\x1b[38;5;{_between(rng, 16, 255)}m{_some(rng, _TEXT, size.columns)}"
            for row in range(1, size.rows + 1)
        )
        yield f"{BEGIN_FRAME.decode()}{''.join(rows)}\x1b[0m{END_FRAME.decode()}"


class Payload(NamedTuple):
    """A payload generates one kind of terminal output."""

    pieces: Callable[[Random, Size], Iterator[str]]
    summary: str


PAYLOADS = {
    "ascii": Payload(_ascii, "Lines as in a log, some wrapping"),
    "unicode": Payload(_unicode, "Wide, combining and emoji text"),
    "dense-colour": Payload(_dense_colour, "Two colours of its own for every cell"),
    "cursor-motion": Payload(_cursor_motion, "A cursor move for every character"),
    "scroll-regions": Payload(_scroll_regions, "Part of the screen scrolled up and down"),
}


def blocks(name: str, payload: Payload, size: Size, count: int, block_bytes: int) -> list[bytes]:
    """Cut a payload into blocks. Each starts on the bottom row, wherever the cursor was left."""
    pieces = payload.pieces(Random(name), size)
    made = []
    for _ in range(count):
        block = bytearray(b"\x1b[%d;1H" % size.rows)
        while len(block) < block_bytes:
            block += next(pieces).encode()
        made.append(bytes(block))
    return made


def fixture(variant: str) -> bytes:
    return LINES[variant] * LINE_COUNT
