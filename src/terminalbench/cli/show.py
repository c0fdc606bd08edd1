"""`tbench show`: finds out what it was given, and passes it on."""

import argparse
from pathlib import Path

from terminalbench.cli.suite_flags import command


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path",
        metavar="REPORT",
        nargs="?",
        type=Path,
        help="an emulator's report (default: the newest in results/)",
    )


def main(args: argparse.Namespace) -> int:
    return _show_emulator_report(args)


@command
def _show_emulator_report(args: argparse.Namespace) -> int:
    from terminalbench.emulator.files import load_all
    from terminalbench.emulator.history import made_at
    from terminalbench.emulator.recap import recap
    from terminalbench.reports.values import printable

    reports = load_all([args.path] if args.path else [])
    newest = max(reports, key=lambda path: (made_at(reports[path]), path.stat().st_mtime))
    print(f"{printable(str(newest))}\n{recap(reports[newest])}")
    return 0
