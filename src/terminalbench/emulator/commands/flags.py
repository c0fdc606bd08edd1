"""The suite's commands share these flags, and this handling of errors and signals."""

import argparse
import functools
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Literal

from terminalbench.core.console import complain
from terminalbench.core.errors import UsageError
from terminalbench.core.flag_values import amount, names, whole
from terminalbench.emulator.errors import Interrupted, SuiteError, interruptible
from terminalbench.emulator.settings import SuiteSettings

Main = Callable[[argparse.Namespace], int]
SUITE_FLAGS = (
    "scenario",
    "skip",
    "profiles",
    "workload",
    "shells",
    "runs",
    "warmup",
    "settle",
    "reply_timeout",
)
_DEFAULTS = SuiteSettings(scenarios=())


def add_suite_flags(
    parser: argparse.ArgumentParser, *, defaults: SuiteSettings = _DEFAULTS
) -> None:
    add = parser.add_argument_group("what to measure").add_argument
    add("--scenario", metavar="NAME,...", type=names, action="extend", help="see `tbench list`")
    add("--skip", metavar="NAME,...", type=names, action="extend", help="scenarios to leave out")
    add("--profiles", choices=("all", "v1"), help="v1: only rows that any v1 validator accepts")
    add(
        "--workload",
        metavar="NAME|FOLDER",
        action="append",
        help="for parsed-throughput, in place of the usual ones (`all`); `features` names "
        "those that a terminal may lack; may be repeated",
    )
    add(
        "--shells",
        metavar="NAME,...",
        type=names,
        action="extend",
        help=f"(default: {','.join(defaults.shells)})",
    )
    add(
        "--runs",
        metavar="N|auto",
        type=_runs,
        help=f"timed trials a row; auto takes 10 to 50, until precise (default: {defaults.runs})",
    )
    add(
        "--warmup",
        metavar="N",
        type=whole(0),
        help=f"untimed trials first (default: {defaults.warmup})",
    )
    add(
        "--settle",
        metavar="SECONDS",
        type=amount(0, 3600),
        help=f"rest between rows (default: {defaults.settle:g})",
    )
    add(
        "--reply-timeout",
        metavar="SECONDS",
        type=amount(0.1, 3600),
        help=f"longest wait for the terminal to read or reply "
        f"(default: {defaults.reply_timeout:g})",
    )
    parser.add_argument("--force", action="store_true", help="do not wait for another run to end")
    parser.set_defaults(defaults=defaults)


def given_settings(args: argparse.Namespace) -> SuiteSettings:
    from terminalbench.emulator.scenarios import select

    scenarios = select(args.scenario or ["all"], args.skip or (), only_v1=args.profiles == "v1")
    given = {name: getattr(args, name) for name in ("runs", "warmup", "settle", "reply_timeout")}
    if args.shells:
        given["shells"] = tuple(dict.fromkeys(args.shells))
    if args.workload:
        if "parsed-throughput" not in scenarios:
            raise UsageError(
                "--workload is for parsed-throughput, which is not among the scenarios."
            )
        lists = ([word] if os.path.isdir(word) else word.split(",") for word in args.workload)
        given["workloads"] = tuple(word.strip() for words in lists for word in words)
    chosen = {name: value for name, value in given.items() if value is not None}
    defaults: SuiteSettings = args.defaults
    return replace(defaults, scenarios=scenarios, **chosen)


def command(main: Main) -> Main:
    """Wrap `main` so that a signal ends it as an exception does, and the terminal is restored."""

    @functools.wraps(main)
    def guarded(args: argparse.Namespace) -> int:
        try:
            with interruptible():
                return main(args)
        except SuiteError as failure:
            complain(str(failure))
            return failure.exit_code
        except Interrupted as interruption:
            with suppress(OSError):  # The window may be gone.
                print("\nInterrupted.", file=sys.stderr)
            return interruption.exit_code

    return guarded


def _runs(text: str) -> int | Literal["auto"]:
    try:
        return "auto" if text == "auto" else whole(1)(text)
    except argparse.ArgumentTypeError as error:
        raise argparse.ArgumentTypeError(f"{error}, or auto") from None
