"""This makes a whole run from Python, as `tbench eval` does."""

import asyncio
import json
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict, get_type_hints

from terminalbench.core.errors import UsageError, suggest
from terminalbench.runs.config import SETTINGS, RunConfig, make_config
from terminalbench.runs.launch import run_series
from terminalbench.runs.loading import load_tasks
from terminalbench.runs.plan import file_name
from terminalbench.runs.rows import Row, Slot
from terminalbench.runs.run import RunEnding
from terminalbench.runs.series import PlannedRun
from terminalbench.trial.outcome import flag_kinds

_FOR_THE_COMMAND = ("progress", "fail_under")

if TYPE_CHECKING:
    EvalOptions = dict[str, Any]
else:
    _TYPES = dict.fromkeys(SETTINGS, Any) | get_type_hints(RunConfig)
    EvalOptions = TypedDict(
        "EvalOptions",
        {name: _TYPES[name] for name in SETTINGS if name not in _FOR_THE_COMMAND},
        total=False,
    )
    """These are the flags of `tbench eval`, under the names that its config file gives them."""


@dataclass(frozen=True)
class TrialResult:
    """This is the public view of one attempt's record."""

    task_id: str
    attempt: int
    reward: float | None
    correct: bool | None
    """None when it has no verdict."""
    stop_reason: str
    fault: str | None
    """The party that failed."""
    reason: str | None
    flags: tuple[str, ...]
    raw_reward: float | None = None
    """What the tests gave, before any evidence that they were swayed."""


@dataclass(frozen=True)
class RunResult:
    """This gives a run's folder, its score and its attempts."""

    run_dir: Path
    total: int
    evaluated: int
    errors: int
    accuracy: float | None
    accuracy_all: float
    stopped: str | None
    """Why the run ended early, if it did."""
    trials: tuple[TrialResult, ...] = field(repr=False)

    def details(self, task_id: str) -> dict[str, Any]:
        """The task's details file: each attempt with its trajectory and its tests' output."""
        path = self.run_dir / "details" / f"{file_name(task_id)}.json"
        return dict(json.loads(path.read_bytes()))


async def evaluate_async(
    tasks: str | os.PathLike[str],
    harness: str | type = "oracle",
    model: str | None = None,
    **options: Any,
) -> RunResult:
    """If cancelled, it leaves nothing running, and a run that `tbench resume` can finish."""
    chosen = make_config(os.fspath(tasks), harness_name(harness), model, [checked_options(options)])
    loaded = await asyncio.to_thread(load_tasks, chosen)
    [ending] = await run_series([PlannedRun(chosen, loaded)], lambda _: nullcontext(_Unwatched()))
    if ending.interrupted:
        raise asyncio.CancelledError
    return _result(ending)


def evaluate(
    tasks: str | os.PathLike[str],
    harness: str | type = "oracle",
    model: str | None = None,
    **options: Any,
) -> RunResult:
    """Blocks until the run ends. It works where an event loop is running, as in a notebook."""
    with ThreadPoolExecutor(1, "terminalbench") as thread:
        runner = asyncio.Runner()
        loop = thread.submit(runner.get_loop).result()
        task = loop.create_task(evaluate_async(tasks, harness, model, **options))
        try:
            return thread.submit(loop.run_until_complete, task).result()
        except KeyboardInterrupt:
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(task.cancel)
            raise
        finally:
            thread.submit(runner.close)


def harness_name(harness: str | type) -> str:
    if isinstance(harness, str):
        return harness
    from terminalbench.agents.python.configure import register

    if not isinstance(harness, type):
        raise UsageError(f"Give the agent's class, {type(harness).__name__}, not an instance.")
    return register(harness)


class _Unwatched:
    """This watcher shows no progress."""

    def started(self, slot: Slot) -> None:
        pass

    def finished(self, row: Row) -> None:
        pass


def checked_options(given: Mapping[str, object]) -> dict[str, Any]:
    settings, known = {}, EvalOptions.__annotations__
    for name, value in given.items():
        if name not in known:
            raise UsageError(f"There is no option {name!r}.{suggest(name, known)}")
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if value is not None:
            plain = dict(value) if isinstance(value, Mapping) else value
            settings[name] = SETTINGS[name].checked(plain, name)
    return settings


def _result(ending: RunEnding) -> RunResult:
    store, rows, tally = ending.store, ending.store.rows.values(), ending.store.count()
    counts = (tally.total, tally.evaluated, tally.errors, tally.accuracy, tally.accuracy_all)
    return RunResult(store.directory.absolute(), *counts, ending.stopped, tuple(map(_trial, rows)))


def _trial(row: Row) -> TrialResult:
    party = row.fault.party.value if row.fault else None
    flags = flag_kinds(row.flags)
    verdict = (row.reward, row.correct, row.stop_reason.value, party, row.reason)
    return TrialResult(row.task_id, row.attempt, *verdict, flags, row.raw_reward)
