"""`tbench regrade`."""

import argparse
import sys

from terminalbench.cli.flags import add_options
from terminalbench.cli.resume import add_run_arguments, changed_options
from terminalbench.core.console import asker, one_line

_OPTIONS = ("data_dir", "registry_url", "repo_url", "task_concurrency", "fail_under", "pass_env")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "It regrades each attempt whose task has changed, or whose verifier failed. "
        "It exits with 1 if one of them cannot be regraded."
    )
    add_run_arguments(parser)
    add_options(parser, lambda name, _: name in _OPTIONS)


def main(args: argparse.Namespace) -> int:
    from terminalbench.cli.process import run_interruptibly
    from terminalbench.cli.results import conclude
    from terminalbench.runs.reading.overview import outcome
    from terminalbench.runs.regrade import regrade
    from terminalbench.runs.run import Ending
    from terminalbench.runs.setup import reload_tasks
    from terminalbench.runs.store import RunStore

    with RunStore.open(args.run, to_write=True) as store:
        options = changed_options(store, args)
        results = run_interruptibly(regrade(store, options, reload_tasks(options, asker())))
    lines = sys.stderr if args.json else sys.stdout
    for result in results:
        before = result.before
        if result.after:
            change = f"{outcome(before)} -> {outcome(result.after)}"
        else:
            change = f"cannot be regraded, and stays {outcome(before)}: {result.obstacle}"
        print(one_line(f"{before.task_id} #{before.attempt}: {change}", 600), file=lines)
    if not results:
        print("Nothing to regrade: no task has changed, and no verifier failed.", file=lines)
    code = conclude(Ending(store), as_json=args.json)
    return code or int(any(result.obstacle for result in results))
