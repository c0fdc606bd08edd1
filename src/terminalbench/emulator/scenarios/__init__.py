"""This package holds the scenarios. `SCENARIOS` lists them in the order in which they run."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from terminalbench.core.errors import UsageError, suggest
from terminalbench.emulator.context import ScenarioContext
from terminalbench.emulator.scenarios import (
    ceiling,
    echo,
    parsed,
    render,
    resources,
    response,
    shell,
)
from terminalbench.reports.profiles import profiles


class Scenario(NamedTuple):
    """A scenario is one kind of measurement, which `--scenario` can choose."""

    measure: Callable[[ScenarioContext], None]
    summary: str
    profile: str
    """One of its profiles, all of which share a registry and their controls."""
    concerns_emulator: bool = True
    """False if the result neither depends on the emulator nor helps to judge one."""

    @property
    def is_v1(self) -> bool:
        return profiles()[self.profile].registry == "v1"

    def needs(self, fact: str) -> bool:
        """Whether the gate wants `fact` known and equal before it pairs these rows."""
        return fact in profiles()[self.profile].required_controls


SCENARIOS = {
    # First, before any flood has filled the scrollback.
    "resource-footprint": Scenario(
        resources.measure, "The emulator's memory and CPU", resources.MEMORY
    ),
    "cmd-overhead": Scenario(
        shell.overhead, "Time of `SHELL -c true`", shell.OVERHEAD, concerns_emulator=False
    ),
    "input-latency": Scenario(
        echo.measure, "A byte's echo on a new PTY", echo.PROFILE, concerns_emulator=False
    ),
    "parsed-throughput": Scenario(parsed.measure, "How fast output is parsed", parsed.PROFILE),
    "pty-ceiling": Scenario(ceiling.measure, "The most that a PTY carries here", ceiling.PROFILE),
    "render-throughput": Scenario(render.throughput, "How fast output is accepted", render.BYTES),
    "response-time": Scenario(
        response.measure, "Time to answer, idle and flooded", response.TYPICAL
    ),
    "scroll-proxy": Scenario(render.scroll, "Time to accept 100,000 lines", render.SCROLL),
    "shell-startup": Scenario(
        shell.startup, "Time of `SHELL -i -c exit`", shell.STARTUP, concerns_emulator=False
    ),
}


def select(
    names: Sequence[str], skipped: Sequence[str] = (), *, only_v1: bool = False
) -> tuple[str, ...]:
    for name in (*names, *skipped):
        if name != "all" and name not in SCENARIOS:
            hint = suggest(name, SCENARIOS) or " `tbench list` shows them."
            raise UsageError(f"There is no scenario {name!r}.{hint}")
    for name in names:
        if only_v1 and name != "all" and not SCENARIOS[name].is_v1:
            raise UsageError(f"--scenario: {name} is not part of v1. Leave out --profiles v1.")
    chosen = tuple(
        name
        for name, scenario in SCENARIOS.items()
        if name in names or ("all" in names and (scenario.is_v1 or not only_v1))
        if name not in skipped and "all" not in skipped
    )
    if not chosen:
        raise UsageError("--skip leaves no scenario to run.")
    return chosen
