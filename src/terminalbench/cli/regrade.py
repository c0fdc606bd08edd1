"""`tbench regrade` applies corrected tests to a run."""

import argparse
import sys

from terminalbench.cli.flags import add_settings
from terminalbench.cli.resume import add_run_arguments, changed_config
from terminalbench.core.console import asker, one_line

_SETTINGS = ("data_dir", "registry_url", "repo_url", "task_concurrency", "fail_under", "pass_env")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "It regrades each attempt whose task has changed, or whose verifier failed. "
        "Where its files are not enough, its commands run again, from the model's stored replies. "
        "It exits with 1 if one of them cannot be regraded."
    )
    add_run_arguments(parser)
    add_settings(parser, lambda name, _: name in _SETTINGS)


def main(args: argparse.Namespace) -> int:
    from terminalbench.cli.process import run_interruptibly
    from terminalbench.cli.results import conclude
    from terminalbench.runs.loading import reload_tasks
    from terminalbench.runs.regrade.run import regrade
    from terminalbench.runs.run import RunEnding
    from terminalbench.runs.store import RunStore

    with RunStore.open(args.run, to_write=True) as store:
        config = changed_config(store, args)
        tasks = reload_tasks(store.plan, config, asker(), has_agent=False)
        results = run_interruptibly(regrade(store, config, tasks))
    lines = sys.stderr if args.json else sys.stdout
    for result in results:
        before = result.before
        if result.obstacle:
            change = f"cannot be regraded, and has no verdict: {result.obstacle}"
        else:
            change = f"{before.outcome} -> {result.after.outcome}"
        print(one_line(f"{before.task_id} #{before.attempt}: {change}", 600), file=lines)
    if not results:
        print("Nothing to regrade: no task has changed, and no verifier failed.", file=lines)
    code = conclude(RunEnding(store), as_json=args.json)
    return code or int(any(result.obstacle for result in results))
