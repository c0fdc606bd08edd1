"""This scenario times the kernel's echo of one byte on a new PTY. An emulator only adds load."""

from terminalbench.emulator import timers
from terminalbench.emulator.context import ScenarioContext

PROFILE = "org.terminalbench.input.pty-round-trip"


def measure(context: ScenarioContext) -> None:
    timers.require(timers.ZSH)

    def loaded(count: int) -> list[float]:
        return context.under_load(lambda: timers.time_echoes(count))

    for variant, take in (("idle", timers.time_echoes), ("loaded", loaded)):
        with context.series(f"input-latency {variant}"):
            trials = [seconds * 1e3 for seconds in context.collect(take)]
            context.add(PROFILE, trials, backend="zsh-zpty", variant=variant, drop_outliers=False)
