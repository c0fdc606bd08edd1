"""`tbench tasks`."""

import argparse

from terminalbench.cli.flags import add_options, given_options
from terminalbench.core.console import print_columns
from terminalbench.runs.options import Options


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("tasks", metavar="DATASET", help="a dataset, a git URL or a folder")
    add_options(parser, lambda _, about: about["group"] == "tasks")


def main(args: argparse.Namespace) -> int:
    from terminalbench.runs.setup import task_query
    from terminalbench.tasks.datasets.resolve import list_tasks

    found = list_tasks(args.tasks, **task_query(Options(args.tasks, **given_options(args))))
    rows = [
        (task.id, task.category if task.readable else "(broken)", task.difficulty) for task in found
    ]
    print_columns(("TASK", "CATEGORY", "DIFFICULTY"), rows)
    return 0
