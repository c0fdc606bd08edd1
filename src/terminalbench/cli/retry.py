"""`tbench retry` goes on from a turn of a stored attempt."""

import argparse
from pathlib import Path

from terminalbench.cli.flags import add_settings, given_settings
from terminalbench.cli.resume import add_run_arguments
from terminalbench.core.console import asker
from terminalbench.core.errors import UsageError

_SETTINGS = """
    registry_url repo_url data_dir pass_env model_base_url model_api_key model_api_protocol
    model_params max_turns k task_concurrency agent_timeout max_cost max_trial_cost max_retries
    results_dir run_id keep_changes_mb progress
""".split()  # noqa: SIM905


def configure(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    parser.usage = "%(prog)s RUN TASK --turn T [options]"
    parser.epilog = (
        "The agent runs in a new sandbox, with the run's settings and the stored replies up to "
        "turn T. The result is a new run, and no score. Exit codes: 0 every attempt has a "
        "verdict; 1 one has none, as when the replay differs; 2 bad usage; 130 interrupted."
    )
    add = parser.add_argument
    add("task", metavar="TASK", help="the task of the stored attempt")
    add("--attempt", metavar="N", type=int, help="(default: the first that did not pass)")
    add(
        "--turn",
        metavar="T",
        type=int,
        required=True,
        help="the last turn to replay, as `tbench show` numbers it; the model makes the next",
    )
    add("--model", metavar="MODEL", help="the one that goes on (default: the run's)")
    add(
        "--allow-differences",
        action="store_true",
        help="go on, and flag the attempt, if a replayed turn shows other output than was stored",
    )
    add(
        "-o",
        "--output",
        metavar="DIR",
        type=Path,
        help="a new folder for the run (default: results/<dataset>/<model>/retries/<ID>)",
    )
    add_settings(parser, lambda name, _: name in _SETTINGS)


def main(args: argparse.Namespace) -> int:
    from terminalbench.cli.process import hide_from_process_list, run_interruptibly

    hide_from_process_list(args.model_api_key)

    from terminalbench.cli.progress import watcher
    from terminalbench.cli.results import conclude
    from terminalbench.cli.show_run import choose_attempt
    from terminalbench.runs.loading import reload_tasks
    from terminalbench.runs.retry.start import find_starting_point, retry, retry_config
    from terminalbench.runs.store import RunStore

    if args.output and (args.results_dir or args.run_id):
        raise UsageError("--output names the whole folder. Leave out --results-dir and --run-id.")
    if (
        args.output
        and args.output.exists()
        and (args.output.is_file() or any(args.output.iterdir()))
    ):
        raise UsageError(f"--output {args.output}: exists. Name a new folder.")
    if args.model is not None and (not args.model.strip() or "," in args.model):
        raise UsageError(f"--model {args.model!r}: name one model.")
    run = RunStore.open(args.run)
    slot = choose_attempt(run, args.task, args.attempt)
    start = find_starting_point(run, slot, args.turn, allows_differences=args.allow_differences)
    config = retry_config(
        start, given_settings(args), args.model and args.model.strip(), args.tasks
    )
    watch = watcher(config.progress, as_json=args.json)
    tasks = reload_tasks(run.plan, config, asker(), has_agent=True, only=slot[0])
    ending = run_interruptibly(retry(start, config, tasks, watch, args.output))
    return conclude(ending, as_json=args.json)
