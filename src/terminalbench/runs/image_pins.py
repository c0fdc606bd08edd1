"""This holds a run to one version of each named image, across resumes too."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from terminalbench.core.aio import Once
from terminalbench.core.errors import Fault, UsageError
from terminalbench.core.publish import publish
from terminalbench.runs.records import read_json
from terminalbench.runs.setup import TrialSetup
from terminalbench.runs.store import RunStore
from terminalbench.sandbox.image_names import base_images, full_name
from terminalbench.sandbox.images import KeepsImages
from terminalbench.sandbox.requirements import environments
from terminalbench.tasks.task import HOST_IMAGE, Build, Task

FORMAT = "terminalbench.images.v1"

_FILE = "images.json"


class ImagePins:
    """The identity of each image that a task names or builds on, as the run first used it.

    A built image is not pinned itself, since no two builds of it are the same.
    """

    def __init__(self, setup: TrialSetup, store: RunStore) -> None:
        self._setup, self._run = setup, store.directory
        self._pins = read_pins(self._run)
        self._checked: Once[str | None] = Once()

    async def refuse_changes(self) -> None:
        for task in self._setup.tasks.tasks:
            if change := await self._compare(task, pin=False):
                raise UsageError(change)

    async def change_in(self, task: Task) -> str | None:
        """Pin a task's images after a trial of it, or say which is not the pinned one."""
        return await self._checked.get(task.id, lambda: self._compare(task, pin=True))

    async def _compare(self, task: Task, *, pin: bool) -> str | None:
        backend = self._setup.backends[task.id]
        if not isinstance(backend, KeepsImages):
            return None
        for name in _names(task):
            key = f"{backend.name} {name}"
            now = None
            with suppress(Fault):  # Trials will meet the same, and say so.
                now = await backend.images.identity(name) if pin or key in self._pins else None
            if not now:
                continue
            if key not in self._pins:
                self._pins[key] = now
                write_pins(self._run, self._pins)
            if (was := self._pins[key]) != now:
                return (
                    f"The image {name} has changed since the run began, from {was[:19]} to "
                    f"{now[:19]}, so the scores would not mix. Put it back, or start a new run."
                )
        return None


def read_pins(run: Path) -> dict[str, str]:
    return dict((read_json(run / _FILE, FORMAT) or {}).get("images", {}))


def write_pins(run: Path, pins: dict[str, str]) -> None:
    publish(run / _FILE, json.dumps({"format": FORMAT, "images": pins}, indent=2))


def _names(task: Task) -> Iterator[str]:
    for environment in environments(task):
        if isinstance(environment.image, Build):
            yield from base_images(environment.image)
        elif environment.image != HOST_IMAGE:
            with suppress(ValueError):  # Its trials say what is wrong with the name.
                yield full_name(environment.image)
