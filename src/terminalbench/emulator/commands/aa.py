"""`tbench aa` repeats the suite to find this machine's noise floor."""

import argparse
import logging
from pathlib import Path

from terminalbench.core.errors import UsageError
from terminalbench.core.flag_values import amount, names, percentage, whole
from terminalbench.emulator.commands import flags
from terminalbench.emulator.errors import SuiteError
from terminalbench.reports.emulator.regression import MIN_POINTS

log = logging.getLogger(__name__)

_REPEATS = 8


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Use it to choose a value for `tbench compare --threshold`."
    add = parser.add_argument
    add("--repeats", metavar="N", type=whole(2, 1000), help=f"whole runs (default: {_REPEATS})")
    add(
        "--from",
        dest="reports",
        metavar="REPORT",
        nargs="+",
        type=Path,
        help="take these runs, and measure nothing",
    )
    add(
        "--thresholds",
        metavar="PCT,...",
        type=lambda text: [*map(percentage, names(text))],
        default=[0, 2, 5, 10],
        help="to count false alarms for (default: 0,2,5,10)",
    )
    add(
        "--min-points",
        metavar="N",
        type=amount(0, 1000, "%"),
        default=MIN_POINTS,
        help=f"a CPU row must also rise by more than this (default: {MIN_POINTS:g})",
    )
    add(
        "--output-dir",
        metavar="DIR",
        type=Path,
        help="for the runs (default: results/aa-DATE-TIME)",
    )
    add("--output", metavar="FILE", type=Path, help="also write the Markdown here")
    flags.add_suite_flags(parser)


@flags.command
def main(args: argparse.Namespace) -> int:
    from terminalbench.core.publish import publish
    from terminalbench.emulator import files
    from terminalbench.emulator.aa import alike, noise_floor
    from terminalbench.reports.document import markdown

    for name in ("repeats", "output_dir", *flags.SUITE_FLAGS):
        if args.reports and getattr(args, name) is not None:
            raise UsageError(f"--from measures nothing. Leave out --{name.replace('_', '-')}.")
    output = args.output and files.prepare(args.output, sparing=args.reports or ())
    runs = alike(files.load_all(args.reports or _measure(args)))
    text = markdown(noise_floor(runs, args.thresholds, args.min_points))
    if output:
        publish(output, text)
    print(text, end="")
    return 0


def _measure(args: argparse.Namespace) -> list[Path]:
    from terminalbench.emulator import files
    from terminalbench.emulator.suite import run_lock, run_suite

    settings, repeats = flags.given_settings(args), args.repeats or _REPEATS
    paths, warnings = [], []
    with run_lock(force=args.force):
        folder = files.prepare_folder(args.output_dir or files.stamped("aa"))
        for number in range(1, repeats + 1):
            log.info("Run %d of %d", number, repeats)
            result = run_suite(settings)
            if not result.rows:
                raise SuiteError("\n  ".join([f"Run {number} measured nothing.", *result.warnings]))
            paths.append(folder / f"aa-{number:02}.json")
            files.save(paths[-1], result.report(keep_samples=True))
            warnings += result.warnings
    for warning in dict.fromkeys(warnings):
        log.warning("%s", warning)
    log.info("The runs are in %s", folder)
    return paths
