"""This gives a TaskSpec as a value, and its workspace as a folder on this machine."""

import json
import os
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from terminalbench.core.errors import UsageError
from terminalbench.tasks.documents import parse_document, read_document
from terminalbench.tasks.formats.taskspec import read_task
from terminalbench.tasks.reading import Reading
from terminalbench.tasks.task import Task
from terminalbench.tasks.tree import Tree

_UNNAMED = Path("TaskSpec")
_KEYS = {
    "id": "id",
    "title": "title",
    "repo": "repo",
    "goal": "goal",
    "acceptance_command": "acceptanceCommand",
    "timeout_seconds": "timeoutSeconds",
    "difficulty": "difficulty",
}


@dataclass(frozen=True)
class TaskSpec:
    """This is a goal, the files to start from, and the command that accepts the work."""

    id: str
    title: str
    repo: Mapping[str, Any]
    """As in the file: `kind` and `files`, or `kind`, `url` and `ref` or `commit`."""
    goal: str
    acceptance_command: str
    timeout_seconds: int
    difficulty: str


@dataclass(frozen=True)
class LoadedTask:
    """This is a TaskSpec whose files have been written to a temporary folder."""

    spec: TaskSpec
    workspace_root: Path
    """A temporary folder, which `cleanup` or the end of a `with` block removes."""

    def cleanup(self) -> None:
        shutil.rmtree(self.workspace_root, ignore_errors=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cleanup()


def parse_task_spec(source: str | Mapping[str, Any]) -> TaskSpec:
    """Check YAML or JSON text, or the data of either. Nothing is fetched or written."""
    if isinstance(source, str):
        return _checked(parse_document(source.removeprefix("\ufeff"), _UNNAMED), _UNNAMED)
    # As text, it is checked as a file is, and shares nothing with the caller's data.
    text = json.dumps(source, default=_as_table)
    return _checked(parse_document(text, _UNNAMED.with_suffix(".json")), _UNNAMED)


def materialize_task(spec: TaskSpec) -> LoadedTask:
    """Write the spec's files, or clone its repository, into a new temporary folder."""
    return _materialized(spec, _UNNAMED)


def load_task(path: str | os.PathLike[str]) -> LoadedTask:
    """Read a TaskSpec file, and materialize it."""
    file = Path(path).expanduser()
    return _materialized(_checked(read_document(file), file), file)


def as_task(spec: TaskSpec, workspace: Tree | None, path: Path = _UNNAMED) -> Task:
    """Checks the spec again, since it may have been made or changed by hand."""
    document = {key: getattr(spec, name) for name, key in _KEYS.items()}
    return read_task(Reading(path, {}), spec.id, document | {"repo": dict(spec.repo)}, workspace)


def _as_table(value: object) -> dict[str, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    fix = "Give a file to load_task." if isinstance(value, os.PathLike) else "Make it text."
    raise UsageError(f"{_UNNAMED}: cannot hold a {type(value).__name__}. {fix}")


def _checked(document: Any, path: Path) -> TaskSpec:
    read_task(Reading(path, {}), "", document, Tree())
    return TaskSpec(**{name: document[key] for name, key in _KEYS.items()})


def _materialized(spec: TaskSpec, path: Path) -> LoadedTask:
    files = as_task(spec, None, path).environment.files["."]
    loaded = LoadedTask(spec, Path(tempfile.mkdtemp(prefix="tbench-workspace-")))
    try:
        files.write_to(loaded.workspace_root)
    except BaseException:
        loaded.cleanup()
        raise
    return loaded
