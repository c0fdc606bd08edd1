"""An action is what a reply asks for, in either format."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from terminalbench.tasks.task import Keys

DEFAULT_PAUSE = 1.0
MAX_PAUSE = 60.0
MAX_COMMANDS = 1000
MAX_WARNINGS = 10

_KEY_NAME = re.compile(r"([CMS]-){1,3}\S{1,9}|[A-Z][A-Za-z0-9]{1,9}")


class BadReply(Exception):
    """Nothing of the reply can run. The message is for the model."""


@dataclass(frozen=True)
class Action:
    """This holds the keys to type, and whether the model says that it is done."""

    keys: tuple[Keys, ...] = ()
    complete: bool = False
    warnings: tuple[str, ...] = ()
    """Slips that did not stop it from running, for the model."""
    problem: str | None = None
    """If nothing of the reply can run, what to tell the model."""


def check_count(commands: int) -> None:
    if commands > MAX_COMMANDS:
        raise BadReply(f"A reply may hold {MAX_COMMANDS} commands at most.")


def make_action(keys: Sequence[Keys], complete: bool, warnings: Iterable[str]) -> Action:
    unfinished = [
        f"Command {number} does not end in a newline, so the next one was typed on the same line."
        for number, key in enumerate(keys[:-1], 1)
        if key.text
        and not key.text.endswith("\n")
        and not _KEY_NAME.fullmatch(key.text)
        and keys[number].text not in ("Enter", "\n")
    ]
    distinct = list(dict.fromkeys([*warnings, *unfinished]))
    return Action(tuple(keys), complete, tuple(distinct[:MAX_WARNINGS]))


def pause_of(duration: float | None, warnings: list[str]) -> float:
    if duration is None or math.isnan(duration):
        warnings.append(f"A command has no numeric duration, so it got {DEFAULT_PAUSE:g} s.")
        return DEFAULT_PAUSE
    return min(max(duration, 0.0), MAX_PAUSE)


def check_order(found: Iterable[str], warnings: list[str]) -> None:
    wanted = ("analysis", "plan", "commands")
    present = [name for name in found if name in wanted]
    if present != sorted(present, key=wanted.index):
        warnings.append("Write analysis, plan and commands in that order.")
