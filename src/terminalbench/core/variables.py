"""This fills in settings that take their value from this machine's environment."""

import os
import re
from collections.abc import Iterable

from terminalbench.core.errors import UsageError


def referenced_variable(value: str) -> str | None:
    """This gives NAME if the value is wholly `${NAME}`."""
    reference = re.fullmatch(r"\$\{(\w+)\}", value)
    return reference[1] if reference else None


def expand_variable(value: str, where: str) -> str:
    """A value that is wholly `${NAME}` comes from the environment."""
    if not (name := referenced_variable(value)):
        return value
    if not os.environ.get(name):
        raise UsageError(f"{where}: needs the variable {name}, which is not set. Export it.")
    return os.environ[name]


def pass_env_flags(names: Iterable[str]) -> str:
    """This gives the flags that would let a task have these variables."""
    return " ".join(f"--pass-env {name}" for name in names)
