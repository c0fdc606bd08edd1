"""This fills in settings that take their value from this machine's environment."""

import os
import re

from terminalbench.core.errors import UsageError


def expand_variable(value: str, where: str) -> str:
    """A value that is wholly `${NAME}` comes from the environment."""
    if not (reference := re.fullmatch(r"\$\{(\w+)\}", value)):
        return value
    if not os.environ.get(reference[1]):
        raise UsageError(
            f"{where}: needs the variable {reference[1]}, which is not set. Export it."
        )
    return os.environ[reference[1]]
