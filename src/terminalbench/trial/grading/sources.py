"""This module reads the text of a step's tests, and finds the programs that they call."""

import posixpath
import re

from terminalbench.tasks.task import Verifier
from terminalbench.tasks.tree import Entry, Tree

_MAX_SOURCE = 2**20
_MAX_SOURCES = 2000
_ALWAYS_CALLED = {"bash", "sh", "env"}
_BEFORE_COMMAND = r"(?:^|[;&|(`{!]|\b(?:if|then|else|elif|do|while|until|exec|sudo|time|run|-m)\b)"
_COMMAND = re.compile(rf"(?m){_BEFORE_COMMAND}[ \t]*+(?>(?:\w++=\S*+[ \t]++)*)[\"']?([\w./+-]++)")
_SUBPROCESS = re.compile(
    r"""\b(?:run|system|call|check_output|Popen)\(\s*+\[?\s*+f?["']([\w./+-]++)"""
)


def source_texts(files: Tree) -> dict[str, str]:
    """The files that are text and small enough to be source code, by path."""
    found = ((entry.path, _text(entry)) for entry in files.entries[:_MAX_SOURCES])
    return {path: text for path, text in found if text is not None}


def whole_text(verifier: Verifier) -> str:
    return "\n".join([*verifier.argv, *source_texts(verifier.files).values()])


def called_programs(verifier: Verifier) -> set[str]:
    """Each word that stands where a command would, in the tests' scripts."""
    sources = source_texts(verifier.files)
    scripts = [text for path, text in sources.items() if path.endswith(".sh")]
    text = re.sub(r"(?m)(?:^|\s)#.*", "", "\n".join([*verifier.argv, *scripts]))
    words = _COMMAND.findall(text) + _SUBPROCESS.findall("\n".join(sources.values()))
    called = {posixpath.basename(word) for word in words} | _ALWAYS_CALLED
    return called | {"pytest", "python", "python3"} if "pytest" in text else called


def has_name(text: str, name: str) -> bool:
    """Say whether `text` has `name` as a word of its own."""
    return name in text and bool(re.search(rf"(?<![\w.-]){re.escape(name)}(?![\w-]|\.\w)", text))


def _text(entry: Entry) -> str | None:
    content = entry.read(_MAX_SOURCE)
    if content is None or len(content) > _MAX_SOURCE or b"\0" in content:
        return None
    return content.decode(errors="surrogateescape")
