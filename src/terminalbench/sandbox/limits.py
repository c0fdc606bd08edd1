"""These functions decide which of the resources that a task declares can be enforced."""

import os
from collections.abc import Container

from terminalbench.core.errors import Fault, Party
from terminalbench.sandbox.confinement import MAX_PROCESSES
from terminalbench.sandbox.protocol import Limits
from terminalbench.tasks.task import Resources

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


def shortfalls(declared: Resources, enforced: Limits) -> list[str]:
    """A warning for each declared limit that is not the enforced one."""
    warnings = []
    for name in ("cpus", "memory_mb", "storage_mb"):
        wanted, granted = getattr(declared, name), getattr(enforced, name)
        if wanted and granted is None:
            warnings.append(
                f"The tasks' {name} limit is not enforced here; `tbench doctor` says why."
            )
        elif wanted and granted != wanted:
            warnings.append(
                f"A task declares {name} = {wanted:g}, but only {granted:g} are available."
            )
    return warnings
