"""This reads a table of a config file as settings, and refuses unknown keys by name."""

from collections.abc import Iterable
from typing import Any

from terminalbench.core.errors import UsageError, suggest
from terminalbench.runs.config import SETTINGS
from terminalbench.runs.experiment import Settings

ALIASES = {
    "task": "sample_ids",
    "sandbox": "env",
    "from": "from_runs",
    "agent_timeout_multiplier": "execute_timeout_multiplier",
    "run_timeout_multiplier": "execute_timeout_multiplier",
    "evaluation_timeout_multiplier": "verifier_timeout_multiplier",
    "run_timeout_seconds": "agent_timeout",
    "evaluation_timeout_seconds": "verifier_timeout",
}


def setting_name(key: str) -> str:
    return ALIASES.get(name := key.replace("-", "_"), name)


def read_settings(given: object, where: str, allowed: Iterable[str]) -> Settings:
    keys = table(given, where)
    reject_unknown(map(setting_name, keys), where, allowed)
    return {
        setting_name(key): SETTINGS[setting_name(key)].checked(value, f"{where}: {key}")
        for key, value in keys.items()
        if value is not None
    }


def reject_unknown(keys: Iterable[str], where: str, allowed: Iterable[str]) -> None:
    known = list(allowed)
    for key in keys:
        if key not in known:
            hint = suggest(key, known) or f" It may have: {', '.join(known)}."
            raise UsageError(f"{where}: has the unknown key {key!r}.{hint}")


def table(value: object, where: str) -> dict[str, Any]:
    if value is not None and not isinstance(value, dict):
        raise UsageError(f"{where}: must hold keys and values, not {repr(value)[:100]}.")
    return {str(key): item for key, item in (value or {}).items()}


def read_name(value: object, where: str) -> str:
    """A TASKS, a HARNESS or a MODEL."""
    if not isinstance(value, str) or not value.strip():
        raise UsageError(f"{where}: must be text, not {repr(value)[:200]}.")
    return value
