"""`tbench eval --dry-run` checks everything, and says what would run."""

import json

from terminalbench.core.console import print_columns
from terminalbench.runs.config import RunConfig
from terminalbench.runs.executors import local_concurrency
from terminalbench.runs.setup import set_up_run
from terminalbench.tasks.load import TaskSet
from terminalbench.tasks.task import Task


async def describe(config: RunConfig, tasks: TaskSet, *, as_json: bool) -> None:
    async with set_up_run(config, tasks) as setup:
        rows = [
            {
                "task": task.id,
                "sandbox": setup.backends[task.id].name,
                "image": _image(task),
                "agent_seconds": _total(list(map(setup.settings.agent_seconds, task.steps))),
                "verifier_seconds": _total(list(map(setup.settings.verifier_seconds, task.steps))),
            }
            for task in tasks.tasks
        ]
    total = len(rows) * config.k
    if as_json:
        print(json.dumps({"total": total, "tasks": rows}))
        return
    print_columns(
        [name.replace("_", " ").upper() for name in rows[0]], [[*row.values()] for row in rows]
    )
    place = "on Ray" if config.executor == "ray" else f"{local_concurrency(setup)} at a time"
    print(f"Would run {total} trials of {setup.agent.name}, {place}.")


def _image(task: Task) -> str:
    image = task.environment.image
    return (image or "(Compose)") if isinstance(image, str) else "(built)"


def _total(seconds: list[float | None]) -> int | None:
    return None if None in seconds else round(sum(filter(None, seconds)))
