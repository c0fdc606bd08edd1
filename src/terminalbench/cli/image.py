"""`tbench image`."""

import argparse
import asyncio
from collections.abc import Iterator
from pathlib import Path

from terminalbench.cli.flags import add_options, given_options
from terminalbench.cli.process import run_interruptibly
from terminalbench.core import console
from terminalbench.core.console import asker
from terminalbench.core.errors import Fault
from terminalbench.runs.options import Options
from terminalbench.sandbox.registry import choose_backends, image_store
from terminalbench.sandbox.requirements import environments
from terminalbench.tasks.load import TaskSet
from terminalbench.tasks.task import Task

_PULL_OPTIONS = ("env", "allow_host_access", "allow_host", "pass_env", "task_concurrency")


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    importing = actions.add_parser("import", help="add an image from a tar file")
    importing.add_argument(
        "archive", metavar="TAR", type=Path, help="a root file system or a saved image"
    )
    importing.add_argument(
        "name", metavar="NAME", help="as tasks name it, such as python:3.13-slim"
    )
    listing = actions.add_parser("list", help="list the images")
    pruning = actions.add_parser("prune", help="remove the images that were built from tasks")
    pruning.add_argument("--all", action="store_true", help="remove pulled and imported ones too")
    for action in (importing, listing, pruning):
        action.add_argument("--env", default="auto", metavar="NAME", help="auto, native or docker")
    pulling = actions.add_parser("pull", help="pull or build a dataset's images ahead of a run")
    pulling.add_argument("tasks", metavar="DATASET", help="a dataset, a git URL or a folder")
    add_options(pulling, lambda name, about: about["group"] == "tasks" or name in _PULL_OPTIONS)


def main(args: argparse.Namespace) -> int:
    if args.action != "pull":
        run_interruptibly(_manage(args))
        return 0
    from terminalbench.runs.setup import load_tasks

    options = Options(args.tasks, "nop", **given_options(args))
    return run_interruptibly(_pull(options, load_tasks(options, asker())))


async def _manage(args: argparse.Namespace) -> None:
    async with image_store(args.env) as images:
        if args.action == "import":
            await images.import_archive(args.archive, args.name)
            print(f"Imported {args.name}")
        elif args.action == "list":
            rows = [(i.name, i.identity, i.size, i.created) for i in await images.listing()]
            console.print_columns(("IMAGE", "ID", "SIZE", "CREATED"), rows)
        else:
            removed = await images.prune(everything=args.all)
            print(f"Removed {len(removed)} image{'' if len(removed) == 1 else 's'}")


async def _pull(options: Options, tasks: TaskSet) -> int:
    failed: list[str] = []

    async def work(waiting: Iterator[Task]) -> None:
        for task in waiting:
            try:
                for environment in environments(task):
                    await backends.by_task[task.id].prepare(environment)
                print(f"ready  {console.one_line(task.id)}", flush=True)
            except Fault as fault:
                failed.append(task.id)
                console.complain(f"{task.id}: {fault.message}")

    allowed = options.allow_host_access
    backends = await choose_backends(options.env, tasks.tasks, allow_host_access=allowed)
    try:
        waiting = iter(tasks.tasks)
        await asyncio.gather(*(work(waiting) for _ in range(options.task_concurrency or 4)))
    finally:
        await backends.close()
    print(f"{len(tasks.tasks) - len(failed)} of {len(tasks.tasks)} tasks have their images ready.")
    return 1 if failed else 0
