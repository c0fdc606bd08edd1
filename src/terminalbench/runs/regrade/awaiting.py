"""This regrades the attempts that a run took over from one with other tests.

They wait outside `trials`, so no verdict of the old tests ever counts, however the run is cut off.
"""

import logging
import shutil
from itertools import takewhile
from pathlib import Path

from terminalbench.core.aio import for_each
from terminalbench.runs.executors import local_concurrency
from terminalbench.runs.plan import Plan
from terminalbench.runs.records import Try, last_finished, numbered, write_result
from terminalbench.runs.regrade.choice import NotRegraded, grade_again, withdrawn
from terminalbench.runs.setup import RunSetup
from terminalbench.runs.store import AWAITING, RunStore
from terminalbench.tasks.task import Task
from terminalbench.trial.outcome import CONSEQUENCES, Blame

log = logging.getLogger(__name__)

_NO_VERDICT = (
    "%s has no verdict for %s. %s. To run only that again would give it a second chance. "
    "For a whole score, add --from-same-tests, which runs each task again whose tests changed."
)


async def regrade_awaiting(setup: RunSetup, store: RunStore) -> str | None:
    """Gives the reason if the run cannot go on, since it would pay for those attempts again."""
    due = [(task, folder) for task in setup.tasks.tasks for folder in store.awaiting(task.id)]
    stopped: list[str] = []

    async def work(item: tuple[Task, Path]) -> None:
        task, folder = item
        slot = (task.id, int(folder.name.removeprefix("attempt-")))
        if fault := await _regrade(setup, store.plan, task, folder):
            stopped.append(
                f"An attempt at {task.id} could not be regraded: {fault.message}\n"
                "Resume to try again, or start anew with --from-same-tests."
            )
        elif folder.is_dir():
            store.admit(slot, folder)

    await for_each(takewhile(lambda _: not stopped, due), work, local_concurrency(setup))
    if stopped:
        return setup.settings.redactor.text(stopped[0])
    shutil.rmtree(store.directory / AWAITING)
    return None


def finished_try(folder: Path) -> Try | None:
    """That of an awaiting attempt. Without one, the attempt is run and not regraded."""
    last = last_finished([*map(Try.read, numbered(folder, "try"))])
    return last if last and not last.gradings[-1][1].is_unfinished else None


async def _regrade(setup: RunSetup, plan: Plan, task: Task, folder: Path) -> Blame | None:
    """Gives the fault that kept the tests from the agent's work, if one did."""
    if not (original := finished_try(folder)):
        return None

    async def with_agent() -> RunSetup:
        await setup.prepare()  # A run on a cluster has not done that here.
        return setup

    for _ in range(setup.config.max_retries + 1):
        try:
            place, graded = await grade_again(setup, plan, task, original, with_agent)
        except NotRegraded as refusal:
            if plan.is_fixed_script:
                folder.rename(dropped := folder.with_name(f".{folder.name}"))
                shutil.rmtree(dropped)
                return None
            place, graded = withdrawn(original, setup.settings.redactor.text(str(refusal)))
            log.warning(_NO_VERDICT, task.id, folder.name, graded.reason)
        if not (graded.fault and graded.is_unfinished):
            write_result(place, graded, setup.settings.redactor)
            return None
        if not CONSEQUENCES[graded.fault.party].retried:
            break
    return graded.fault
