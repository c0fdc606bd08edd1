"""These functions split an instruction into words, and fill in variables, as BuildKit does."""

import json
import re
from collections.abc import Mapping

_WORD = re.compile(r"""(?>(?:[^\s"'\\]|\\.|"(?>(?:[^"\\]|\\.)*)"|'[^']*+')+)""")
_NAME = r"(\d+|[-@*#?$!]|\w+)"
_PLAIN = re.compile(rf"{_NAME}|\{{{_NAME}\}}")
_WITH_WORD = re.compile(rf"\{{{_NAME}(:?)([-+?])")


class UnreadableWord(Exception):
    """The Dockerfile has a form that we do not know, or a mistake that its builder will name."""


def split_words(text: str) -> list[str]:
    """The words keep their quotes."""
    if _WORD.sub("", text).strip():
        raise UnreadableWord("an open quote")
    return _WORD.findall(text)


def is_pattern(path: str) -> bool:
    return any(mark in path for mark in "*?[")


def assignments(text: str) -> list[tuple[str, str]]:
    """The names and values of an ENV or a LABEL, as they are written."""
    words = split_words(text)
    is_old_form = not words or "=" not in words[0]
    pairs = [text.split(maxsplit=1)] if is_old_form else [word.split("=", 1) for word in words]
    if any(len(pair) != 2 for pair in pairs):
        raise UnreadableWord("a name with no value")
    return [(name, value) for name, value in pairs]


def json_words(text: str) -> list[str] | None:
    """None unless it is written as a JSON array."""
    try:
        listed = json.loads(text) if text.startswith("[") else None
    except ValueError:
        return None
    if listed and not all(isinstance(word, str) for word in listed):
        raise UnreadableWord("an array that holds more than strings")
    return listed


def expand(word: str, variables: Mapping[str, str], *, quotes: bool = True) -> str:
    """Without `quotes` they are plain characters, as in a here-document."""
    return _Expansion(word, variables, quotes).until(None)


def expand_if_readable(word: str, variables: Mapping[str, str]) -> str:
    """A word that cannot be read stays as it is."""
    try:
        return expand(word, variables)
    except (UnreadableWord, RecursionError):
        return word


class _Expansion:
    """This reads one word from left to right."""

    def __init__(self, text: str, variables: Mapping[str, str], quotes: bool) -> None:
        self._text, self._variables, self._quotes = text, variables, quotes
        self._at = 0

    def until(self, end: str | None) -> str:
        pieces = []
        while (character := self._take()) != (end or ""):
            if not character:
                raise UnreadableWord(f"a missing {end}")
            if end == "'":
                pieces.append(character)
            elif character == "$":
                pieces.append(self._variable())
            elif character == "\\" and (end != '"' or self._is_next('"', "$", "\\")):
                pieces.append(self._take())
            elif character in "'\"" and self._quotes and end != '"':
                pieces.append(self.until(character))
            else:
                pieces.append(character)
        return "".join(pieces)

    def _variable(self) -> str:
        if use := self._match(_PLAIN):
            return self._variables.get(use[1] or use[2], "")
        if use := self._match(_WITH_WORD):
            name, colon, sign = use.groups()
            value, word = self._variables.get(name), self.until("}")
            if value is not None and (value or not colon):
                return word if sign == "+" else value
            if sign == "?":
                raise UnreadableWord(f"no value for {name}")
            return word if sign == "-" else ""
        if self._is_next("{"):
            raise UnreadableWord("a pattern in a variable")
        return "$"

    def _take(self) -> str:
        self._at += 1
        return self._text[self._at - 1 : self._at]

    def _is_next(self, *characters: str) -> bool:
        return self._text.startswith(characters, self._at)

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self._text, self._at):
            self._at = found.end()
        return found
