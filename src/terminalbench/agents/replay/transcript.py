"""This joins terminus2's looks at its terminal, so that their timing makes no difference.

A look comes after a fixed pause, and catches a command at another point in every run. The lines
that scroll by are the same.
"""

import re
from collections.abc import Sequence

from terminalbench.agents.replay.outputs import Outputs, lines_of
from terminalbench.agents.replay.stored import StoredTurn
from terminalbench.agents.terminus2 import prompts

_NEW, _SCREEN = (label.format(text="") for label in (prompts.NEW_OUTPUT, prompts.SCREEN))
_LABEL = re.compile(f"{re.escape(_NEW)}|{re.escape(_SCREEN)}")
_QUESTION = prompts.CONFIRM.format(observation="")


class Transcript:
    """This holds all that the terminal showed in one step of a task, stored and replayed."""

    def __init__(self, requests: Sequence[StoredTurn]) -> None:
        self._stored: list[str] = []
        self._now: list[str] = []
        self._checked = 0
        self._reached: dict[StoredTurn | None, tuple[int, int]] = {}
        """How far it had come after each turn: the lines, and the length of the last."""
        for request in requests:
            _extend(self._stored, request.shown[-1].text if request.shown else "")
            self._reached[request.follows] = _extent(self._stored)

    def is_behind(self, turn: StoredTurn, new_output: str | None) -> bool:
        """Whether the terminal had shown more after this turn than it now has."""
        lines = [*self._now[:-1], *lines_of(new_output)] if new_output else self._now
        count, width = self._reached[turn]
        if len(lines) != count or not lines:
            return len(lines) < count
        return len(lines[-1]) < width and self._stored[count - 1].startswith(lines[-1])

    def add(self, prompt: str) -> None:
        self._checked = max(len(self._now) - 1, 0)  # The last line may go on.
        _extend(self._now, prompt)

    def is_ahead(self, turn: StoredTurn, outputs: Outputs, commands: str) -> bool:
        """Whether the latest look shows what the stored looks did, and perhaps sooner."""
        now, stored = self._now[self._checked :], self._stored[self._checked : len(self._now)]
        if self.is_behind(turn, None) or not now or len(now) != len(stored):
            return False
        if stored[-1].startswith(now[-1]):
            now[-1] = stored[-1]
        return outputs.difference("\n".join(stored), "\n".join(now), commands) is None


def _extend(lines: list[str], prompt: str) -> None:
    if label := _LABEL.search(prompt):
        shown = lines_of(prompt[label.end() :].removesuffix(_QUESTION))
        if label[0] == _NEW:  # It begins with the line that the last look ended in.
            lines[-1:] = shown
        elif lines[-len(shown) :] != shown:
            lines += shown


def _extent(lines: Sequence[str]) -> tuple[int, int]:
    return len(lines), len(lines[-1]) if lines else 0
