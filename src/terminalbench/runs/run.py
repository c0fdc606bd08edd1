"""This plans a run or takes one up again, and carries runs out."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, AsyncExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from terminalbench import __version__
from terminalbench.core.errors import Fault, Party, UsageError
from terminalbench.runs.agent_inputs import refuse_changed_inputs
from terminalbench.runs.details import write_details
from terminalbench.runs.executors import Executor
from terminalbench.runs.image_pins import ImagePins
from terminalbench.runs.interleave import Participant, interleave
from terminalbench.runs.plan import Plan, folder_label, make_plan, stored_config
from terminalbench.runs.report import write_report
from terminalbench.runs.run_controls import subject_of
from terminalbench.runs.scheduler import Scheduler, Watcher
from terminalbench.runs.setup import RunSetup
from terminalbench.runs.store import AWAITING, RunStore, as_read_back

log = logging.getLogger(__name__)

Watch = Callable[[int], AbstractContextManager[Watcher]]
"""Given the number of trials to run."""


@dataclass(frozen=True, eq=False)
class Run:
    """This is a run that is ready for its trials."""

    setup: RunSetup
    executor: Executor
    store: RunStore


@dataclass(frozen=True)
class RunEnding:
    """This says how a run ended, and where it is stored."""

    store: RunStore
    stopped: str | None = None
    """Why it ended early, unless it was interrupted."""
    interrupted: bool = False


def parent_folder(setup: RunSetup) -> Path:
    names = (setup.tasks.name, setup.config.model or setup.agent.name)
    return Path(setup.config.results_dir, *map(folder_label, names)).expanduser()


def plan_run(setup: RunSetup) -> Plan:
    config, tasks = setup.config, setup.tasks
    agent = {"name": setup.agent.name, "version": setup.agent.version}
    digest = {"prompt_digest": setup.configured.prompt_digest}
    digest |= {"code_digest": code} if (code := setup.configured.code_digest) else {}
    inputs = {"inputs": record} if (record := setup.settings.inputs.record) else {}
    model = setup.model.settings.model_dump(mode="json") if setup.model else None
    redactor = setup.settings.redactor
    plan = make_plan(config.without_secrets(), tasks, agent | digest | inputs, model, redactor)
    return as_read_back(plan, redactor.keys_only)


async def refuse_changed_setup(setup: RunSetup, store: RunStore) -> None:
    _refuse_changed_agent(store.plan, setup)
    refuse_changed_inputs(store.plan.agent.get("inputs", {}), setup.settings.inputs)
    await ImagePins(setup, store).refuse_changes()


def take_up(setup: RunSetup, store: RunStore) -> None:
    store.redactor = setup.settings.redactor.keys_only
    options = stored_config(setup.config.without_secrets(), setup.tasks)
    store.save_plan(replace(store.plan, options=options))
    store.log("resumed")


async def execute(runs: Sequence[Run], watch: Watch) -> list[RunEnding]:
    """Several runs are interleaved. However they end, each has its outputs written."""
    for explanation in dict.fromkeys(run.setup.explanation for run in runs):
        log.info("Sandbox: %s", explanation)
    interrupted = False
    blocked: dict[Run, str] = {}
    schedulers: dict[Run, Scheduler] = {}
    try:
        for run in runs:
            if reason := await _regrade_awaiting(run):
                blocked[run] = reason
            else:
                schedulers[run] = Scheduler(run.setup, run.executor, run.store)
        with watch(sum(one.pending for one in schedulers.values())) as watcher:
            async with AsyncExitStack() as builds:
                for scheduler in schedulers.values():
                    await builds.enter_async_context(scheduler.building())
                if len(runs) > 1:
                    await interleave(_participants(runs, schedulers), watcher)
                elif schedulers:
                    await schedulers[runs[0]].run(watcher)
    except asyncio.CancelledError:
        interrupted = True
        if task := asyncio.current_task():
            task.uncancel()
    stopped = {run: one.stopped for run, one in schedulers.items()} | blocked
    return [_end(run.store, stopped.get(run), interrupted) for run in runs]


def run_labels(stores: Sequence[RunStore]) -> list[str]:
    """They name each run's agent and model, and whatever else it takes to tell them apart."""
    plans = [store.plan for store in stores]
    labels = [" ".join(filter(None, subject_of(plan))) for plan in plans]
    datasets = [plan.dataset["name"] for plan in plans]
    if len(set(datasets)) > 1:
        labels = [f"{label} on {name}" for label, name in zip(labels, datasets, strict=True)]
    return [
        f"{label} ({store.run_id})" if labels.count(label) > 1 else label
        for label, store in zip(labels, stores, strict=True)
    ]


def write_outputs(store: RunStore) -> None:
    for task in store.plan.tasks:
        if not store.details_path(task.id).exists():
            write_details(store, task)
    write_report(store)


async def _regrade_awaiting(run: Run) -> str | None:
    if not (run.store.directory / AWAITING).is_dir():
        return None
    from terminalbench.runs.regrade.awaiting import regrade_awaiting

    return await regrade_awaiting(run.setup, run.store)


def _refuse_changed_agent(plan: Plan, setup: RunSetup) -> None:
    name, was, now = setup.agent.name, plan.agent["version"], setup.agent.version
    if setup.configured.prompt_digest != plan.agent["prompt_digest"]:
        raise UsageError(
            f"The prompt or definition of {name} has changed since the run began, so the scores "
            f"would not mix. Restore it, or use terminalbench {plan.version}."
        )
    # The agents that bear our own version are told apart by their prompts.
    if was != now and (was, now) != (plan.version, __version__):
        raise UsageError(
            f"The run began with version {was} of {name}, and this is {now}, so the scores would "
            f"not mix. Go on with {was}, or start a new run."
        )


def _participants(runs: Sequence[Run], schedulers: dict[Run, Scheduler]) -> list[Participant]:
    return [
        Participant(schedulers[run], label, run.store.total, run.executor.concurrency)
        for run, label in zip(runs, run_labels([run.store for run in runs]), strict=True)
        if run in schedulers and schedulers[run].pending
    ]


def _end(store: RunStore, stopped: str | None, interrupted: bool) -> RunEnding:
    try:
        write_outputs(store)
        store.log("ended", interrupted=interrupted, stopped=stopped)
    except OSError as error:
        stopped = Fault.from_os_error(Party.HARNESS, "The results cannot be written", error).message
    return RunEnding(store, stopped, interrupted)
