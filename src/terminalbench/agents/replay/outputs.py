"""This compares what a replayed turn shows with what the stored one showed.

Clock times, durations and the ids that a system hands out differ in every run. The ids are paired
up, so that a later stored command such as `kill 41` reaches the same thing under its new id.
"""

import re
from itertools import zip_longest
from typing import Any

from terminalbench.core.likeness import is_process_row, loosely_blurred, was_written_over

_TOKEN = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|\d+\.\d+\b|\w+|\S")
_BEFORE_ID = re.compile(
    r"(?:\b(?:p?pid|process|(?:chunk|session|cell|with|task|agent)[ _]?id)\W{0,4}"
    r"|\[\d+\][+-]? |/proc/|\btmp\.|\btbench-|(?:127\.0\.0\.1|localhost):)$",
    re.IGNORECASE,
)
_TEMPORARY = re.compile(r"0x[0-9a-f]{6,}|tmp\w{6,8}|[0-9a-f-]{36}(?=/)")
_LISTS_PIDS = re.compile(r"\$[!$]|[.\w]pid\b|\b(?:ps|top|pgrep|pidof|lsof|fuser|jobs|ss|netstat)\b")
_TAKES_PIDS = re.compile(r"(?:\b(?:kill|wait|pid|PID)\b|\s-p\b|/proc/)[^;&|\n\\\"]*")
_NUMBER = re.compile(r"(?<![\w.-])\d+\b(?!\.\d)")
_COMMIT = re.compile(r"[0-9a-f]{7,40}")
_QUOTED = 160
_CONTEXT = 40


class Outputs:
    """This compares one replay's outputs in turn, and keeps the ids that it has paired."""

    def __init__(self) -> None:
        self._ids: dict[str, str] = {}

    def difference(self, stored: str, now: str, commands: str) -> str | None:
        """Two sentences that quote the first lines which differ. `commands` led to the output."""
        if stored == now:
            return None
        lists_pids, has_commits = bool(_LISTS_PIDS.search(commands)), "git " in commands
        for was, is_now in zip_longest(lines_of(stored), lines_of(now), fillvalue=""):
            if was != is_now and not self._is_alike(was, is_now, lists_pids, has_commits):
                return "It showed {}, and now shows {}.".format(*_quoted(was, is_now))
        return None

    def renamed(self, value: Any, key: str = "") -> Any:
        """A stored reply's text or arguments, with the ids of this replay."""
        if not self._ids:
            return value
        if isinstance(value, dict):
            return {name: self.renamed(item, name) for name, item in value.items()}
        if isinstance(value, list):
            return [self.renamed(item, key) for item in value]
        if key.lower().endswith("id") and (new := self._ids.get(str(value))):
            return int(new) if isinstance(value, int) and new.isdecimal() else new
        if not isinstance(value, str):
            return value
        # A small number can mean anything, so only one that stands for a process is replaced.
        value = _TAKES_PIDS.sub(lambda found: _NUMBER.sub(self._new_id, found[0]), value)
        return _TOKEN.sub(lambda one: one[0] if one[0].isdecimal() else self._new_id(one), value)

    def _new_id(self, found: re.Match[str]) -> str:
        word = found[0]
        if word not in self._ids and _COMMIT.fullmatch(word):  # It may be shortened.
            longer = (new for old, new in self._ids.items() if old.startswith(word))
            return next(longer, word)[: len(word)]
        return self._ids.get(word, word)

    def _is_alike(self, stored: str, now: str, lists_pids: bool, has_commits: bool) -> bool:
        is_row = lists_pids and is_process_row(stored)
        stored, now = loosely_blurred(stored), loosely_blurred(now)
        for was, is_now in zip_longest(_TOKEN.finditer(stored), _TOKEN.finditer(now)):
            if not (was and is_now):
                return False
            old, new = was[0], is_now[0]
            if new in (old, self._new_id(was)):
                continue
            if is_row and _is_usage(was, new):
                continue
            # Statuses are 0 and 1 far more often than processes are.
            are_numbers = all(word.isdecimal() and word not in "01" for word in (old, new))
            is_id = (
                _BEFORE_ID.search(stored, max(was.start() - _CONTEXT, 0), was.start())
                and (are_numbers or min(len(old), len(new)) >= 6)
            ) or (_TEMPORARY.match(stored, was.start()) and _TEMPORARY.match(now, is_now.start()))
            is_commit = has_commits and _COMMIT.fullmatch(old) and _COMMIT.fullmatch(new)
            if not (is_id or is_commit or (lists_pids and are_numbers)):
                return False
            self._ids[old] = new
        return True


def _is_usage(found: re.Match[str], new: str) -> bool:
    """Whether it is a number in a row of `ps` or `top` that follows the process's id."""
    are_numbers = all(word.replace(".", "").isdecimal() for word in (found[0], new))
    return are_numbers and _NUMBER.search(found.string, 0, found.start()) is not None


def words_of(text: str) -> set[str]:
    """Return the words by which one request is told from another."""
    return {word for line in lines_of(text) for word in loosely_blurred(line).split()}


def lines_of(text: str) -> list[str]:
    """An agent may give the output within JSON. Columns shift with the width of a number."""
    lines = text.replace("\\n", "\n").split("\n")
    return [" ".join(line.split()) for line in lines if line.strip() and not was_written_over(line)]


def _quoted(*lines: str) -> list[str]:
    same = next((n for n, (a, b) in enumerate(zip(*lines, strict=False)) if a != b), 0)
    start = same - _CONTEXT if same > _QUOTED - _CONTEXT else 0
    return [repr(line[start : start + _QUOTED]) if line else "nothing more" for line in lines]
