"""This checks the runs of a series, gives each its folder, and then carries them out together."""

import json
import logging
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

from terminalbench.core.errors import UsageError
from terminalbench.core.settings import Effect, settings_of
from terminalbench.models.usage import Meter
from terminalbench.reports.decision import some
from terminalbench.runs.config import RunConfig
from terminalbench.runs.executors import open_executor
from terminalbench.runs.image_pins import ImagePins
from terminalbench.runs.plan import Plan, refuse_changed_tasks, stored_config
from terminalbench.runs.run import (
    Run,
    RunEnding,
    Watch,
    execute,
    parent_folder,
    plan_run,
    refuse_changed_setup,
    take_up,
)
from terminalbench.runs.series import PlannedRun
from terminalbench.runs.series_file import read_series, series_of, write_series
from terminalbench.runs.setup import RunSetup, set_up_run
from terminalbench.runs.sources import SourceRun, find_sources, match_sources
from terminalbench.runs.store import PLAN, RunStore, refuse_taken
from terminalbench.runs.takeover import Takeover, choose_takeover

log = logging.getLogger(__name__)

_FREE = [
    *("results_dir", "from_runs", "from_any_address", "from_same_tests"),
    *(n for n, one in settings_of(RunConfig).items() if one.effect is Effect.NONE),
]
"""The settings in which an experiment may differ from the runs that it goes on with."""


@dataclass(frozen=True)
class CheckedRun:
    """This is a run against which nothing speaks. Nothing has been written for it yet."""

    setup: RunSetup
    plan: Plan
    takeover: Takeover
    earlier: RunStore | None
    """The run that it goes on with."""
    sources: Sequence[SourceRun]
    """All that `--from` names."""


@asynccontextmanager
async def checked_series(
    series: Sequence[PlannedRun], *, goes_on: bool = False, is_dry: bool = False
) -> AsyncIterator[list[CheckedRun]]:
    """With `goes_on`, runs that already have their names are taken up, as a job's are in Harbor."""
    sources = find_sources(series[0].config.from_runs)
    meter = Meter(series[0].config.max_cost)
    async with AsyncExitStack() as stack:
        setups = [
            await stack.enter_async_context(set_up_run(run.config, run.tasks, meter))
            for run in series
        ]
        setups = _sharing_cpus(setups)
        folders = [_earlier_folder(setup) if goes_on else None for setup in setups]
        plans = [*map(plan_run, setups)]
        takeovers = []
        for setup, plan, folder, own in zip(
            setups, plans, folders, match_sources(sources, plans), strict=True
        ):
            if not folder and not is_dry and setup.config.run_id:
                refuse_taken(parent_folder(setup) / setup.config.run_id)
            own = [] if folder else own
            takeovers.append(await choose_takeover(setup, plan, own, is_dry=is_dry))
        # Only now, since one of them may have been a source of another.
        earlier = [
            stack.enter_context(RunStore.open(folder, to_write=not is_dry)) if folder else None
            for folder in folders
        ]
        for setup, store in zip(setups, earlier, strict=True):
            if store:
                await _refuse_changes(setup, store)
                meter.spent += store.estimated_cost()
        parts = zip(setups, plans, takeovers, earlier, strict=True)
        yield [CheckedRun(*one, sources) for one in parts]


async def run_series(
    series: Sequence[PlannedRun], watch: Watch, *, goes_on: bool = False
) -> list[RunEnding]:
    """Every run is checked before the first begins. Ctrl-C or the cost limit ends them all."""
    async with checked_series(series, goes_on=goes_on) as checked, AsyncExitStack() as stack:
        executors = [await stack.enter_async_context(open_executor(one.setup)) for one in checked]
        stores = [stack.enter_context(_store(one)) for one in checked]
        if len(stores) > 1:
            results = Path(series[0].config.results_dir).expanduser()
            write_series(stores, results, series[0].name or stores[0].run_id)
        for one, store in zip(checked, stores, strict=True):
            await _note_takeover(one, store)
        runs = zip((one.setup for one in checked), executors, stores, strict=True)
        return await execute([Run(*one) for one in runs], watch)


async def resume_series(
    stores: Sequence[RunStore], series: Sequence[PlannedRun], watch: Watch
) -> list[RunEnding]:
    """The limit is that of the whole series, also where only some of its runs are resumed."""
    meter = Meter(max(run.config.max_cost or 0 for run in series) or None)
    if meter.limit:
        meter.spent = sum(store.estimated_cost() for store in (*stores, *_others(stores)))
    async with AsyncExitStack() as stack:
        setups = []
        for store, run in zip(stores, series, strict=True):
            refuse_changed_tasks(store.plan, run.tasks.tasks, store.directory)
            setting_up = set_up_run(run.config, run.tasks, meter, store.directory, store.plan.model)
            setups.append(await stack.enter_async_context(setting_up))
            await refuse_changed_setup(setups[-1], store)
        setups = _sharing_cpus(setups)
        executors = [await stack.enter_async_context(open_executor(setup)) for setup in setups]
        runs = [Run(*one) for one in zip(setups, executors, stores, strict=True)]
        for run_again in runs:
            take_up(run_again.setup, run_again.store)
        return await execute(runs, watch)


def _sharing_cpus(setups: Sequence[RunSetup]) -> list[RunSetup]:
    """The tests of all runs wait in one queue."""
    queue = setups[0].settings.cpu_queue
    return [replace(one, settings=replace(one.settings, cpu_queue=queue)) for one in setups]


def _others(stores: Sequence[RunStore]) -> list[RunStore]:
    if not (path := series_of(stores[0])):
        if stores[0].plan.series:
            log.warning("The experiment's other runs are not found, so their cost is not counted.")
        return []
    own = {store.directory.resolve() for store in stores}
    others = (run for run in read_series(path) if run.resolve() not in own)
    return [RunStore.open(run) for run in others if (run / PLAN).is_file()]


def _store(run: CheckedRun) -> RunStore:
    setup = run.setup
    if run.earlier:
        log.info("Going on with %s, which keeps its verdicts.", run.earlier.directory)
        take_up(setup, run.earlier)
        return run.earlier
    fill = partial(run.takeover.copy_into, run.plan) if run.takeover.offers else None
    redactor = setup.settings.redactor.keys_only
    return RunStore.create(parent_folder(setup), setup.config.run_id, run.plan, redactor, fill)


async def _note_takeover(run: CheckedRun, store: RunStore) -> None:
    if run.earlier or not run.setup.config.from_runs:
        return
    pins, counts = ImagePins(run.setup, store), Counter[str]()
    for task in run.setup.tasks.tasks:
        if taken := run.takeover.count(task.id):
            counts += taken
            await pins.change_in(task)
    store.log("taken-over", **counts)
    numbers = (counts["take_over"], counts["regrade"] + counts["no_verdict"], counts["replay"])
    said = "%s: %d taken over, %d to regrade, %d to replay, %d to run."
    log.info(said, store.directory, *numbers, store.total - counts.total())
    by_cause = defaultdict(list)
    for name, cause in sorted(run.takeover.refusals.items()):
        by_cause[cause].append(name)
    for cause, names in by_cause.items():
        log.info("Run again: %s, since %s.", some(names), cause)


def _earlier_folder(setup: RunSetup) -> Path | None:
    folder = parent_folder(setup) / (setup.config.run_id or "")
    return folder if setup.config.run_id and (folder / PLAN).is_file() else None


async def _refuse_changes(setup: RunSetup, store: RunStore) -> None:
    config, tasks = setup.config, setup.tasks.tasks
    forms = (asdict(store.plan.config), stored_config(config.without_secrets(), setup.tasks))
    was, now = (json.loads(setup.settings.redactor.keys_only.json(form)) for form in forms)
    changed = [name for name in now if name not in _FREE and was[name] != now[name]]
    if [task.id for task in store.plan.tasks] != [task.id for task in tasks]:
        changed.append("the list of tasks")
    if changed:
        raise UsageError(
            f"{store.directory}: exists, and differs from this job in {', '.join(changed)}. "
            f"Choose another --run-id, and add `--from {series_of(store) or store.directory}` "
            "to keep what still holds."
        )
    refuse_changed_tasks(store.plan, tasks, store.directory)
    await refuse_changed_setup(setup, store)
