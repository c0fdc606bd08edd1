"""This module expands Compose's variables, such as `${NAME:-default}`, and parses env files."""

import re
from collections.abc import Callable
from typing import Literal

from terminalbench.tasks.document_limits import MAX_CONFIG_BYTES

Lookup = Callable[[str], str | None]

Unset = Callable[[str, Literal["empty", "required"]], None]
"""This is called for each variable that has neither a value nor a default."""

_TOKEN = re.compile(r"\$\$|\$([A-Za-z_]\w*)|\$\{([A-Za-z_]\w*)(:?[-+?]|(?=\}))|\$\{|\}", re.ASCII)
_BRACE = re.compile(r"\$\$|\$\{|\}")
_ASSIGNMENT = re.compile(
    r"""(?:export[ \t]+)?(?P<name>[\w.\[\]-]+)[ \t]*
        (?:[=:][ \t]*
           (?:'(?P<literal>(?>(?:[^'\\]|\\.)*))'|"(?P<quoted>(?>(?:[^"\\]|\\.)*))"|(?P<bare>(?!['"])[^\n]*))
        )?[ \t]*(?:\#[^\n]*)?(?:\n|\Z)""",
    re.VERBOSE | re.DOTALL,
)
_BLANK = re.compile(r"(?>(?:\s|#[^\n]*)*)")
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", '"': '"', "\\": "\\", "$": "$$"}
_MAX_NESTING = 32


def interpolate(text: str, lookup: Lookup, unset: Unset, depth: int = 0) -> str:
    """Raises ValueError."""
    if depth > _MAX_NESTING:
        raise ValueError(f"nests variables deeper than the limit of {_MAX_NESTING}. Simplify it.")
    pieces: list[str] = []
    position = size = 0
    while token := _TOKEN.search(text, position):
        pieces.append(text[position : token.start()])
        position = token.end()
        if token[0] == "${":
            raise ValueError("has a ${ that names no variable. Write $$ for a plain $.")
        if name := token[1] or token[2]:
            operator, argument = token[3] or "", ""
            if token[2]:
                end = _closing_brace(text, position)
                argument, position = text[position:end], end + 1
            value = lookup(name)
            is_set = bool(value) if operator.startswith(":") else value is not None
            if operator.endswith("+" if is_set else "-"):
                value = interpolate(argument, lookup, unset, depth + 1)
            elif operator.endswith("?") and not is_set:
                unset(name, "required")
                value = "1"  # The task will not run, and this lets the rest of it be read.
            elif value is None and not operator:
                unset(name, "empty")
            pieces.append(value or "")
        else:
            pieces.append(token[0][0])
        if (size := size + len(pieces[-1])) > MAX_CONFIG_BYTES:
            raise ValueError(f"expands past the limit of {MAX_CONFIG_BYTES >> 20} MB. Shorten it.")
    return "".join(pieces) + text[position:]


def _closing_brace(text: str, start: int) -> int:
    open_braces = 1
    for brace in _BRACE.finditer(text, start):
        open_braces += {"${": 1, "}": -1}.get(brace[0], 0)
        if not open_braces:
            return brace.start()
    raise ValueError("has a ${ that is never closed. Add the }.")


def parse_env_file(text: str, lookup: Lookup, unset: Unset) -> dict[str, str]:
    """Raises ValueError, naming the line but not its content."""
    values: dict[str, str] = {}

    def known(name: str) -> str | None:
        return values.get(name) if (value := lookup(name)) is None else value

    position = size = 0
    while (blank := _BLANK.match(text, position)) and blank.end() < len(text):
        try:
            if not (entry := _ASSIGNMENT.match(text, blank.end())):
                raise ValueError("is not NAME=value. Correct it.")
            if (value := _value(entry, known, unset)) is not None:
                values[entry["name"]] = value
                if (size := size + len(value)) > MAX_CONFIG_BYTES:
                    raise ValueError(f"expands past {MAX_CONFIG_BYTES >> 20} MB. Shorten it.")
        except ValueError as error:
            line = text.count("\n", 0, blank.end()) + 1
            raise ValueError(f"line {line} {error}") from None
        position = entry.end()
    return values


def _value(entry: re.Match[str], lookup: Lookup, unset: Unset) -> str | None:
    if entry["literal"] is not None:
        return entry["literal"].replace("\\'", "'")
    if entry["quoted"] is not None:
        text = re.sub(r"\\(.)", lambda found: _ESCAPES.get(found[1], found[0]), entry["quoted"])
    elif entry["bare"] is not None:
        text = entry["bare"].partition(" #")[0].rstrip()
    else:
        if (value := lookup(entry["name"])) is None:
            unset(entry["name"], "empty")
        return value
    return interpolate(text, lookup, unset)
