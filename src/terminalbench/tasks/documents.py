"""This module reads TOML, JSON and YAML files into plain data, within limits."""

import re
import stat
from pathlib import Path

from terminalbench.core.errors import UsageError
from terminalbench.tasks.document_limits import MAX_CONFIG_BYTES, MAX_DEPTH

BOM = b"\xef\xbb\xbf"

_KEY_PART = r"""[ \t]*+(?:[\w-]++|"(?>(?:[^"\\\n]|\\.)*)"|'[^'\n]*+')[ \t]*+\."""
_DEEP_KEY = re.compile(rf"(?m)(?:^|[{{,\[])(?:{_KEY_PART}){{{MAX_DEPTH + 1}}}")


def read_bytes(path: Path, limit: int) -> bytes:
    try:
        status = path.stat()
        # Opening a FIFO would wait for a writer.
        if not stat.S_ISREG(status.st_mode):
            raise UsageError(f"{path}: is not a regular file. Replace it with one.")
        if status.st_size > limit:
            raise UsageError(f"{path}: is larger than the limit of {limit >> 20} MB. Shorten it.")
        return path.read_bytes()
    except FileNotFoundError:
        raise UsageError(f"{path}: is missing. Add it.") from None
    except OSError as error:
        raise UsageError(f"{path}: cannot be read: {error.strerror}.") from None


def as_saved_on_unix(content: bytes) -> bytes:
    # A lone CR ends a line only in a file that has no other line ends.
    line_end = b"\r\n" if b"\n" in content else b"\r"
    return content.removeprefix(BOM).replace(line_end, b"\n")


def read_text(path: Path, limit: int = MAX_CONFIG_BYTES) -> str:
    content = as_saved_on_unix(read_bytes(path, limit))
    try:
        text = content.decode()
    except UnicodeDecodeError as error:
        position = error.start
    else:
        if (position := content.find(b"\0")) < 0:
            return text
    line = content.count(b"\n", 0, position) + 1
    raise UsageError(f"{path}: line {line} is not UTF-8 text. Save the file as UTF-8.")


def read_document(path: Path, *, last_key_wins: bool = False) -> object:
    """Parse by the file's extension. A repeated key is an error unless `last_key_wins`."""
    return parse_document(read_text(path), path, last_key_wins=last_key_wins)


def parse_document(text: str, path: Path, *, last_key_wins: bool = False) -> object:
    kind = {".toml": "TOML", ".json": "JSON"}.get(path.suffix.lower(), "YAML")
    try:
        if kind == "YAML":
            from terminalbench.tasks.yaml_document import parse_yaml

            document = parse_yaml(text, last_key_wins=last_key_wins)
        elif kind == "TOML":
            import tomllib

            if _DEEP_KEY.search(text):  # The parser's memory grows with the square of its depth.
                raise RecursionError
            document = tomllib.loads(text)
        else:
            import json

            document = json.loads(text, object_pairs_hook=_unique_keys)
        _check(document, 0)
    except RecursionError:
        raise UsageError(
            f"{path}: is nested deeper than the limit of {MAX_DEPTH} levels. Flatten it."
        ) from None
    except UnicodeEncodeError:
        raise UsageError(f"{path}: an escape names half of a character. Correct it.") from None
    except ValueError as error:
        cause = _pasting_mistake(text, kind, str(error)) or f"{error}. Correct the file."
        raise UsageError(f"{path}: cannot be read as {kind}: {cause}") from None
    return document


def _pasting_mistake(text: str, kind: str, complaint: str) -> str | None:
    """Name what pasting from a page or a chat left behind. Parsers name only its effect."""
    if not text.strip():
        return "it is empty. Fill it in."
    if not (place := re.search(r"line (\d+),? column", complaint)):
        return None
    lines = text.split("\n")
    # A parser often notices only on the next line.
    for number in (int(place[1]), int(place[1]) - 1):
        line = lines[number - 1] if 0 < number <= len(lines) else ""
        if line.startswith("```"):
            return f"line {number} is a Markdown fence. Remove it."
        if re.match(r"""(?>(?:[^'"#\xa0]|"[^"]*+"|'[^']*+')*)\xa0""", line):
            return f"line {number} has a no-break space. Replace it with a plain one."
        if kind == "YAML" and "'\\t'" in complaint and re.match(r" *\t", line):
            return f"line {number} is indented with a tab. Use spaces."
    return None


def _unique_keys(pairs: list[tuple[str, object]]) -> dict[str, object]:
    mapping: dict[str, object] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"the key {key!r} appears twice")
        mapping[key] = value
    return mapping


def _check(value: object, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise RecursionError
    if isinstance(value, str):
        value.encode()
    elif isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            _check(item, depth + 1)
