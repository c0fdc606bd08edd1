"""This regrades the attempts that a run took over from one with other tests.

They wait outside `trials`, so no verdict of the old tests ever counts, however the run is cut off.
"""

import logging
import shutil
from collections import Counter
from itertools import takewhile
from pathlib import Path

from terminalbench.core.aio import for_each
from terminalbench.runs.executors import local_concurrency
from terminalbench.runs.records import Try, last_finished, numbered, write_result
from terminalbench.runs.replay import replay
from terminalbench.runs.setup import TrialSetup
from terminalbench.runs.store import AWAITING, RunStore
from terminalbench.tasks.task import Task
from terminalbench.trial.outcome import CONSEQUENCES, Blame
from terminalbench.trial.snapshot import NotRestored

log = logging.getLogger(__name__)


async def regrade_awaiting(setup: TrialSetup, store: RunStore) -> str | None:
    """Gives the reason if the run cannot go on, since it would pay for those attempts again."""
    root = store.directory / AWAITING
    if not root.is_dir():
        return None
    due = [(task, folder) for task in setup.tasks.tasks for folder in store.awaiting(task.id)]
    left = Counter(task.id for task, _ in due)
    refused: dict[str, str] = {}
    stopped: list[str] = []

    async def work(item: tuple[Task, Path]) -> None:
        task, folder = item
        try:
            if task.id not in refused and (fault := await _regrade(setup, task, folder)):
                stopped.append(
                    f"An attempt at {task.id} could not be regraded: {fault.message}\n"
                    f"Resume to try again. To run its attempts anew, first remove {folder.parent}."
                )
                return
        except NotRestored as refusal:
            refused[task.id] = refusal.message
        left[task.id] -= 1
        if left[task.id]:
            return
        if task.id in refused:  # All of them, or only some would get a second chance.
            cause = setup.settings.redactor.text(refused[task.id])
            log.warning("%s is run again, since an attempt cannot be regraded. %s", task.id, cause)
            folder.parent.rename(dropped := root / f".{folder.parent.name}")
            shutil.rmtree(dropped)
        else:
            for one in store.awaiting(task.id):
                store.admit((task.id, int(one.name.removeprefix("attempt-"))), one)

    await for_each(takewhile(lambda _: not stopped, due), work, local_concurrency(setup))
    if stopped:
        return setup.settings.redactor.text(stopped[0])
    shutil.rmtree(root)
    return None


async def _regrade(setup: TrialSetup, task: Task, folder: Path) -> Blame | None:
    """Gives the fault that kept the tests from the agent's files, if one did."""
    original = last_finished([*map(Try.read, numbered(folder, "try"))])
    if not original or original.gradings[-1][1].is_unfinished:
        return None
    for _ in range(setup.config.max_retries + 1):
        place, graded = await replay(setup, task, original)
        if not (graded.fault and graded.is_unfinished):
            write_result(place, graded, setup.settings.redactor)
            return None
        if not CONSEQUENCES[graded.fault.party].retried:
            break
    return graded.fault
