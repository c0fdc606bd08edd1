"""`tbench show` finds out what it was given, and passes it on."""

import argparse
from pathlib import Path

from terminalbench.core.errors import UsageError
from terminalbench.emulator.commands.flags import command

_RESULTS = Path("results")


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    about = "a run's folder, or an emulator's report (default: the newest in results/)"
    add("path", metavar="RUN", nargs="?", type=Path, help=about)
    add("task", metavar="TASK", nargs="?", help="show an attempt at this task")
    add("--attempt", metavar="N", type=int, help="(default: the first that did not pass)")
    add("--all", action="store_true", help="leave nothing out")


def main(args: argparse.Namespace) -> int:
    if args.attempt is not None and not args.task:
        raise UsageError("--attempt: name the task too, as in `tbench show RUN TASK --attempt 1`.")
    if args.path and not args.path.exists():
        raise UsageError(f"{args.path}: no such file or folder. Name a run's folder, or a report.")
    run = _run_named(args.path, bool(args.task)) if args.path else _newest_run()
    if run is None:
        return _show_emulator_report(args)
    from terminalbench.cli.show_run import choose_attempt, describe_attempt, describe_run
    from terminalbench.core.console import harmless
    from terminalbench.runs.store import RunStore

    store = RunStore.open(run)
    if not args.path:
        print(harmless(str(run)))
    if args.task:
        slot = choose_attempt(store, args.task, args.attempt)
        lines = describe_attempt(store, slot, in_full=args.all)
    else:
        lines = describe_run(store, in_full=args.all)
    print(harmless("\n".join(lines)))
    return 0


def _run_named(path: Path, has_task: bool) -> Path | None:
    """A run's folder, which its summary.md or report.json also stands for."""
    if (
        path.name in ("run.json", "summary.md", "report.json")
        and (path.parent / "run.json").exists()
    ):
        return path.parent
    is_report = not path.is_dir() or (path / "report.json").exists()
    return path if has_task or not is_report or (path / "run.json").exists() else None


def _newest_run() -> Path | None:
    """Return the newest run's folder, or None if an emulator's report is newer."""
    from terminalbench.runs.store import runs_below

    reports = list(_RESULTS.glob("*.json"))
    if not (files := [*reports, *(run / "run.json" for run in runs_below(_RESULTS))]):
        raise UsageError(f"{_RESULTS}/ holds no run and no report. Start with `tbench eval demo`.")
    newest = max(files, key=lambda file: file.stat().st_mtime_ns)
    return None if newest in reports else newest.parent


@command
def _show_emulator_report(args: argparse.Namespace) -> int:
    from terminalbench.emulator.files import load_all, made_at
    from terminalbench.emulator.text_summary import recap
    from terminalbench.reports.values import printable

    reports = load_all([args.path] if args.path else [])
    newest = max(reports, key=lambda path: (made_at(reports[path]), path.stat().st_mtime))
    print(f"{printable(str(newest))}\n{recap(reports[newest])}")
    return 0
