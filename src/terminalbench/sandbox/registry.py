"""Choosing a back end for a set of tasks. Each is imported only when it is tried."""

import logging
import sys
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from terminalbench.core.errors import UsageError, needs_extra, suggest
from terminalbench.sandbox.images import Images
from terminalbench.sandbox.open_files import allow_open_files
from terminalbench.sandbox.protocol import Backend
from terminalbench.sandbox.requirements import environments
from terminalbench.tasks.task import Build, Task

if TYPE_CHECKING:
    from terminalbench.sandbox.docker.backend import DockerBackend
    from terminalbench.sandbox.native.backend import NativeBackend
    from terminalbench.sandbox.prime.backend import PrimeBackend

log = logging.getLogger(__name__)

NAMES = ("auto", "native", "docker", "prime", "inproc")
_ALIASES = {"harbor": "docker"}
_MAX_REFUSALS_SHOWN = 20


@dataclass(frozen=True)
class Choice:
    by_task: dict[str, Backend]
    explanation: str
    """Which back ends run the tasks, and why."""

    async def close(self) -> None:
        for backend in set(self.by_task.values()):
            await backend.close()


def backend_name(given: str) -> str:
    name = _ALIASES.get(given, given)
    if name not in NAMES:
        raise UsageError(f"--env {given}: choose one of {', '.join(NAMES)}.{suggest(given, NAMES)}")
    return name


async def open_backend(
    name: str, *, allow_host_access: bool = False, private: Sequence[Path] = ()
) -> Backend:
    """Raises UsageError, saying what is missing, if this machine cannot have it.

    No sandbox sees the paths in `private`, even on the image `host`.
    """
    if name == "prime":
        return await open_prime()
    if name != "inproc":
        return await open_isolating(name, allow_host_access=allow_host_access, private=private)
    from terminalbench.sandbox.inproc import InprocBackend

    log.warning("inproc isolates nothing: commands run as you, with your files and network.")
    return await InprocBackend.open()


async def open_prime() -> "PrimeBackend":
    with needs_extra("prime", "--env prime"):
        from terminalbench.sandbox.prime.backend import PrimeBackend
    allow_open_files()
    return await PrimeBackend.open()


async def open_isolating(
    name: str, *, allow_host_access: bool = False, private: Sequence[Path] = ()
) -> "NativeBackend | DockerBackend":
    allow_open_files()
    if name == "docker":
        from terminalbench.sandbox.docker.backend import DockerBackend

        return await DockerBackend.open(allow_host_access=allow_host_access)
    if sys.platform != "linux":
        raise UsageError("The native sandbox needs Linux.")
    from terminalbench.sandbox.native.backend import NativeBackend

    return await NativeBackend.open(private)


@asynccontextmanager
async def image_store(wanted: str) -> AsyncIterator[Images]:
    name = backend_name(wanted)
    if name in ("inproc", "prime"):
        raise UsageError(f"--env {name}: keeps no images. Choose native or docker.")
    try:
        backend = await open_isolating("native" if name == "auto" else name)
    except UsageError as error:
        if name != "auto":
            raise
        log.info("Using Docker's images. %s", error)
        backend = await open_isolating("docker")
    try:
        yield backend.images
    finally:
        await backend.close()


async def remove_docker_builds(tasks: Iterable[Task]) -> None:
    from terminalbench.sandbox.docker.backend import DockerBackend

    backend = await DockerBackend.open()
    try:
        for environment in (each for task in tasks for each in environments(task)):
            if isinstance(environment.image, Build):
                await backend.images.remove_built(environment.image)
    finally:
        await backend.close()


async def choose_backends(
    wanted: str,
    tasks: Sequence[Task],
    *,
    allow_host_access: bool = False,
    private: Sequence[Path] = (),
) -> Choice:
    """`auto` gives each task to the first back end that can run it, native or Docker.

    Raises UsageError with each setting that was refused, before anything has run.
    """
    wanted = backend_name(wanted)
    private = [*private, *(task.path for task in tasks)]
    by_task: dict[str, Backend] = {}
    refusals: dict[str, list[str]] = {task.id: [] for task in tasks}
    unavailable: list[str] = []
    explanations: list[str] = []
    opened: list[Backend] = []
    try:
        for name in ("native", "docker") if wanted == "auto" else (wanted,):
            waiting = [task for task in tasks if task.id not in by_task]
            if not waiting:
                break
            why = [*unavailable, *refusals[waiting[0].id]][:1]
            try:
                opened.append(
                    await open_backend(name, allow_host_access=allow_host_access, private=private)
                )
            except UsageError as error:
                unavailable.append(str(error))
                continue
            for task in waiting:
                if refused := await opened[-1].refusals(task):
                    refusals[task.id] += (f"{name} refuses {reason}" for reason in refused)
                else:
                    by_task[task.id] = opened[-1]
            if taken := sum(backend is opened[-1] for backend in by_task.values()):
                share = f" for {taken} of {len(tasks)} tasks" if taken < len(tasks) else ""
                reason = "as asked" if wanted != "auto" else why[0] if why else "it needs no daemon"
                explanations.append(f"{name}{share} ({reason.rstrip('.')})")
        if left := [task.id for task in tasks if task.id not in by_task]:
            raise UsageError(_refusal_message({id: refusals[id] for id in left}, unavailable))
    except BaseException:
        by_task.clear()
        raise
    finally:
        for backend in opened:
            if backend not in by_task.values():
                await backend.close()
    return Choice(by_task, "; ".join(explanations))


def _refusal_message(refusals: dict[str, list[str]], unavailable: list[str]) -> str:
    lines = [f"  {task}: {reason}" for task, reasons in refusals.items() for reason in reasons]
    if not lines:
        return "\n".join([*unavailable, "`tbench doctor` says what works on this machine."])
    if len(lines) > _MAX_REFUSALS_SHOWN:
        lines[_MAX_REFUSALS_SHOWN:] = [f"  and {len(lines) - _MAX_REFUSALS_SHOWN} more"]
    count = "1 task" if len(refusals) == 1 else f"{len(refusals)} tasks"
    advice = "Nothing was run. Use another --env, or leave tasks out with --exclude."
    return "\n".join([f"{count} cannot be run as written:", *lines, *unavailable, advice])
