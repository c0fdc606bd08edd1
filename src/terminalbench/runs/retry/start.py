"""This checks that a stored attempt can be replayed, and starts the run that retries it."""

import glob
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from terminalbench.agents.replay.replayer import ADVICE
from terminalbench.agents.replay.stored import StoredAttempt
from terminalbench.core.errors import UsageError
from terminalbench.core.settings import Effect
from terminalbench.runs.config import NO_KEY, SETTINGS, RunConfig
from terminalbench.runs.executors import LocalExecutor
from terminalbench.runs.plan import Plan
from terminalbench.runs.records import last_finished
from terminalbench.runs.retry.executor import doubts, keep_stored_attempt, read_attempt
from terminalbench.runs.rows import Slot
from terminalbench.runs.run import (
    Run,
    RunEnding,
    Watch,
    execute,
    parent_folder,
    plan_run,
    refuse_changed_setup,
)
from terminalbench.runs.setup import RunSetup, set_up_run
from terminalbench.runs.store import RunStore
from terminalbench.tasks.load import TaskSet

log = logging.getLogger(__name__)

_FOLDER = "retries"
_OF_THE_MODEL = ("model", "model_base_url", "model_api_protocol")
_TURN_LIMITS = ("max_episodes", "max_iterations")
"""The other names that harnesses take for `max_turns`."""


@dataclass(frozen=True)
class StartingPoint:
    """This is the turn that a retry goes on from."""

    run: RunStore
    slot: Slot
    turn: int
    allows_differences: bool
    folder: Path
    """That of the try which `tbench show` shows."""


def find_starting_point(
    run: RunStore, slot: Slot, turn: int, *, allows_differences: bool
) -> StartingPoint:
    """Raises `UsageError` for whatever the stored files show cannot be replayed."""
    name = f"Attempt {slot[1]} at {slot[0]}"
    if not run.plan.model:
        raise UsageError(
            f"{run.directory}: {run.plan.agent['name']} ran with no model, so there is no turn "
            "for one to go on from. To run it again, use `tbench eval`."
        )
    if not (tries := run.tries(slot)):
        raise UsageError(f"{name} has not begun. Run it with `tbench resume {run.directory}`.")
    folder = (last_finished(tries) or tries[-1]).folder
    stored = read_attempt(folder, run.plan)
    if not stored.turns:
        raise UsageError(f"{name} has no turn: no model answered it. Use `tbench eval`.")
    if not 0 <= turn <= len(stored.turns):
        raise UsageError(f"--turn {turn}: must be from 0 to {len(stored.turns)} in this attempt.")
    if first := next(_obstacles(stored, turn), None):
        number, obstacle = first
        raise UsageError(f"{name} cannot be replayed: {obstacle} Use --turn {number - 1}.")
    if not allows_differences and (doubt := next(doubts(stored, turn), None)):
        raise UsageError(f"{name} cannot be replayed exactly. {doubt} {ADVICE}")
    return StartingPoint(run, slot, turn, allows_differences, folder)


def retry_config(
    start: StartingPoint, given: Mapping[str, Any], model: str | None, tasks: str | None
) -> RunConfig:
    """The stored run's settings, less those that were about its other tasks or its own model."""
    plan, options = start.run.plan, start.run.plan.options
    dropped = {name for name, one in SETTINGS.items() if one.effect is Effect.SELECTION}
    dropped |= {"k", "run_id", "executor", "fail_under"}
    dropped |= {"from_runs", "from_any_address", "from_same_tests"}
    is_another = model not in (None, options["model"])
    if is_another:
        dropped.add("model_params")
        if options["model_params"] and "model_params" not in given:
            log.info("%s does not get the --model-params of %s.", model, options["model"])
    if "model_base_url" in given or (is_another and not options["model_base_url"]):
        dropped.add("model_api_protocol")
        if options["model_api_key"] != NO_KEY:  # One server's key must not go to another.
            dropped.add("model_api_key")
    kept = {name: value for name, value in options.items() if name not in dropped}
    if "max_turns" in given:
        own = kept["harness_params"].items()
        kept["harness_params"] = {name: value for name, value in own if name not in _TURN_LIMITS}
    plan = replace(plan, options=kept | {"model": model or options["model"]})
    return plan.config_with({**given, "sample_ids": (glob.escape(start.slot[0]),)}, tasks)


async def retry(
    start: StartingPoint, config: RunConfig, tasks: TaskSet, watch: Watch, output: Path | None
) -> RunEnding:
    source = start.run
    is_same = all(getattr(config, name) == source.plan.options[name] for name in _OF_THE_MODEL)
    earlier = source.plan.model if is_same else None
    hidden = replace(config, results_dir=str(output)) if output else config  # From the sandboxes.
    async with set_up_run(hidden, tasks, run=source.directory, earlier=earlier) as setup:
        plan = _plan(start, replace(setup, config=config))
        await refuse_changed_setup(setup, source)
        await setup.prepare()
        parent, name = parent_folder(setup) / _FOLDER, config.run_id
        if output:
            parent, name = output.parent, output.name
        fill = partial(keep_stored_attempt, start.folder)
        redactor, flag = (
            setup.settings.redactor.keys_only,
            "--output" if output else "--results-dir",
        )
        with RunStore.create(parent, name, plan, redactor, fill, flag) as store:
            [ending] = await execute([Run(setup, LocalExecutor(setup), store)], watch)
            return ending


def _plan(start: StartingPoint, setup: RunSetup) -> Plan:
    source, plan, (task_id, attempt) = start.run.plan, plan_run(setup), start.slot
    assert source.model
    [now], [was] = plan.tasks, [task for task in source.tasks if task.id == task_id]
    if now.setup_digest != was.setup_digest or was.agent_digest not in (None, now.agent_digest):
        what = "instruction or environment"
        what = what if now.setup_digest != was.setup_digest else "limits, network or variables"
        raise UsageError(
            f"{task_id} has changed in its {what}, so the stored turns were for another task. "
            "Undo that, or name a copy of the earlier task with --tasks."
        )
    if now.digest != was.digest:
        log.info("%s has been edited since. The retry is graded by its new tests.", task_id)
    retried = {
        "run": str(start.run.directory.resolve()),
        "task": task_id,
        "attempt": attempt,
        "turn": start.turn,
        "model": source.model["name"],
        "allow_differences": start.allows_differences,
    }
    return replace(plan, retry=retried)


def _obstacles(stored: StoredAttempt, last: int) -> Iterator[tuple[int, str]]:
    for number, turn in enumerate(stored.turns[:last], 1):
        if turn.summary and turn.summary.messages is None:
            yield number, f"the summary before turn {number} was not stored whole."
        if number == last and turn.extra.get("cut_off"):
            yield number, f"the reply of turn {number} was cut off, and nothing of it was run."
