"""`tbench eval` runs agents on tasks, and grades them."""

import argparse
import sys
from pathlib import Path

from terminalbench.cli.flags import add_settings, given_settings
from terminalbench.core.console import asker
from terminalbench.core.settings import checked_value, json_object
from terminalbench.runs.config import make_config
from terminalbench.runs.config_files import ConfigFiles, benchmark_params
from terminalbench.runs.experiment import Settings


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s TASKS [HARNESS [MODEL]] [options]\n       %(prog)s --config FILE [options]"
    )
    parser.epilog = (
        "Exit codes: 0 every trial has a verdict; 1 one has none, or accuracy is under "
        "--fail-under; 2 bad usage or task file; 130 interrupted."
    )
    add = parser.add_argument
    add(
        "tasks",
        metavar="TASKS",
        nargs="?",
        help="a task, a folder of tasks, a TaskSpec file or a dataset",
    )
    add(
        "harness",
        metavar="HARNESS",
        nargs="?",
        help="oracle (the default), nop, terminus2, tools, codex, claude_code, mini_swe_agent, "
        "command, harbor:NAME, FILE.yaml, FILE.py:Class or module:Class; several, joined by "
        "commas, are compared",
    )
    add(
        "model",
        metavar="MODEL",
        nargs="?",
        help="as its provider names it; several, joined by commas",
    )
    add(
        "--config",
        metavar="FILE",
        action="append",
        type=Path,
        help="YAML or JSON: our settings, an experiment, or Harbor's job file; flags win over it",
    )
    add("--dry-run", action="store_true", help="check everything, say what would run, and stop")
    groups = add_settings(parser, lambda *_: True)
    groups["tasks"].add_argument(
        "--benchmark-params",
        metavar="JSON",
        action="append",
        help="sample_ids and the timeout multipliers",
    )
    groups["results"].add_argument("--json", action="store_true", help="print only one JSON object")


def main(args: argparse.Namespace) -> int:
    if sys.platform != "linux" or args.env not in (None, "auto", "native") or args.dry_run:
        return _evaluate(args)
    from terminalbench.sandbox.native.supervisor_launch import launched_ahead

    with launched_ahead():
        return _evaluate(args)


def _evaluate(args: argparse.Namespace) -> int:
    from terminalbench.cli.process import hide_from_process_list, run_interruptibly

    hide_from_process_list(args.model_api_key)

    from terminalbench.cli.progress import watcher
    from terminalbench.cli.series import conclude_series
    from terminalbench.runs.launch import run_series
    from terminalbench.runs.series import choose_experiment, configure_series, load_series

    flags = _flags(args)
    for secret in make_config("", layers=flags).secret_variables().values():
        hide_from_process_list(secret)
    files = ConfigFiles(args.config or ())
    experiment = choose_experiment(files, args.tasks, args.harness, args.model)
    configured = configure_series(experiment, files, flags)
    watch = watcher(configured[0][1].progress, as_json=args.json)
    goes_on = files.is_experiment or args.tasks is None
    series = load_series(configured, asker(), goes_on=goes_on)
    if args.dry_run:
        from terminalbench.cli.dry_run import describe

        run_interruptibly(describe(series, goes_on=goes_on, as_json=args.json))
        return 0
    endings = run_interruptibly(run_series(series, watch, goes_on=goes_on))
    return conclude_series(endings, as_json=args.json)


def _flags(args: argparse.Namespace) -> list[Settings]:
    layers = []
    for text in args.benchmark_params or ():
        given = checked_value(json_object, text, "--benchmark-params")
        layers.append(benchmark_params(given, "--benchmark-params"))
    return [*layers, given_settings(args)]
