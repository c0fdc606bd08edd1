"""`tbench orchestrate` launches several emulators, measures them and compares them."""

import argparse
import logging
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from terminalbench.core.flag_values import amount, names, whole
from terminalbench.emulator.commands.flags import add_suite_flags, command, given_settings
from terminalbench.emulator.errors import SuiteError
from terminalbench.emulator.settings import EXTENSION, SuiteSettings
from terminalbench.emulator.tty import Size

if TYPE_CHECKING:
    from terminalbench.emulator.result import SuiteResult

log = logging.getLogger(__name__)

_SUFFIXES = {"html": "html", "markdown": "md"}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Unless --scenario says otherwise, it leaves out the scenarios in which the emulator takes "
        "no part, and those that the gate would refuse. Exit codes: 0 the page was written; "
        "1 a launch failed; 2 bad usage; 7 or 8 as the gate."
    )
    add = parser.add_argument
    add(
        "--apps",
        metavar="NAME,...",
        type=names,
        action="extend",
        help="of xterm, alacritty and kitty; the first is the baseline (default: those installed)",
    )
    add(
        "--launch",
        metavar="NAME=COMMAND",
        action="append",
        help="any other, as in 'st=st -g {columns}x{rows} -e'; a program to run is appended",
    )
    add("--size", metavar="COLSxROWS", type=_size, default="100x30", help="(default: 100x30)")
    add("--repeats", metavar="N", type=whole(1, 100), default=3, help="launches each (default: 3)")
    add(
        "--timeout",
        metavar="SECONDS",
        type=amount(1, 86_400),
        default=600,
        help="for one launch (default: 600)",
    )
    add("--format", choices=_SUFFIXES, default="html", help="of the comparison (default: html)")
    add("--output-dir", metavar="DIR", type=Path, help="(default: results/orchestrate-DATE-TIME)")
    add_suite_flags(parser, defaults=SuiteSettings(scenarios=(), runs=7, warmup=1))


@command
def main(args: argparse.Namespace) -> int:
    from terminalbench.emulator import apps, files
    from terminalbench.emulator.multi_run import MultiRun
    from terminalbench.emulator.scenarios import SCENARIOS
    from terminalbench.emulator.suite import run_lock

    settings = given_settings(args)
    if not args.scenario:
        relevant = (name for name in settings.scenarios if SCENARIOS[name].concerns_emulator)
        settings = replace(settings, scenarios=tuple(relevant) or settings.scenarios)
    chosen = apps.choose(args.apps or (), args.launch or ())
    folder = (args.output_dir or files.stamped("orchestrate")).expanduser()
    multi_run = MultiRun(chosen, args.size, args.repeats, args.timeout, folder)
    multi_run.check(settings)
    with run_lock(force=args.force):
        files.prepare_folder(folder)
        may_narrow = not args.scenario or "all" in args.scenario
        results = multi_run.measure(multi_run.probe(settings, may_narrow=may_narrow))
    _present(results, folder, args.format)
    return 0


def _present(results: Mapping[str, "SuiteResult"], folder: Path, form: str) -> None:
    from terminalbench.core.publish import publish
    from terminalbench.emulator import files
    from terminalbench.reports.comparison.compare import NotComparable, compare
    from terminalbench.reports.comparison.render import render

    paths = []
    for name, result in results.items():
        report = result.report(keep_samples=True)
        paths.append(folder / f"{name}.json")
        files.save(paths[-1], report)
        for warning in report["extensions"][EXTENSION]["warnings"]:
            log.warning("%s: %s", name, warning)
    # A terminal that failed a check has no such row, and is not ranked in it.
    is_uneven = len({frozenset(row.key for row in each.rows) for each in results.values()}) > 1
    try:
        comparison = compare(paths, common=is_uneven)
    except NotComparable as refusal:
        raise SuiteError(f"{refusal}\n\nThe reports are in {folder}.", refusal.exit_code) from None
    page = folder / f"comparison.{_SUFFIXES[form]}"
    publish(page, render(comparison, form))
    print(f"{render(comparison, 'brief').rstrip()}\n\nWrote {page}")


def _size(text: str) -> Size:
    from terminalbench.emulator.workloads import SMALLEST_WINDOW, fits

    match = re.fullmatch(r"([0-9]{1,4})[xX]([0-9]{1,3})", text)
    if match and fits(size := Size(*map(int, match.groups()))):
        return size
    raise argparse.ArgumentTypeError(
        f"must be columns and rows, as in 100x30; at least {SMALLEST_WINDOW}"
    )
