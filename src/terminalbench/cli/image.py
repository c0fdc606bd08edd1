"""`tbench image` imports, exports, lists, pulls and prunes images."""

import argparse
import sys
from collections.abc import Iterable
from pathlib import Path

from terminalbench.cli.flags import add_settings, given_settings
from terminalbench.cli.process import run_interruptibly
from terminalbench.core import console
from terminalbench.core.aio import for_each
from terminalbench.core.console import asker
from terminalbench.core.errors import Fault, UsageError
from terminalbench.reports.numbers import count
from terminalbench.runs.config import RunConfig, make_config
from terminalbench.sandbox.images import Images, KeepsImages
from terminalbench.sandbox.protocol import Backend
from terminalbench.sandbox.registry import choose_backends, image_store
from terminalbench.sandbox.requirements import environments
from terminalbench.tasks.load import TaskSet
from terminalbench.tasks.task import Task

_PULL_SETTINGS = (
    "env",
    "allow_host_access",
    "allow_host",
    "pass_env",
    "image",
    "recipe",
    "force_build",
    "task_concurrency",
)


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    importing = actions.add_parser("import", help="add images from a tar file")
    importing.add_argument(
        "archive", metavar="TAR", type=Path, help="a root file system, or saved images"
    )
    importing.add_argument(
        "name",
        metavar="NAME",
        nargs="?",
        help="as tasks name it, such as python:3.13-slim (default: the names that were saved)",
    )
    listing = actions.add_parser("list", help="list the images")
    pruning = actions.add_parser("prune", help="remove the images that were built from tasks")
    pruning.add_argument("--all", action="store_true", help="remove pulled and imported ones too")
    for action in (importing, listing, pruning):
        action.add_argument("--env", default="auto", metavar="NAME", help="auto, native or docker")
    pulling = actions.add_parser("pull", help="pull or build a dataset's images ahead of a run")
    pulling.set_defaults(archive=None)
    exporting = actions.add_parser("export", help="do that, and write them all to one tar file")
    for action in (pulling, exporting):
        action.add_argument("tasks", metavar="DATASET", help="a dataset, a git URL or a folder")
        add_settings(action, lambda name, one: one.group == "tasks" or name in _PULL_SETTINGS)
    exporting.add_argument("archive", metavar="TAR", type=Path, help="for `tbench image import`")


def main(args: argparse.Namespace) -> int:
    if args.action not in ("pull", "export"):
        run_interruptibly(_manage(args))
        return 0
    if sys.platform != "linux" or args.env not in (None, "auto", "native"):
        return _load_and_pull(args)
    from terminalbench.sandbox.native.supervisor_launch import launched_ahead

    with launched_ahead():
        return _load_and_pull(args)


def _load_and_pull(args: argparse.Namespace) -> int:
    from terminalbench.runs.loading import load_tasks

    if args.archive and args.archive.exists() and not args.archive.is_file():
        raise UsageError(f"{args.archive}: is not a plain file. Name one, such as images.tar.")
    config = make_config(args.tasks, layers=[given_settings(args)])
    tasks = load_tasks(config, asker(), has_agent=False)
    return run_interruptibly(_pull(config, tasks, args.archive))


async def _manage(args: argparse.Namespace) -> None:
    async with image_store(args.env) as images:
        if args.action == "import" and args.name is None:
            from terminalbench.sandbox.image_archive import import_images

            print(f"Imported {count(len(await import_images(images, args.archive)), 'image')}")
        elif args.action == "import":
            await images.import_archive(args.archive, args.name)
            print(f"Imported {args.name}")
        elif args.action == "list":
            rows = [(i.name, i.identity, i.size, i.created) for i in await images.listing()]
            console.print_columns(("IMAGE", "ID", "SIZE", "CREATED"), rows)
        else:
            removed = await images.prune(everything=args.all)
            print(f"Removed {count(len(removed), 'image')}")


async def _pull(config: RunConfig, tasks: TaskSet, archive: Path | None) -> int:
    failed: list[str] = []

    async def work(task: Task) -> None:
        try:
            for environment in environments(task):
                await backends[task.id].prepare(environment)
            print(f"ready  {console.one_line(task.id)}", flush=True)
        except Fault as fault:
            failed.append(task.id)
            console.complain(f"{task.id}: {fault.message}")

    choosing = choose_backends(
        *(config.env, tasks.tasks, config.env_params),
        allow_host_access=config.allow_host_access,
        private=[],  # No sandbox is started.
    )
    async with choosing as (backends, _):
        store = _only_store(backends.values()) if archive else None
        await for_each(tasks.tasks, work, config.task_concurrency or 4)
        if store and archive:
            await _export(store, archive)
    print(f"{len(tasks.tasks) - len(failed)} of {len(tasks.tasks)} tasks have their images ready.")
    return 1 if failed else 0


def _only_store(backends: Iterable[Backend]) -> Images:
    first, *others = dict.fromkeys(backends)
    if others:
        raise UsageError("These tasks use several back ends' images. Export each's, with --env.")
    if not isinstance(first, KeepsImages):
        raise UsageError(f"--env {first.name}: keeps no images. Choose native or docker.")
    return first.images


async def _export(images: Images, archive: Path) -> None:
    from terminalbench.sandbox.image_archive import export_images

    names = [name for name in images.used() if await images.identity(name)]
    try:
        await export_images(images, names, archive)
    except Fault as fault:
        raise UsageError(fault.message) from None
    size = f"{archive.stat().st_size / 1e6:,.0f} MB"
    print(f"Wrote {count(len(names), 'image')} to {console.one_line(str(archive))} ({size})")
