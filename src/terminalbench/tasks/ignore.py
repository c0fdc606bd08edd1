"""This module turns a `.dockerignore` file into a filter on the paths of a tree."""

import posixpath
import re
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Literal

Decision = Literal["keep", "drop", "search"]
"""`search` drops a folder itself, though something inside it may be kept."""
Filter = Callable[[str, bool], Decision]
"""Takes a path, and whether it is a folder."""


def dockerignore(text: str) -> Filter:
    """Unlike git's, these patterns start at the root, and `!` reaches into a dropped folder."""
    rules: list[tuple[bool, list[str]]] = []
    for line in text.split("\n"):
        if line.strip() and not line.startswith("#"):
            pattern = line.strip()
            rules.append((pattern.startswith("!"), _segments(pattern.removeprefix("!").strip())))
    dropped_folder: Decision = "search" if any(keeps for keeps, _ in rules) else "drop"

    def judge(path: str, is_folder: bool) -> Decision:
        parts = path.split("/")
        if next((keeps for keeps, rule in reversed(rules) if _covers(rule, parts)), True):
            return "keep"
        return dropped_folder if is_folder else "drop"

    return judge


def _segments(pattern: str) -> list[str]:
    segments = []
    for segment in posixpath.normpath(pattern).lstrip("/").split("/"):
        segment = re.sub(r"\\(.)", r"[\1]", segment.replace("[^", "[!")).replace("[!]", "!")
        segments += ["**", segment[1:]] if re.match(r"\*\*.", segment) else [segment]
    # `logs/**` is what the folder holds, and not the folder.
    return [*segments, "*"] if segments[-1] == "**" else segments


def _covers(rule: list[str], parts: list[str]) -> bool:
    """Whether the rule matches the path or a folder above it."""
    consumed = {0}
    for segment in rule:
        if segment == "**":
            consumed = set(range(min(consumed), len(parts) + 1))
        else:
            consumed = {
                n + 1 for n in consumed if n < len(parts) and fnmatchcase(parts[n], segment)
            }
        if not consumed:
            return False
    return True
