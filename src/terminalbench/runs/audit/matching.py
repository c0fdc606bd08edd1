"""This finds known lines in a text, however a terminal or a tool has wrapped or quoted them."""

import re
from collections import defaultdict
from collections.abc import Iterable

SHORTEST_LINE = 12
"""A shorter line, such as `return None`, is anyone's."""

_DROPPED = re.compile(r"""\\[nt]|[\s'"\\]+""")
_MARGIN = re.compile(r"(?m)^(?: *\d+[\t→]|\+)")
_SHORTEST_WORD = 4
_FEW = 300
"""Up to here, a search for each piece is faster than one pass over the text."""


def squeezed(text: str) -> str:
    """Strip a text of spaces, quotes, line numbers and the marks of a diff."""
    return _DROPPED.sub("", _MARGIN.sub("", text))


def long_lines(text: str) -> set[str]:
    """Public tasks share their canary strings among all their files."""
    lines = (squeezed(line) for line in text.splitlines() if "canary" not in line.lower())
    return {line for line in lines if len(line) >= SHORTEST_LINE}


def pieces_of(text: str) -> set[str]:
    """Return the pieces by which a text is recognised: its long lines, or else all of it."""
    return long_lines(text) or {squeezed(text)} - {""}


def weight(pieces: Iterable[str]) -> int:
    return sum(map(len, pieces))


class Finder:
    """This looks for many pieces at once."""

    def __init__(self, pieces: Iterable[str]) -> None:
        self._by_start: dict[str, set[str]] = defaultdict(set)
        self._short = set()
        for piece in pieces:
            if len(piece) < SHORTEST_LINE:
                self._short.add(piece)
            else:
                self._by_start[piece[:SHORTEST_LINE]].add(piece)

    def shown_in(self, text: str) -> set[str]:
        """A short piece must be a line, or end one, since it is often part of something else."""
        lines = text.splitlines() if self._short else []
        ends = (squeezed(re.split(r"[\s:=]", line.strip())[-1]) for line in lines)
        candidates = {*map(squeezed, lines), *(end for end in ends if len(end) >= _SHORTEST_WORD)}
        return self._long_in(squeezed(text)) | (self._short & candidates)

    def written_in(self, text: str) -> set[str]:
        flat = squeezed(text)
        short = (one for one in self._short if one in flat)
        alone = {one for one in short if re.search(rf"(?<!\d){re.escape(one)}(?!\d)", flat)}
        return self._long_in(flat) | alone

    def _long_in(self, flat: str) -> set[str]:
        present: Iterable[str] = self._by_start
        if len(self._by_start) > _FEW:
            starts = (flat[at : at + SHORTEST_LINE] for at in range(len(flat)))
            present = self._by_start.keys() & starts
        return {piece for start in present for piece in self._by_start[start] if piece in flat}
