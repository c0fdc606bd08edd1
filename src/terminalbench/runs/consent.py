"""A task gets only those of this machine's variables that the user passes, or agrees to."""

import logging
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

from terminalbench.core.errors import UsageError
from terminalbench.tasks.task import Task

log = logging.getLogger(__name__)

Ask = Callable[[str], bool]
"""Puts a question to the user."""

_TASKS_NAMED = 3


class NoConsent(UsageError):
    """Tasks need variables that the user has not passed."""


def passed_variables(names: Iterable[str]) -> dict[str, str]:
    return {name: os.environ[name] for name in names if name in os.environ}


def agreed_variables(tasks: Sequence[Task], ask: Ask | None, *, solves: bool) -> tuple[str, ...]:
    """The further variables that the user now agrees to pass. `solves` is for the oracle.

    Raises `NoConsent` if a task would lack one that this machine has.
    """
    wanted: dict[str, list[str]] = defaultdict(list)
    needed: dict[str, list[str]] = defaultdict(list)
    for task in tasks:
        for name, lack in task.unpassed_variables.items():
            if solves or lack != "solution":
                wanted[name].append(task.id)
                if lack != "default":
                    needed[name].append(task.id)
    withheld = {name: users for name, users in wanted.items() if name in os.environ}
    opening = (
        "Tasks ask for variables of this machine, which their scripts and the agent could read"
    )
    if withheld and ask and ask(f"{opening}:\n{_listing(withheld)}\nPass them?"):
        return tuple(withheld)
    if refused := {name: users for name, users in needed.items() if name in withheld}:
        raise NoConsent(
            f"{opening}:\n{_listing(refused)}\nNothing was run. If you trust the tasks, add "
            f"{_flags(refused)}. Otherwise leave them out with --exclude."
        )
    if defaulted := [name for name in wanted if name not in needed]:
        names = ", ".join(defaulted)
        log.warning(
            "Tasks take their own defaults for %s. To pass yours: %s", names, _flags(defaulted)
        )
    return ()


def _listing(users: Mapping[str, Sequence[str]]) -> str:
    def some(ids: Sequence[str]) -> str:
        more = f" and {len(ids) - _TASKS_NAMED} more" if len(ids) > _TASKS_NAMED else ""
        return ", ".join(ids[:_TASKS_NAMED]) + more

    return "\n".join(f"  {name}: {some(ids)}" for name, ids in sorted(users.items()))


def _flags(names: Iterable[str]) -> str:
    return " ".join(f"--pass-env {name}" for name in sorted(names))
