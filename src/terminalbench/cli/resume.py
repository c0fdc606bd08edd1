"""`tbench resume` goes on with a run that was interrupted."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from terminalbench.cli.flags import add_settings, given_settings
from terminalbench.core.console import asker
from terminalbench.core.settings import Effect
from terminalbench.runs.config import RunConfig

if TYPE_CHECKING:
    from terminalbench.runs.store import RunStore


def configure(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    add_settings(parser, lambda _, setting: setting.effect is Effect.NONE)


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(resumes=True)
    parser.usage = "%(prog)s RUN [options]"
    parser.add_argument("run", metavar="RUN", type=Path, help="the run's folder")
    parser.add_argument(
        "--tasks", metavar="PATH", help="where the tasks are now, if they have moved"
    )
    parser.add_argument("--json", action="store_true", help="print only one JSON object")


def changed_config(store: "RunStore", args: argparse.Namespace) -> RunConfig:
    return store.plan.config_with(given_settings(args), args.tasks)


def main(args: argparse.Namespace) -> int:
    from terminalbench.cli.process import hide_from_process_list, run_interruptibly

    hide_from_process_list(args.model_api_key)

    from terminalbench.cli.progress import watcher
    from terminalbench.cli.results import conclude
    from terminalbench.runs.loading import reload_tasks, warn_of_added_tasks
    from terminalbench.runs.run import resume_run
    from terminalbench.runs.store import RunStore

    with RunStore.open(args.run, to_write=True) as store:
        config = changed_config(store, args)
        watch = watcher(config.progress, as_json=args.json)
        tasks = reload_tasks(store.plan, config, asker(), has_agent=True)
        warn_of_added_tasks(store.plan, config)
        ending = run_interruptibly(resume_run(store, config, tasks, watch))
    return conclude(ending, as_json=args.json)
