"""This module resolves TASKS, which is a path, `demo`, a dataset's name or a git URL."""

import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from terminalbench.core.errors import UsageError
from terminalbench.core.paths import cache_dir
from terminalbench.tasks.datasets.hub.names import SHA256, HubName
from terminalbench.tasks.discover import SPEC_SUFFIXES, FoundTasks, Labels, NoTasksError, discover
from terminalbench.tasks.load import TaskSet, load_all, task_set
from terminalbench.tasks.overrides import NO_OVERRIDES, Overrides
from terminalbench.tasks.selection import Selection, select

if TYPE_CHECKING:
    from terminalbench.tasks.datasets.fetch import Fetcher
    from terminalbench.tasks.datasets.hub.versions import Release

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
    found = _find(source, selection, data_dir, registry_url, repo_url, progress, is_dataset)
    if _is_from_hub(found):  # It has been selected by name already, to download no more.
        selection = replace(selection, ids=(), exclude=())
    chosen, warnings = select(found.candidates, selection, found.selector or source)
    return replace(found, candidates=tuple(chosen), warnings=(*found.warnings, *warnings))


def resolve_tasks(
    source: str,
    environ: Mapping[str, str] | None = None,
    overrides: Overrides = NO_OVERRIDES,
    **query: Any,
) -> TaskSet:
    """Load what `find_tasks` finds. `environ` has the variables that tasks may read."""
    found = find_tasks(source, **query)
    return task_set(found, load_all(found.candidates, environ or {}, overrides))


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
    """The built-in datasets, the registries' and the hub's. `progress` is told of any out of reach.

    The hub is left out if `registry_url` is given.
    """
    from terminalbench.tasks.datasets.fetch import TERMINAL_BENCH_2, Fetcher
    from terminalbench.tasks.datasets.hub.store import HubStore

    rows = Fetcher(_data_dir(data_dir), registry_url, progress=progress).all_entries()
    try:
        on_hub = [] if registry_url else HubStore(_data_dir(data_dir), progress).releases(None)
    except UsageError as error:
        progress(str(error))
        on_hub = []
    demo = len(discover(DEMO_DIR).candidates)
    return [
        DatasetInfo("demo", "Small tasks that need no download and no network", demo),
        DatasetInfo(TERMINAL_BENCH_2, "Terminal-Bench 2, from its repository", None),
        *(DatasetInfo(f"{r.name}@{r.version}", r.description, r.task_count) for r in rows),
        *(DatasetInfo(str(each.name), each.description, each.task_count) for each in on_hub),
    ]


def list_versions(
    package: str, *, data_dir: Path | None = None, progress: Callable[[str], None] = _silent
) -> list["Release"]:
    """The versions of a dataset or task of the hub, the newest first."""
    from terminalbench.tasks.datasets.hub.store import HubStore

    if not (name := HubName.parse(package)):
        raise UsageError(f"{package!r} is not the name of a package on the hub. Write ORG/NAME.")
    return HubStore(_data_dir(data_dir), progress).releases(name)


def pinned_source(tasks: TaskSet) -> str | None:
    """Return the TASKS that will always give this version of a hub package, if it is one."""
    return f"{tasks.name.partition('@')[0]}@{tasks.commit}" if _is_from_hub(tasks) else None


def _is_from_hub(tasks: FoundTasks | TaskSet) -> bool:
    return (tasks.commit or "").startswith(SHA256)


def _data_dir(chosen: Path | None) -> Path:
    return chosen.expanduser() if chosen else cache_dir() / "datasets"


def _find(
    source: str,
    selection: Selection,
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
    name = None if is_path else HubName.parse(source)
    # A slip in a path, or the name of a private folder, is not for the hub to see.
    if name and "@" not in source and os.path.isdir(name.org):
        try:
            return discover(path)
        except UsageError as error:
            raise UsageError(f"{error}\nFor the package on Harbor's hub, write {name}.") from None
    if name:
        return _find_package(source, name, selection, fetcher)
    if is_path or ("/" in source and "@" not in source):
        return discover(path)
    return fetcher.dataset(source)


def _find_package(
    source: str, name: HubName, selection: Selection, fetcher: "Fetcher"
) -> FoundTasks:
    from terminalbench.tasks.datasets.hub.client import HubError
    from terminalbench.tasks.datasets.hub.store import HubStore
    from terminalbench.tasks.datasets.hub.versions import NoSuchPackage

    # A registry's names may have a slash too. The user's own comes first, and the usual ones last.
    may_be_listed = "@" in source and name.digest is None
    if may_be_listed and fetcher.registry_url and fetcher.lists(source):
        return fetcher.dataset(source)
    try:
        return HubStore(fetcher.data_dir, fetcher.progress).find(name, selection)
    except (NoSuchPackage, HubError) as error:
        if may_be_listed and fetcher.lists(source, may_download=isinstance(error, NoSuchPackage)):
            return fetcher.dataset(source)
        if "@" in source:
            raise
        raise UsageError(f"{name.package}: no such file or folder.\n{error}") from None
