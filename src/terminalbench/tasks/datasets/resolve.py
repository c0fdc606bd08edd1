"""This module resolves TASKS, which is a path, `demo`, a registry's dataset or a git URL."""

import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from terminalbench.core.errors import UsageError
from terminalbench.core.paths import cache_dir
from terminalbench.tasks.discover import SPEC_SUFFIXES, FoundTasks, Labels, NoTasksError, discover
from terminalbench.tasks.load import TaskSet, load_all, task_set
from terminalbench.tasks.selection import Selection, select

log = logging.getLogger(__name__)

DEMO_DIR = Path(__file__).parents[2] / "demo"

_EVERYTHING = Selection()


@dataclass(frozen=True)
class DatasetInfo:
    """This describes one dataset in the list that `tbench datasets` prints."""

    selector: str
    """What to pass as TASKS."""
    description: str
    task_count: int | None


def _silent(message: str) -> None:
    pass


def find_tasks(
    source: str,
    *,
    selection: Selection = _EVERYTHING,
    data_dir: Path | None = None,
    registry_url: str | None = None,
    repo_url: str | None = None,
    progress: Callable[[str], None] = _silent,
    is_dataset: bool = False,
) -> FoundTasks:
    """Fetch `source` unless it is here already, and select among its tasks. This blocks.

    `repo_url` replaces the git address of a named dataset, as for a mirror. With `is_dataset`, a
    folder of that name is not looked at.
    """
    found = _find(source, data_dir, registry_url, repo_url, progress, is_dataset)
    chosen, warnings = select(found.candidates, selection, found.selector or source)
    return replace(found, candidates=tuple(chosen), warnings=(*found.warnings, *warnings))


def resolve_tasks(source: str, environ: Mapping[str, str] | None = None, **query: Any) -> TaskSet:
    """Load what `find_tasks` finds. `environ` has the variables that tasks may read."""
    found = find_tasks(source, **query)
    return task_set(found, load_all(found.candidates, environ or {}))


def list_tasks(source: str, **query: Any) -> list[Labels]:
    """Reads only the config files of what `find_tasks` finds, so a broken task is listed too."""
    found = find_tasks(source, **query)
    for warning in found.warnings:
        log.warning("%s", warning)
    return [task.labels for task in found.candidates]


def list_datasets(
    *,
    data_dir: Path | None = None,
    registry_url: str | None = None,
    progress: Callable[[str], None] = _silent,
) -> list[DatasetInfo]:
    """The built-in datasets, then the registries'. `progress` is told of any out of reach."""
    from terminalbench.tasks.datasets.fetch import TERMINAL_BENCH_2, Fetcher

    rows = Fetcher(_data_dir(data_dir), registry_url, progress=progress).all_entries()
    demo = len(discover(DEMO_DIR).candidates)
    return [
        DatasetInfo("demo", "Small tasks that need no download and no network", demo),
        DatasetInfo(TERMINAL_BENCH_2, "Terminal-Bench 2, from its repository", None),
        *(DatasetInfo(f"{r.name}@{r.version}", r.description, r.task_count) for r in rows),
    ]


def _data_dir(chosen: Path | None) -> Path:
    return chosen.expanduser() if chosen else cache_dir() / "datasets"


def _find(
    source: str,
    data_dir: Path | None,
    registry_url: str | None,
    repo_url: str | None,
    progress: Callable[[str], None],
    is_dataset: bool,
) -> FoundTasks:
    if not source.strip():
        raise UsageError("No tasks were named. Give a path, a git URL or a dataset, such as demo.")
    path = Path(os.path.expanduser(source))
    # A bare word may be a folder that merely shares a dataset's name, such as one of results.
    local: NoTasksError | None = None
    if os.path.lexists(path) and not is_dataset:
        try:
            return discover(path)
        except NoTasksError as error:
            if "/" in source or source.startswith("."):
                raise
            local = error
    if source == "demo":
        return discover(DEMO_DIR)

    from terminalbench.tasks.datasets.fetch import TERMINAL_BENCH_2, Fetcher, is_git_url

    fetcher = Fetcher(_data_dir(data_dir), registry_url, repo_url, progress)
    if is_git_url(source):
        return fetcher.repository(source)
    if local and source != TERMINAL_BENCH_2:
        raise local
    is_path = source.startswith((".", "/", "~")) or source.endswith((*SPEC_SUFFIXES, ".toml"))
    if is_path or ("/" in source and "@" not in source):
        return discover(path)
    return fetcher.dataset(source)
