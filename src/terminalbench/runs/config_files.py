"""This reads `--config` and `--benchmark-params`, in our spelling, AgentCompass's and Harbor's."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from terminalbench.core.errors import UsageError
from terminalbench.core.variables import expand_variable
from terminalbench.runs.config import SETTINGS, VARIABLES, merge
from terminalbench.runs.config_keys import (
    ALIASES,
    read_name,
    read_settings,
    reject_unknown,
    table,
)
from terminalbench.runs.experiment import Experiment, Settings
from terminalbench.runs.experiment_file import LISTS, ListEntry, has_lists, read_list

_BENCHMARK_PARAMS = (
    *("sample_ids", "exclude", "category", "difficulty", "repo_url"),
    *("execute_timeout_multiplier", "verifier_timeout_multiplier"),
)
_SECTIONS = ("benchmark", "harness", "benchmarks", "harnesses", "execution", "runtime")
_NAMES = (*LISTS, *LISTS.values())


def benchmark_params(given: object, where: str) -> Settings:
    return read_settings(given, where, _BENCHMARK_PARAMS)


class ConfigFiles:
    """These are the files of `--config`. Later ones win, and ours win over Harbor's job files."""

    def __init__(self, paths: Sequence[Path]) -> None:
        documents = [(path, _document(path)) for path in paths]
        jobs = [(path, document) for path, document in documents if _is_job(document)]
        self._own = [(path, _expand(one, path)) for path, one in documents if not _is_job(one)]
        with_lists = [n for n, (_, one) in enumerate(self._own, 1) if one.keys() & LISTS]
        self._defaults = max(with_lists, default=0)
        """So many of our files lie below the settings of the lists' entries."""
        self.job: Experiment | None = None
        if jobs and with_lists:
            raise UsageError(
                f"{self._own[with_lists[0] - 1][0]}: is an experiment, and {jobs[0][0]} is a job "
                "of Harbor's. Give one of them."
            )
        if jobs:
            from terminalbench.runs.jobs.job_file import read_job

            self.job = read_job(jobs)

    @property
    def is_experiment(self) -> bool:
        return bool(self.job or self._defaults)

    def named(self, key: str) -> str | list[ListEntry]:
        """The list `key`, or in its place a TASKS, HARNESS or MODEL as on the command line."""
        for path, document in reversed(self._own):
            listed, one = document.get(key), document.get(single := LISTS[key])
            one = None if single == "harness" and isinstance(one, dict) else one
            if key in document and one is not None:
                raise UsageError(f"{path}: has both {key} and {single}. Keep one of them.")
            if key in document:
                return read_list(key, listed, f"{path}: {key}")
            if one is not None:
                return read_name(one, f"{path}: {single}")
        return []

    def defaults(self, dataset: str, harness: str) -> Settings:
        """An experiment's own, over which its entries' settings win."""
        return merge(_own_settings(*one, dataset, harness) for one in self._own[: self._defaults])

    def settings(self, dataset: str, harness: str) -> Settings:
        return merge(_own_settings(*one, dataset, harness) for one in self._own[self._defaults :])


def _document(path: Path) -> dict[str, Any]:
    from terminalbench.tasks.documents import read_document

    if (content := read_document(path)) is None:  # Or a failed export would run every task.
        raise UsageError(f"{path}: is empty. Fill it in, or leave out --config.")
    return table(content, f"{path}")


def _is_job(document: dict[str, Any]) -> bool:
    """By most of its keys, so that a stray one is named as unknown in the format that was meant."""
    if has_lists(document):
        return False
    ours = {*SETTINGS, *ALIASES, *_SECTIONS, *LISTS.values()}
    own = {key for key in document if key.replace("-", "_") in ours}
    tasks = document.get("tasks")
    lists_tasks = isinstance(tasks, list) and any(isinstance(task, dict) for task in tasks)
    if len(own) == len(document) and not lists_tasks:
        return False
    from terminalbench.runs.jobs.job_file import KEYS

    return len(document.keys() & KEYS - own) + lists_tasks > len(own - KEYS)


def _own_settings(path: Path, document: dict[str, Any], dataset: str, harness: str) -> Settings:
    layers = []
    for key, value in document.items():
        where = f"{path}: {key}"
        if key in _NAMES and not (key == "harness" and isinstance(value, dict)):
            continue
        if key in ("benchmark", "harness"):
            section = table(value, where)
            reject_unknown(section, where, ("params",))
            value, where = section.get("params"), f"{where}.params"
        elif key in ("benchmarks", "harnesses"):
            name = dataset if key == "benchmarks" else harness
            value, where = table(value, where).get(name), f"{where}.{name}"

        if key.startswith("benchmark") and key in _SECTIONS:
            layers.append(benchmark_params(value, where))
        elif key.startswith("harness") and key in _SECTIONS:
            layers.append(
                {"harness_params": SETTINGS["harness_params"].checked(table(value, where), where)}
            )
        elif key in _SECTIONS:
            section = table(value, where)
            attempts = table(section.pop("attempts", None), f"{where}.attempts")
            layers.append(read_settings(attempts, f"{where}.attempts", ("k",)))
            layers.append(read_settings(section, where, SETTINGS))
        else:
            layers.append(read_settings({key: value}, f"{path}", [*SETTINGS, *_SECTIONS, *_NAMES]))
    return merge(layers)


def _expand(value: Any, path: Path) -> Any:
    if isinstance(value, dict):
        # A secret's reference is kept, so that a resumed run can find it again.
        return {
            key: item
            if str(key).replace("-", "_").endswith(("api_key", *VARIABLES))
            else _expand(item, path)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [_expand(item, path) for item in value]
    return expand_variable(value, str(path)) if isinstance(value, str) else value
