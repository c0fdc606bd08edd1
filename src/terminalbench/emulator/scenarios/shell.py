"""These scenarios time a shell's start-up, and its overhead for one command."""

import os
import shutil
from functools import partial

from terminalbench.emulator import timers
from terminalbench.emulator.context import ScenarioContext
from terminalbench.emulator.errors import Skip
from terminalbench.emulator.subprocesses import output_of

STARTUP = "org.terminalbench.shell.startup"
OVERHEAD = "org.terminalbench.command.overhead"


def startup(context: ScenarioContext) -> None:
    _measure(context, "shell-startup", STARTUP, ["-i", "-c", "exit"], 1e3)


def overhead(context: ScenarioContext) -> None:
    _measure(context, "cmd-overhead", OVERHEAD, ["-c", "true"], 1e6)


def _measure(
    context: ScenarioContext, scenario: str, profile: str, flags: list[str], scale: float
) -> None:
    try:
        timers.require(timers.HYPERFINE)
        backend, timer = "hyperfine", timers.time_with_hyperfine
    except Skip:
        timers.require(timers.ZSH)
        backend, timer = "zsh-timer", timers.time_with_zsh
    for shell in context.settings.shells:
        with context.series(f"{scenario} {shell}"):
            if not (path := shutil.which(os.path.expanduser(shell))):
                raise Skip("it is not installed. Name your shells with --shells")
            _try_once(shell, path, flags)
            seconds = context.collect(partial(timer, [path, *flags]))
            context.add(profile, [each * scale for each in seconds], backend=backend, shell=shell)
            context.shells[shell] = path


def _try_once(shell: str, path: str, flags: list[str]) -> None:
    """Run the shell once first. A batch would be slow to time out, and would hide its message."""
    # The output is dropped inside, or a job that a start-up file leaves would hold our pipe.
    command = ["/bin/sh", "-c", 'exec "$@" >/dev/null', "sh", path, *flags]
    name = f"`{' '.join([shell, *flags])}`"
    try:
        output_of(command, seconds=timers.TRIAL_SECONDS, name=name, detached=True)
    except Skip as failure:
        raise Skip(f"{failure}. Check its start-up files, above all their last command") from None
