"""`tbench resume` goes on with a run or an experiment that was interrupted."""

import argparse
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from terminalbench.cli.flags import add_settings, given_settings
from terminalbench.core.console import asker
from terminalbench.core.errors import UsageError
from terminalbench.core.settings import Effect
from terminalbench.runs.config import RunConfig

if TYPE_CHECKING:
    from terminalbench.runs.store import RunStore


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "RUN may also be results/experiments/ID.json, to resume all of its runs."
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
    from terminalbench.cli.series import conclude_series
    from terminalbench.runs.launch import resume_series
    from terminalbench.runs.series import reload_series
    from terminalbench.runs.series_file import read_series
    from terminalbench.runs.store import RunStore

    with ExitStack() as stack:
        runs = read_series(args.run) if args.run.is_file() else [args.run]
        stores = [stack.enter_context(RunStore.open(run, to_write=True)) for run in runs]
        _refuse_one_for_all(stores, args)
        stored = [(store.plan, changed_config(store, args)) for store in stores]
        watch = watcher(stored[0][1].progress, as_json=args.json)
        endings = run_interruptibly(resume_series(stores, reload_series(stored, asker()), watch))
    return conclude_series(endings, as_json=args.json)


def _refuse_one_for_all(stores: Sequence["RunStore"], args: argparse.Namespace) -> None:
    """One address or key must not stand in for those of several models."""
    plans = [store.plan for store in stores]
    addresses = {plan.model["base_url"] for plan in plans if plan.model}
    for flag, is_given, values in [
        ("--tasks", args.tasks, {plan.options["tasks"] for plan in plans}),
        ("--model-base-url", args.model_base_url, addresses),
        ("--model-api-key", args.model_api_key, {url.split("/")[2] for url in addresses}),
    ]:
        if is_given and len(values) > 1:
            raise UsageError(
                f"{flag}: would hold for runs that have several: {', '.join(sorted(values))}. "
                "Resume each run by itself."
            )
