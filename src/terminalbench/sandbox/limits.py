"""These functions decide which of the resources that a task declares can be enforced."""

import logging
import os
from collections.abc import Container

from terminalbench.core.errors import Fault, Party
from terminalbench.sandbox.confinement import MAX_PROCESSES
from terminalbench.sandbox.protocol import Limits
from terminalbench.tasks.task import Resources

log = logging.getLogger(__name__)

DEFAULT_MEMORY_MB = 4096
DEFAULT_STORAGE_MB = 10240
"""These hold where a task declares none, so that no sandbox can harm another."""

_LEAST_MEMORY_MB = 6
"""This is Docker's minimum. With less, a sandbox may start and then only page until its timeout."""


def grant_limits(
    declared: Resources, *, controllers: Container[str], cores: int | None = None
) -> Limits:
    """`controllers` are the usable ones of the control groups. `cores` default to ours."""
    cores = cores or cores_here()
    if "memory" in controllers and 0 < (declared.memory_mb or 0) < _LEAST_MEMORY_MB:
        raise Fault(
            Party.TASK,
            f"The sandbox cannot start in {declared.memory_mb} MB of memory. "
            f"Give the task at least {_LEAST_MEMORY_MB} MB.",
        )
    return Limits(
        cpus=min(declared.cpus, cores) if declared.cpus and "cpu" in controllers else None,
        memory_mb=(declared.memory_mb or DEFAULT_MEMORY_MB) if "memory" in controllers else None,
        storage_mb=declared.storage_mb or DEFAULT_STORAGE_MB,
        processes=MAX_PROCESSES if "pids" in controllers else None,
    )


def cores_here() -> int:
    return len(os.sched_getaffinity(0))


def free_memory_here_mb() -> int:
    import psutil

    return psutil.virtual_memory().available >> 20


def not_enforced(declared: Resources, enforced: Limits) -> list[str]:
    """The limits that are not what the task declares, or are missing where we have a default."""
    wanted = {**vars(declared), "processes": None}
    pairs = ((name, wanted[name], getattr(enforced, name)) for name in wanted)
    return [
        name
        for name, asked, given in pairs
        if (given != asked if asked else name != "cpus" and not given)
    ]


class Shortfalls:
    """This warns once of each limit that is not enforced."""

    def __init__(self) -> None:
        self._warned: set[str] = set()

    def warn(self, declared: Resources, enforced: Limits | None) -> None:
        """`enforced` is None if no sandbox started."""
        missing = []
        for name in not_enforced(declared, enforced) if enforced else ():
            if granted := getattr(enforced, name):
                said = f"A task declares {name} = {getattr(declared, name):g}, but only"
                if self._is_new(said := f"{said} {granted:g} are available."):
                    log.warning("%s", said)
            elif self._is_new(name):
                missing.append(name)
        if missing:
            names = ", ".join(missing)
            log.warning("These limits are not enforced here: %s. `tbench doctor` says why.", names)

    def _is_new(self, what: str) -> bool:
        is_new = what not in self._warned
        self._warned.add(what)
        return is_new
