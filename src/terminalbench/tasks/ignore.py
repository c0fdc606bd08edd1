"""The two kinds of ignore file, each as a test on a path within a tree."""

import posixpath
import re
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Literal

from terminalbench.core.errors import UsageError

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

    from terminalbench.tasks.folder import TaskFolder

Verdict = Literal["keep", "drop", "search"]
"""`search` drops a folder itself, though something inside it may be kept."""
Filter = Callable[[str, bool], Verdict]
"""Takes a path, and whether it is a folder."""

HARBORIGNORE = ".harborignore"


def dockerignore(text: str) -> Filter:
    """Unlike git's, these patterns start at the root, and `!` reaches into a dropped folder."""
    rules: list[tuple[bool, list[str]]] = []
    for line in text.split("\n"):
        if line.strip() and not line.startswith("#"):
            pattern = line.strip()
            rules.append((pattern.startswith("!"), _segments(pattern.removeprefix("!").strip())))
    dropped_folder: Verdict = "search" if any(keeps for keeps, _ in rules) else "drop"

    def judge(path: str, is_folder: bool) -> Verdict:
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


def harborignore(folder: "TaskFolder", top: str) -> Filter:
    """Git's rules, from an ignore file in `top` or any folder below it."""
    specs: dict[str, GitIgnoreSpec | None] = {}

    def rules_in(directory: str) -> "GitIgnoreSpec | None":
        if directory not in specs:
            file = posixpath.join(top, directory, HARBORIGNORE)
            specs[directory] = _gitignore(folder, file) if folder.has(file) else None
        return specs[directory]

    def judge(path: str, is_folder: bool) -> Verdict:
        parts = path.split("/")
        ignored = False
        for depth in range(len(parts)):
            if spec := rules_in("/".join(parts[:depth])):
                match = spec.check_file("/".join(parts[depth:]) + "/" * is_folder).include
                ignored = ignored if match is None else match
        return "drop" if ignored or parts[-1] == HARBORIGNORE else "keep"

    return judge


def _gitignore(folder: "TaskFolder", file: str) -> "GitIgnoreSpec":
    from pathspec import GitIgnoreSpec

    try:
        return GitIgnoreSpec.from_lines(folder.text(file).split("\n"))
    except ValueError as error:
        raise UsageError(f"{folder.root / file}: {error}. Correct that line.") from None
