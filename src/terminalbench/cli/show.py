"""`tbench show`: finds out what it was given, and passes it on."""

import argparse
from pathlib import Path

from terminalbench.cli.suite_flags import command


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    about = "a run's folder, or an emulator's report (default: the newest report in results/)"
    add("path", metavar="RUN", nargs="?", type=Path, help=about)
    add("task", metavar="TASK", nargs="?", help="show an attempt at this task")
    add("--attempt", metavar="N", type=int, help="(default: the first that did not pass)")
    add("--all", action="store_true", help="leave nothing out")


def main(args: argparse.Namespace) -> int:
    is_folder = args.path and args.path.is_dir()
    has_reports = (
        is_folder and not (args.path / "run.json").exists() and any(args.path.glob("*.json"))
    )
    if not (args.task or (is_folder and not has_reports)):
        return _show_emulator_report(args)
    from terminalbench.cli.attempts import choose_attempt
    from terminalbench.cli.console import harmless
    from terminalbench.cli.show_run import describe_attempt, describe_run
    from terminalbench.runs.store import RunStore

    store = RunStore.open(args.path)
    if args.task:
        slot = choose_attempt(store, args.task, args.attempt)
        lines = describe_attempt(store, slot, in_full=args.all)
    else:
        lines = describe_run(store, in_full=args.all)
    print(harmless("\n".join(lines)))
    return 0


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
