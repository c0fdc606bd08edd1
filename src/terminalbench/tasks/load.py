"""This module loads tasks, or raises one error that names everything wrong with them."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from terminalbench.core.errors import UsageError
from terminalbench.core.variables import pass_env_flags
from terminalbench.tasks.discover import Candidate, FoundTasks, discover
from terminalbench.tasks.overrides import NO_OVERRIDES, Overrides
from terminalbench.tasks.reading import Reading
from terminalbench.tasks.task import Task


@dataclass(frozen=True)
class TaskSet:
    """A task set holds the loaded tasks of a dataset, and says where they came from."""

    name: str
    tasks: tuple[Task, ...]
    warnings: tuple[str, ...] = ()
    """About the set, such as files left out of it. Each task has its own as well."""
    single_spec: bool = False
    """One TaskSpec file was named, so failing it is an exit code."""
    origin: str | None = None
    """Where a dataset was fetched from, without credentials."""
    commit: str | None = None
    """Both are lists joined by commas, in one order, when a dataset spans several."""
    shard_of: dict[str, str] | None = None
    """If it is a shard: the digest of every task that was shared out, by its id."""


def task_set(found: FoundTasks, tasks: Iterable[Task]) -> TaskSet:
    return TaskSet(
        found.name, tuple(tasks), found.warnings, found.single_spec, found.origin, found.commit
    )


def load_task(path: Path, *, environ: Mapping[str, str] | None = None) -> Task:
    """`environ` has the variables of this machine that the task may read."""
    candidates = discover(path).candidates
    if len(candidates) > 1:
        raise UsageError(f"{path}: holds {len(candidates)} tasks. Name one of them.")
    return load_all(candidates, environ or {})[0]


def load_all(
    candidates: Iterable[Candidate], environ: Mapping[str, str], overrides: Overrides = NO_OVERRIDES
) -> list[Task]:
    tasks, broken = load_each(candidates, environ, overrides)
    if broken:
        heading = [f"{len(broken)} tasks cannot be loaded:"] if len(broken) > 1 else []
        raise UsageError("\n".join([*heading, *broken.values()]))
    return tasks


def load_each(
    candidates: Iterable[Candidate], environ: Mapping[str, str], overrides: Overrides = NO_OVERRIDES
) -> tuple[list[Task], dict[Candidate, str]]:
    """Return the tasks that load, and what is wrong with each of the others."""
    tasks: list[Task] = []
    broken: dict[Candidate, str] = {}
    seen: dict[str, Candidate] = {}
    for candidate in candidates:
        # Results are stored by id, perhaps on a disk that ignores case.
        first = seen.setdefault(candidate.id.casefold(), candidate)
        try:
            if first is not candidate:
                raise UsageError(
                    f"{candidate.path}: has the id {candidate.id!r}, and {first.path} has "
                    f"{first.id!r}. Ids must differ by more than case: change one."
                )
            tasks.append(_load(candidate, Reading(candidate.path, environ, overrides)))
        except UsageError as error:
            broken[candidate] = str(error)
    return tasks, broken


def _load(candidate: Candidate, reading: Reading) -> Task:
    try:
        return _read(candidate, reading)
    except UsageError as error:
        if not reading.problems or str(error) != reading.report():
            reading.problems.append(str(error))
    except OSError as error:
        path = error.filename or candidate.path
        reading.problems.append(f"{path}: cannot be read: {error.strerror}.")
    if names := [name for name, lack in reading.unpassed.items() if lack in ("empty", "required")]:
        flags = pass_env_flags(names)
        reading.problems.append(
            f"{candidate.path}: asks for variables of this machine. Add {flags}."
        )
    raise UsageError(reading.report())


def _read(candidate: Candidate, reading: Reading) -> Task:
    if not candidate.id.isprintable():
        raise UsageError(f"{str(candidate.path)!r}: its id has a control character. Remove it.")
    if candidate.format == "harbor":
        from terminalbench.tasks.formats import harbor

        if os.path.lexists(candidate.path / "task.yaml"):
            reading.warn(f"{candidate.path / 'task.yaml'}: is not read, since task.toml exists.")
        return harbor.read_task(reading, candidate.id)
    if candidate.format == "tb1":
        from terminalbench.tasks.formats import tb1

        return tb1.read_task(reading, candidate.id)
    if isinstance(candidate.document, UsageError):
        raise candidate.document
    from terminalbench.tasks.formats import taskspec

    return taskspec.read_task(reading, candidate.id, candidate.document)
