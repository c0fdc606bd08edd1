"""This reads the lists of an experiment file: its datasets, its agents and its models."""

from dataclasses import dataclass, field
from typing import Any

from terminalbench.core.errors import UsageError
from terminalbench.core.variables import referenced_variable
from terminalbench.models.providers import provider_at
from terminalbench.runs.config import NO_KEY, SETTINGS
from terminalbench.runs.config_keys import read_name, read_settings, setting_name, table
from terminalbench.runs.experiment import Settings

LISTS = {"datasets": "tasks", "agents": "harness", "models": "model"}
"""Each list, and the key that names one of its entries."""

_MAX_ENTRIES = 100
_FOR_ALL = (
    "max_cost",
    "results_dir",
    "run_id",
    "from_runs",
    "from_any_address",
    "from_same_tests",
    "shard",
    "progress",
)
_FOR_A_MODEL = ("model_base_url", "model_api_key", "model_api_protocol")


@dataclass(frozen=True)
class ListEntry:
    """This is a dataset, an agent or a model, with the settings that hold for it alone."""

    name: str
    settings: Settings = field(default_factory=dict)
    models: tuple[str, ...] | None = None
    """An agent may run with only these."""


def has_lists(document: dict[str, Any]) -> bool:
    """Harbor's job files have `datasets` and `agents` too, but with other keys."""
    entries = ((key, one) for name, key in LISTS.items() for one in _as_list(document.get(name)))
    return "models" in document or any(
        isinstance(one, str) or (isinstance(one, dict) and key in one) for key, one in entries
    )


def read_list(name: str, value: object, where: str) -> list[ListEntry]:
    if not 1 <= len(given := _as_list(value)) <= _MAX_ENTRIES:
        raise UsageError(f"{where}: must list from 1 to {_MAX_ENTRIES} entries, not {len(given)}.")
    entries: list[ListEntry] = []
    for number, one in enumerate(given):
        if (entry := _entry(name, one, f"{where}[{number}]")) in entries:
            raise UsageError(f"{where}[{number}]: repeats an earlier entry. For more, raise k.")
        entries.append(entry)
    return entries


def _entry(kind: str, given: object, where: str) -> ListEntry:
    key = LISTS[kind]
    keys = table({key: given} if isinstance(given, str) else given, where)
    if key not in keys:
        raise UsageError(f"{where}: has no {key}. Add `{key}: NAME`.")
    name, models = read_name(keys.pop(key), f"{where}: {key}"), None
    if kind == "agents" and (only := keys.pop("models", None)) is not None:
        models = tuple(read_name(one, f"{where}: models") for one in _as_list(only))
    for written in keys:
        if setting_name(written) in _FOR_ALL:
            raise UsageError(f"{where}: {written} holds for all runs. Move it to the top.")
        if setting_name(written) in _FOR_A_MODEL and kind != "models":
            raise UsageError(f"{where}: {written} belongs to a model. Move it to `models`.")
        if setting_name(written) == "model_base_url" and keys[written] is None:
            raise UsageError(f"{where}: {written} is empty. Fill it in, or remove it.")
    settings = read_settings(keys, where, (one for one in SETTINGS if one not in _FOR_ALL))
    return ListEntry(name, settings | _key(settings, where), models)


def _key(settings: Settings, where: str) -> Settings:
    """A model with an address of its own gets no key that was meant for another."""
    if key := settings.get("model_api_key"):
        if key != NO_KEY and not referenced_variable(key):
            raise UsageError(
                f"{where}: model_api_key: must name a variable, as in '${{MY_KEY}}', so that the "
                "file holds no key and a resumed run finds it again."
            )
    elif url := settings.get("model_base_url"):
        try:
            return {"model_api_key": None if provider_at(url) else NO_KEY}
        except ValueError:
            raise UsageError(f"{where}: model_base_url: is not a URL. Correct it.") from None
    return {}


def _as_list(value: object) -> list[object]:
    return value if isinstance(value, list) else [] if value is None else [value]
