"""These files of a control group enforce a sandbox's limits."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from terminalbench.sandbox.protocol import Limits

_CPU_PERIOD = 100_000  # The kernel's default.

Settings = list[tuple[str, str]]
"""Files, and what to write to them in turn."""


def limit_files(limits: "Limits", *, unified: bool) -> dict[str, Settings]:
    """By controller, for version 2 of control groups if `unified`."""
    wanted = {}
    if limits.cpus:
        quota = str(max(1000, int(limits.cpus * _CPU_PERIOD)))
        wanted["cpu"] = [("cpu.max" if unified else "cpu.cfs_quota_us", quota)]
    if limits.memory_mb:
        size = str(limits.memory_mb * 2**20)
        wanted["memory"] = (
            [("memory.max", size), ("memory.swap.max", "0")]
            if unified
            else [("memory.limit_in_bytes", size), ("memory.memsw.limit_in_bytes", size)]
        )
    if limits.processes:
        wanted["pids"] = [("pids.max", str(limits.processes))]
    return wanted
