"""This finds back ends by name, and gives each task to one. Each is imported when it is tried."""

import logging
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass, field, fields
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from terminalbench.core.errors import UsageError, needs_extra, suggest
from terminalbench.sandbox.images import Images, KeepsImages
from terminalbench.sandbox.open_files import allow_open_files
from terminalbench.sandbox.protocol import Backend, BackendContext
from terminalbench.tasks.task import Task

log = logging.getLogger(__name__)

ENTRY_POINTS = "terminalbench.backends"
AUTOMATIC = ("native", "docker")
"""`auto` tries these, in this order."""

_BUILT_IN = {
    "native": "terminalbench.sandbox.native.backend:NativeBackend",
    "docker": "terminalbench.sandbox.docker.backend:DockerBackend",
    "prime": "terminalbench.sandbox.prime.backend:PrimeBackend",
    "inproc": "terminalbench.sandbox.inproc:InprocBackend",
}
_ALIASES = {"harbor": "docker"}
_HARBOR = "harbor:"
"""The name of one of Harbor's environments follows, or its `module:Class`."""
_MAX_REFUSALS_SHOWN = 20


def installed_backends() -> dict[str, str]:
    """Those of other packages, which are slow to list. None can take the name of one of ours."""
    from importlib.metadata import entry_points

    points = entry_points(group=ENTRY_POINTS)
    return {
        one.name: one.value for one in points if one.name not in (*_BUILT_IN, *_ALIASES, "auto")
    }


def backend_names() -> list[str]:
    return ["auto", *_BUILT_IN, *installed_backends()]


def backend_name(given: str) -> str:
    name = _ALIASES.get(given, given)
    is_ours = name == "auto" or name in _BUILT_IN or name.startswith(_HARBOR)
    if not is_ours and name not in (known := backend_names()):
        choices = f"{', '.join(known)}, or {_HARBOR}NAME for one of Harbor's"
        raise UsageError(f"--env {given}: choose one of {choices}.{suggest(given, known)}")
    return name


def backend_class(name: str) -> type[Backend]:
    """Raises UsageError if it cannot be had on this machine."""
    if name == "native" and sys.platform != "linux":
        raise UsageError("The native sandbox needs Linux.")
    if name.startswith(_HARBOR):
        found = resolve_name("terminalbench.sandbox.harbor.backend:backend_for")(name)
    elif name in _BUILT_IN:
        with needs_extra(name, f"--env {name}") if name == "prime" else nullcontext():
            found = resolve_name(_BUILT_IN[name])
    else:
        target = installed_backends()[name]
        try:
            found = resolve_name(target)
        except Exception as error:
            raise UsageError(f"--env {name}: {target} cannot be imported: {error!r}") from None
    if not (isinstance(found, type) and issubclass(found, Backend)):
        raise UsageError(f"--env {name}: {found!r} must be a subclass of terminalbench's Backend.")
    return found


async def open_backend(
    name: str,
    params: Mapping[str, Any] | None = None,
    *,
    allow_host_access: bool = False,
    private: Sequence[Path] = (),
) -> Backend:
    """Raises UsageError, saying what is missing, if this machine cannot have it."""
    kind = backend_class(name)
    allow_open_files()
    return await kind.open(
        BackendContext(_settings(kind, params or {}), private, allow_host_access)
    )


def adapted_tasks(
    wanted: str, params: Mapping[str, Any], tasks: Sequence[Task]
) -> tuple[Task, ...]:
    """The tasks as the back end's own settings change them."""
    if not params:
        return tuple(tasks)
    if (name := backend_name(wanted)) == "auto":
        raise UsageError(f"{', '.join(params)}: is for one back end. Name that with --env.")
    kind = backend_class(name)
    settings = _settings(kind, params)
    return tuple(kind.adapt(task, settings) for task in tasks)


@asynccontextmanager
async def image_store(wanted: str) -> AsyncIterator[Images]:
    name = backend_name(wanted)
    if name not in ("auto", *AUTOMATIC):
        raise UsageError(f"--env {name}: keeps no images. Choose native or docker.")
    try:
        backend = await open_backend("native" if name == "auto" else name)
    except UsageError as error:
        if name != "auto":
            raise
        log.info("Using Docker's images. %s", error)
        backend = await open_backend("docker")
    try:
        assert isinstance(backend, KeepsImages)
        yield backend.images
    finally:
        await backend.close()


@dataclass
class Assignment:
    """This says which back end takes each task, and why the others did not."""

    refusals: dict[str, list[str]]
    by_task: dict[str, Backend] = field(default_factory=dict)
    unavailable: list[str] = field(default_factory=list)
    explanations: list[str] = field(default_factory=list)


async def assign_backends(
    wanted: str, tasks: Sequence[Task], open_one: Callable[[str], Awaitable[Backend]]
) -> Assignment:
    """Each task goes to the first that takes it. What `open_one` gives is the caller's to close."""
    wanted, found = backend_name(wanted), Assignment({task.id: [] for task in tasks})
    for name in AUTOMATIC if wanted == "auto" else (wanted,):
        if not (waiting := [task for task in tasks if task.id not in found.by_task]):
            break
        why = [*found.unavailable, *found.refusals[waiting[0].id], "it needs no daemon"][0]
        try:
            backend = await open_one(name)
        except UsageError as error:
            found.unavailable.append(str(error))
            continue
        for task in waiting:
            if refused := await backend.refusals(task):
                found.refusals[task.id] += (f"{name} refuses {one}" for one in refused)
            else:
                found.by_task[task.id] = backend
        if taken := sum(one is backend for one in found.by_task.values()):
            share = f" for {taken} of {len(tasks)} tasks" if taken < len(tasks) else ""
            reason = why if wanted == "auto" else "as asked"
            found.explanations.append(f"{name}{share} ({reason.rstrip('.')})")
    return found


@asynccontextmanager
async def choose_backends(
    wanted: str,
    tasks: Sequence[Task],
    params: Mapping[str, Any],
    *,
    allow_host_access: bool,
    private: Sequence[Path],
) -> AsyncIterator[tuple[dict[str, Backend], str]]:
    """Gives each task's back end by its id, and a line that says why.

    Raises UsageError with each setting that was refused, before anything has run.
    """
    private = [*private, *(task.path for task in tasks)]
    closers: list[tuple[Backend, AsyncExitStack]] = []

    async def open_one(name: str) -> Backend:
        backend = await open_backend(
            name, params, allow_host_access=allow_host_access, private=private
        )
        closer = await opened.enter_async_context(AsyncExitStack())
        closer.push_async_callback(backend.close)
        closers.append((backend, closer))
        return backend

    async with AsyncExitStack() as opened:
        found = await assign_backends(wanted, tasks, open_one)
        if left := {id: why for id, why in found.refusals.items() if id not in found.by_task}:
            raise UsageError(_refusal_message(left, found.unavailable))
        for backend, closer in closers:
            if backend not in found.by_task.values():
                await closer.aclose()
        yield found.by_task, "; ".join(found.explanations)


def _settings(kind: type[Backend], params: Mapping[str, Any]) -> object:
    if kind.name.startswith(_HARBOR):  # Harbor's class checks them when it is opened.
        return kind.Settings(dict(params))
    known = [one.name for one in fields(kind.Settings)]
    for key in params:
        if key not in known:
            hint = suggest(key, known) or f" It has: {', '.join(known) or 'none'}."
            raise UsageError(f"--env-params: {kind.name} has no setting {key!r}.{hint}")
    with suppress(TypeError):  # Unless one is required, pydantic need not be loaded.
        if not params:
            return kind.Settings()
    from pydantic import TypeAdapter, ValidationError

    try:
        return TypeAdapter(kind.Settings).validate_python(params)
    except ValidationError as error:
        problems = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
        raise UsageError(f"--env-params: {'; '.join(problems)}.") from None


def _refusal_message(refusals: dict[str, list[str]], unavailable: list[str]) -> str:
    lines = [f"  {task}: {reason}" for task, reasons in refusals.items() for reason in reasons]
    if not lines:
        return "\n".join([*unavailable, "`tbench doctor` says what works on this machine."])
    if len(lines) > _MAX_REFUSALS_SHOWN:
        lines[_MAX_REFUSALS_SHOWN:] = [f"  and {len(lines) - _MAX_REFUSALS_SHOWN} more"]
    count = "1 task" if len(refusals) == 1 else f"{len(refusals)} tasks"
    advice = "Nothing was run. Use another --env, or leave tasks out with --exclude."
    return "\n".join([f"{count} cannot be run as written:", *lines, *unavailable, advice])
