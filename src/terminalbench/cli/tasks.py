"""`tbench tasks` lists a dataset's tasks."""

import argparse

from terminalbench.cli.flags import add_settings, given_settings
from terminalbench.core.console import print_columns
from terminalbench.runs.config import RunConfig


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("tasks", metavar="DATASET", help="a dataset, a git URL or a folder")
    add_settings(parser, lambda _, setting: setting.group == "tasks")


def main(args: argparse.Namespace) -> int:
    from terminalbench.runs.loading import task_query
    from terminalbench.tasks.datasets.resolve import list_tasks

    found = list_tasks(args.tasks, **task_query(RunConfig(args.tasks, **given_settings(args))))
    rows = [
        (task.id, task.category if task.readable else "(broken)", task.difficulty) for task in found
    ]
    print_columns(("TASK", "CATEGORY", "DIFFICULTY"), rows)
    return 0
