"""This scenario samples the memory and CPU of the emulator's process, at rest and under load."""

import sys
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import psutil

from terminalbench.emulator.context import ScenarioContext
from terminalbench.emulator.errors import Skip
from terminalbench.emulator.subprocesses import tool_output

MEMORY = "org.terminalbench.resource.memory"

_REST_SECONDS = 5
_MOST_SAMPLES = 5


class ProcessUsage(NamedTuple):
    """One sample gives a process's resident memory and CPU use."""

    megabytes: float
    percent: float


def from_procfs(pid: int) -> ProcessUsage:
    try:
        process = psutil.Process(pid)
        percent = process.cpu_percent(interval=1)
        return ProcessUsage(process.memory_info().rss / 2**20, percent)
    except psutil.Error:
        raise Skip(f"process {pid} could not be read") from None


def from_ps(pid: int) -> ProcessUsage:
    time.sleep(0.2)
    fields = tool_output("ps", "-o", "rss=", "-o", "pcpu=", "-p", str(pid)).split()
    if len(fields) != 2:
        raise Skip(f"ps does not list process {pid}")
    return ProcessUsage(int(fields[0]) / 2**10, float(fields[1]))


class _SamplingMethod(NamedTuple):
    """A method says how a process is sampled on one operating system."""

    backend: str
    cpu_profile: str
    sample: Callable[[int], ProcessUsage]
    lead_seconds: float
    """The load runs this long before the first sample starts."""


_METHODS = {
    "linux": _SamplingMethod("procfs", "org.terminalbench.resource.cpu.window", from_procfs, 1.2),
    "darwin": _SamplingMethod("ps", "org.terminalbench.resource.cpu", from_ps, 0),
}


def measure(context: ScenarioContext) -> None:
    context.require_terminal()
    pid, runs = context.process.pid, context.settings.runs
    if not (method := _METHODS.get(sys.platform)):
        raise Skip(f"it is not implemented on {sys.platform}")
    if context.process.is_relay:
        raise Skip(f"the PTY belongs to {context.process.name}, not to an emulator")
    if pid is None:
        raise Skip("the emulator's process is not visible from here")
    count = _MOST_SAMPLES if runs == "auto" else min(runs, _MOST_SAMPLES)

    def sample(after: float) -> list[ProcessUsage]:
        time.sleep(after)
        return [method.sample(pid) for _ in range(count)]

    def record(variant: str, samples: list[ProcessUsage]) -> None:
        add = partial(context.add, backend=method.backend, variant=variant, drop_outliers=False)
        add(MEMORY, [usage.megabytes for usage in samples])
        add(method.cpu_profile, [usage.percent for usage in samples])

    with context.series(
        "resource-footprint idle", pause=max(_REST_SECONDS, context.settings.settle)
    ):
        record("idle", sample(0))
    with context.series("resource-footprint load"):
        record("load", context.under_load(partial(sample, method.lead_seconds)))
