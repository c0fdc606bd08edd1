"""The kernel's echo of one byte on a new PTY. No emulator takes part, except as the load."""

from terminalbench.emulator import timers
from terminalbench.emulator.bench import Bench

PROFILE = "org.terminalbench.input.pty-round-trip"


def measure(bench: Bench) -> None:
    timers.require(timers.ZSH)

    def loaded(count: int) -> list[float]:
        return bench.under_load(lambda: timers.time_echoes(count))

    for variant, take in (("idle", timers.time_echoes), ("loaded", loaded)):
        with bench.series(f"input-latency {variant}"):
            trials = [seconds * 1e3 for seconds in bench.collect(take)]
            bench.add(PROFILE, trials, backend="zsh-zpty", variant=variant, drop_outliers=False)
