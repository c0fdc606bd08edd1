"""`tbench check`."""

import argparse
import asyncio
import json
import textwrap
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from terminalbench.cli import console
from terminalbench.cli.flags import add_options, given_options
from terminalbench.errors import Fault, UsageError
from terminalbench.runs.options import Options

if TYPE_CHECKING:
    from terminalbench.tasks.load import TaskSet
    from terminalbench.tasks.task import Task

_STATUSES = ("ok", "warning", "broken", "unchecked")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Exit codes: 0 no task is broken; 1 one is broken, cannot be loaded, or could not be "
        "checked; 2 bad usage."
    )
    add = parser.add_argument
    add("tasks", metavar="TASKS", help="a task, a folder of tasks, a TaskSpec file or a dataset")
    add("--repeat", metavar="N", type=int, default=3, help="runs of each solution (default: 3)")
    add("--strict", action="store_true", help="exit with 1 for a warning too")
    add("--json", action="store_true", help="print only one JSON object")
    add_options(
        parser, lambda name, about: about["group"] in ("tasks", "sandbox") or "concurrency" in name
    )


def main(args: argparse.Namespace) -> int:
    from terminalbench.cli.process import run_interruptibly
    from terminalbench.runs.setup import load_tasks
    from terminalbench.tasks.load import BrokenTasks

    if args.repeat < 1:
        raise UsageError(f"--repeat {args.repeat}: must be 1 or more.")
    options = Options(args.tasks, keep_changes_mb=0, **given_options(args))
    if options.env == "inproc":
        raise UsageError("--env inproc: a check replaces programs, so it needs a real sandbox.")
    try:
        tasks = load_tasks(options)
    except BrokenTasks as error:
        console.complain(str(error))
        return 1
    results = run_interruptibly(_check_all(options, tasks, args))
    counts = {status: [one["status"] for one in results].count(status) for status in _STATUSES}
    if args.json:
        print(json.dumps({**counts, "tasks": sorted(results, key=lambda one: one["task_id"])}))
    else:
        print(", ".join(f"{count} {status}" for status, count in counts.items() if count))
    return int(bool(counts["broken"] or counts["unchecked"] or (args.strict and counts["warning"])))


async def _check_all(options: Options, tasks: "TaskSet", args: argparse.Namespace) -> list[Any]:
    from terminalbench.authoring.check import check_task
    from terminalbench.runs.executors import local_concurrency
    from terminalbench.runs.setup import set_up

    results: list[Any] = []

    async def work(waiting: Iterator["Task"]) -> None:
        for task in waiting:
            result: dict[str, Any] = {"task_id": task.id, "findings": [], "fault": None}
            try:
                found = await check_task(setup, task, args.repeat)
                worst = (
                    "broken" if any(one.breaks for one in found) else "warning" if found else "ok"
                )
                listed = [{**vars(one), "breaks": one.breaks, "fix": one.fix} for one in found]
                result |= {"status": worst, "findings": listed}
            except Fault as fault:
                result |= {"status": "unchecked", "fault": fault.message}
            results.append(result := setup.settings.redactor.data(result))
            if not args.json:
                _print(result)

    async with set_up(options, tasks) as setup, asyncio.TaskGroup() as workers:
        waiting = iter(tasks.tasks)
        # Fewer than a run has, since a busy machine makes timeouts look tight.
        most = options.task_concurrency or max(1, local_concurrency(setup) // 2)
        for _ in range(min(most, len(tasks.tasks))):
            workers.create_task(work(waiting))
    return results


def _print(result: dict[str, Any]) -> None:
    lines = [result["fault"]] if result["fault"] else []
    for one in result["findings"]:
        lines += (f"{one['kind']}: {one['message']}", f"  Fix: {one['fix']}")
    details = textwrap.indent("".join(f"\n{line}" for line in lines), " " * 10)
    print(console.harmless(f"{result['status']:<10}{result['task_id']}{details}"), flush=True)
