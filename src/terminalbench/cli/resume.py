"""`tbench resume`."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from terminalbench.cli.flags import add_options, given_options
from terminalbench.core.console import asker
from terminalbench.runs.options import Options

if TYPE_CHECKING:
    from terminalbench.runs.store import RunStore


def configure(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    add_options(parser, lambda _, about: about["on_resume"])


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(resumes=True)
    parser.usage = "%(prog)s RUN [options]"
    parser.add_argument("run", metavar="RUN", type=Path, help="the run's folder")
    parser.add_argument(
        "--tasks", metavar="PATH", help="where the tasks are now, if they have moved"
    )
    parser.add_argument("--json", action="store_true", help="print only one JSON object")


def changed_options(store: "RunStore", args: argparse.Namespace) -> Options:
    from terminalbench.runs.plan import resumed_options

    moved = {"tasks": args.tasks} if args.tasks else {}
    return resumed_options(store.plan, given_options(args) | moved)


def main(args: argparse.Namespace) -> int:
    from terminalbench.cli.process import hide_from_process_list, run_interruptibly

    hide_from_process_list(args.model_api_key)

    from terminalbench.cli.progress import watcher
    from terminalbench.cli.results import conclude
    from terminalbench.runs.run import resume_run
    from terminalbench.runs.setup import reload_tasks
    from terminalbench.runs.store import RunStore

    with RunStore.open(args.run, to_write=True) as store:
        options = changed_options(store, args)
        watch = watcher(options.progress, as_json=args.json)
        ending = run_interruptibly(
            resume_run(store, options, reload_tasks(options, asker()), watch)
        )
    return conclude(ending, as_json=args.json)
