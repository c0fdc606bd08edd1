"""A path becomes tasks, or one error that names everything wrong with them."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from terminalbench.errors import UsageError
from terminalbench.tasks.discover import Candidate, discover
from terminalbench.tasks.reading import Reading
from terminalbench.tasks.task import Task


class BrokenTasks(UsageError):
    """The tasks were found, and the fault is in their files."""


@dataclass(frozen=True)
class TaskSet:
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


def load_tasks(
    path: Path,
    *,
    environ: Mapping[str, str] | None = None,
    only: Callable[[str], bool] | None = None,
) -> TaskSet:
    """Load a task's folder or config file, a TaskSpec file, or a folder of those.

    `environ` supplies the variables that tasks ask of the host. `only` chooses by id; the tasks
    that it turns down are not validated.
    """
    found = discover(path)
    chosen = [task for task in found.candidates if only is None or only(task.id)]
    return TaskSet(found.name, load_all(chosen, environ), found.warnings, found.single_spec)


def load_task(path: Path, *, environ: Mapping[str, str] | None = None) -> Task:
    candidates = discover(path).candidates
    if len(candidates) > 1:
        raise UsageError(f"{path}: holds {len(candidates)} tasks. Name one of them.")
    return load_all(candidates, environ)[0]


def load_all(
    candidates: Iterable[Candidate], environ: Mapping[str, str] | None
) -> tuple[Task, ...]:
    tasks: list[Task] = []
    broken: list[str] = []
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
            tasks.append(_load(candidate, os.environ if environ is None else environ))
        except UsageError as error:
            broken.append(str(error))
    if len(broken) > 1:
        broken.insert(0, f"{len(broken)} tasks cannot be loaded:")
    if broken:
        raise BrokenTasks("\n".join(broken))
    return tuple(tasks)


def _load(candidate: Candidate, environ: Mapping[str, str]) -> Task:
    reading = Reading(candidate.path, environ)
    try:
        return _read(candidate, reading)
    except UsageError as error:
        if not reading.problems or str(error) != reading.report():
            reading.problems.append(str(error))
    except OSError as error:
        path = error.filename or candidate.path
        reading.problems.append(f"{path}: cannot be read: {error.strerror}.")
    raise UsageError(reading.report())


def _read(candidate: Candidate, reading: Reading) -> Task:
    if not candidate.id.isprintable():
        raise UsageError(f"{str(candidate.path)!r}: its id has a control character. Remove it.")
    if candidate.format == "harbor":
        from terminalbench.tasks import harbor

        if os.path.lexists(candidate.path / "task.yaml"):
            reading.warn(f"{candidate.path / 'task.yaml'}: is not read, since task.toml exists.")
        return harbor.read_task(reading, candidate.id)
    if candidate.format == "tb1":
        from terminalbench.tasks import tb1

        return tb1.read_task(reading, candidate.id)
    if isinstance(candidate.document, UsageError):
        raise candidate.document
    from terminalbench.tasks import taskspec

    return taskspec.read_task(reading, candidate.id, candidate.document)
