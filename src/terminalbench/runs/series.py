"""A series runs several agents or models on the same tasks, one run each, in turn."""

import logging
import os
from collections import Counter
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import replace

from terminalbench.agents.registry import find_harness
from terminalbench.core.errors import UsageError
from terminalbench.models.usage import Meter
from terminalbench.reports.reading import MAX_REPORTS
from terminalbench.runs.config import RunConfig
from terminalbench.runs.executors import open_executor
from terminalbench.runs.plan import folder_label
from terminalbench.runs.run import RunEnding, Watch, begin_run
from terminalbench.runs.setup import set_up_run
from terminalbench.tasks.load import TaskSet

log = logging.getLogger(__name__)


def pair_subjects(harnesses: str, models: str | None) -> list[tuple[str, str | None]]:
    """Each harness with each model. Among several, one that uses no model runs once."""
    is_one_file = os.path.isfile(harnesses.partition(":")[0])
    names = [harnesses] if is_one_file else _listed(harnesses, "HARNESS")
    wanted: Sequence[str | None] = _listed(models, "MODEL") if models else [None]
    modelless = [name for name in names if find_harness(name).model == "none"]
    if modelless == names:
        return [(name, models or None) for name in names]
    return [(name, model) for name in names for model in ([None] if name in modelless else wanted)]


def told_apart(series: Sequence[RunConfig]) -> list[RunConfig]:
    """Runs of one model share a folder, so a chosen id gains the harness's name."""
    sharing = Counter(config.model for config in series)
    adjusted = []
    for config in series:
        harness = find_harness(config.harness)
        if config.run_id and config.model and sharing[config.model] > 1:
            config = replace(config, run_id=f"{config.run_id}-{folder_label(harness.name)}")
        if harness.model == "none" and any(sharing):  # The parameters are for the others.
            config = replace(config, harness_params={})
        adjusted.append(config)
    return adjusted


async def run_series(series: Sequence[RunConfig], tasks: TaskSet, watch: Watch) -> list[RunEnding]:
    """Every run is checked before the first begins. Ctrl-C or the cost limit ends them all."""
    if len(series) > MAX_REPORTS:
        raise UsageError(
            f"That is {len(series)} runs, and at most {MAX_REPORTS} can be compared. "
            "Name fewer agents or models."
        )
    meter = Meter(series[0].max_cost)
    endings: list[RunEnding] = []
    async with AsyncExitStack() as stack:
        setups = [
            await stack.enter_async_context(set_up_run(each, tasks, meter)) for each in series
        ]
        executors = [await stack.enter_async_context(open_executor(setup)) for setup in setups]
        for number, (setup, executor) in enumerate(zip(setups, executors, strict=True), 1):
            if len(series) > 1:
                log.info("Run %d of %d: %s", number, len(series), subject(setup.config))
            endings.append(await begin_run(setup, executor, watch))
            if endings[-1].interrupted or (endings[-1].stopped and meter.exhausted):
                break
    return endings


def subject(config: RunConfig) -> str:
    return " ".join(filter(None, (config.harness, config.model)))


def _listed(given: str, what: str) -> list[str]:
    names = [name.strip() for name in given.split(",")]
    if not all(names) or len(set(names)) < len(names):
        raise UsageError(f"{what} {given!r}: has an empty or repeated name. Give each once.")
    return names
