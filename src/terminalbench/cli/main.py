"""This finds the command, and turns errors into exit codes. It imports only what is used."""

import argparse
import atexit
import gc
import importlib
import signal
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import NoReturn

from terminalbench import __version__

# Each is a module with `configure(parser)` and `main(args) -> int`.
COMMANDS = {
    "eval": ("cli.evaluate", "Run an agent on tasks and grade it"),
    "run": (
        "emulator.commands.run",
        "Measure the terminal emulator that this is typed in; with TASKS, as eval",
    ),
    "resume": ("cli.resume", "Go on with a run or an experiment that was interrupted"),
    "retry": ("cli.retry", "Go on from a turn of a stored attempt, with the same or another model"),
    "regrade": ("cli.regrade", "Apply corrected tests to a run, with no model call"),
    "audit": ("cli.audit", "Look over a run's passes for answers that were found, not made"),
    "merge": ("cli.merge", "Make one run of its shards"),
    "view": ("cli.view", "Read runs in a browser, as they go on or afterwards"),
    "show": ("cli.show", "Show a run, one of its attempts, or an emulator's report"),
    "compare": ("cli.compare", "Compare runs or reports, if they may be compared"),
    "import": ("cli.import_results", "Make reports from results of Harbor, tb or AgentCompass"),
    "export": ("cli.export", "Write a run as CSV, JUnit XML, conversations or a job of Harbor's"),
    "list": (
        "emulator.commands.list_scenarios",
        "List the emulator suite's scenarios and workloads",
    ),
    "trend": ("emulator.commands.trend", "Show how an emulator's results changed over time"),
    "aa": ("emulator.commands.aa", "Repeat the emulator suite, to find this machine's noise floor"),
    "orchestrate": (
        "emulator.commands.orchestrate",
        "Launch several emulators, measure them, and chart the result",
    ),
    "init": ("cli.init", "Write a small task to start from"),
    "shell": ("cli.shell", "Open a task's sandbox, or an attempt's files as the agent left them"),
    "check": ("cli.check", "Find what is broken in tasks"),
    "schema": ("cli.schema", "Print the JSON Schema of a task format, for an editor"),
    "datasets": ("cli.datasets", "List the datasets that can be named"),
    "tasks": ("cli.tasks", "List a dataset's tasks"),
    "image": ("cli.image", "Pull, import, export, list or prune images"),
    "doctor": ("cli.doctor", "Say what works on this machine, and how to fix the rest"),
    "clean": ("cli.clean", "Remove what killed runs left behind"),
    "completion": ("cli.completion", "Print a script that completes commands in bash or zsh"),
}
USAGE_ERROR, INTERRUPTED = 2, 130


class Parser(argparse.ArgumentParser):
    """This parser takes no abbreviations, and suggests the flag that was meant."""

    def __init__(self, **options: object) -> None:
        # An abbreviation that works today would break when another flag is added.
        super().__init__(allow_abbrev=False, **options)  # type: ignore[arg-type]

    def error(self, message: str) -> NoReturn:
        from terminalbench.core.errors import suggest

        unknown = message.removeprefix("unrecognized arguments: ")
        if unknown != message:
            # Only the flag: what follows a mistyped one may be a key.
            words = [word.partition("=")[0] for word in unknown.split()]
            word = next((word for word in words if word.startswith("-")), words[0])
            message = f"{word} is not expected here.{suggest(word, self._option_string_actions)}"
        self.exit(USAGE_ERROR, f"error: {message}\nSee `{self.prog} --help`.\n")


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    if not words or words[0] in ("-h", "--help", "help"):
        print(_overview(), file=sys.stdout if words else sys.stderr)
        return 0 if words else USAGE_ERROR
    if words[0] == "--version":
        print(f"tbench {__version__}")
        return 0

    # Importing makes many objects and little garbage, so the default spends a tenth of start-up.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If it stayed ignored, exit codes would be lost.

    from terminalbench.core.dataclass_cache import cache_dataclasses
    from terminalbench.core.paths import cache_dir

    cache_dataclasses(cache_dir())

    from terminalbench.core import console
    from terminalbench.core.errors import Fault, Party, UsageError, suggest

    try:
        if words[0] not in COMMANDS:
            hint = suggest(words[0], COMMANDS) or " See `tbench --help`."
            raise UsageError(f"There is no command {words[0]!r}.{hint}")
        name = words[0]
        if name == "run" and load(name).is_for_eval(words[1:], lambda p: load("eval").configure(p)):
            name = "eval"
        command = load(name)
        parser = Parser(prog=f"tbench {words[0]}", description=f"{COMMANDS[name][1]}.")
        command.configure(parser)
        # Intermixed, so that flags may stand between TASKS and HARNESS.
        parse = parser.parse_args if parser._subparsers else parser.parse_intermixed_args
        args = parse(words[1:])
        console.set_up()
        code: int = command.main(args)
        sys.stdout.flush()
        return code
    except UsageError as error:
        console.complain(str(error))
        return USAGE_ERROR
    except Fault as fault:
        console.complain(fault.message)
        return 1
    except BrokenPipeError:  # As after `| head`.
        console.drop_output()
        return 1
    except OSError as error:
        console.complain(Fault.from_os_error(Party.HARNESS, "tbench cannot go on", error).message)
        return 1
    except KeyboardInterrupt:
        return INTERRUPTED


def load(command: str) -> ModuleType:
    return importlib.import_module(f"terminalbench.{COMMANDS[command][0]}")


def _overview() -> str:
    commands = "\n".join(f"  {name:<12}{summary}" for name, (_, summary) in COMMANDS.items())
    return (
        "usage: tbench COMMAND ...\n\n"
        "Evaluate AI agents on terminal tasks, and benchmark terminal emulators.\n\n"
        f"commands:\n{commands}\n\n"
        "Start with `tbench eval demo`. `tbench COMMAND --help` says more."
    )
