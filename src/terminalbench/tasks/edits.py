"""This module notices edits to a task's files after loading, since most are read again later."""

from collections.abc import Iterable
from pathlib import Path

from terminalbench.core.errors import Fault, Party
from terminalbench.tasks.task import Build, Step, Task
from terminalbench.tasks.tree import Tree


def version_of(file: Path) -> tuple[int, int] | None:
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def refuse_edited_task(task: Task) -> None:
    environments = (task.environment, *(step.verifier.environment for step in task.steps))
    for environment in filter(None, environments):
        refuse_edits(environment.files.values())
        refuse_edits([environment.image.context] if isinstance(environment.image, Build) else ())
        refuse_edits([environment.compose.files] if environment.compose else ())
    for step in task.steps:
        refuse_edited_step(step)


def refuse_edited_step(step: Step) -> None:
    refuse_edits(
        [step.files, step.verifier.files, *([step.solution.files] if step.solution else ())]
    )


def refuse_edits(trees: Iterable[Tree]) -> None:
    for entry in (entry for tree in trees for entry in tree.entries):
        file = entry.content
        if entry.version and isinstance(file, Path) and version_of(file) != entry.version:
            message = f"{file} has changed since the task was read, so the scores would not mix."
            raise Fault(Party.TASK, f"{message} Undo that, or start anew.", stops_run=True)
