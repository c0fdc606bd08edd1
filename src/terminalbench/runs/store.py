"""A run's folder holds all of it, and can be moved. Only the plan leads to paths outside it.

    run.json                                the plan
    images.json                             the version of each image that it has used
    events.jsonl                            what happened, in order
    trials/<task>/attempt-<n>/try-<n>/      one try; finished once it has a result.json
    awaiting/<task>/attempt-<n>/            taken over, and yet to be regraded
    details/<task>.json, summary.md, report.json    derived from the tries

Whether a trial is finished is read from its tries alone, so no second record can disagree.
"""

import fcntl
import json
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from datetime import datetime
from itertools import chain, count
from pathlib import Path
from typing import Any, Self

from terminalbench.core.aio import try_lock
from terminalbench.core.errors import UsageError
from terminalbench.core.publish import publish
from terminalbench.core.redaction import Redactor
from terminalbench.reports.agent.figures import Counts
from terminalbench.runs.plan import Plan, PlannedTask, file_name
from terminalbench.runs.records import (
    Origin,
    Try,
    add_costs,
    last_finished,
    next_numbered,
    numbered,
    read_json,
)
from terminalbench.runs.rows import Row, Rows, Slot
from terminalbench.trial.log import EventLog

PLAN = "run.json"
RUN_EVENTS = "events.jsonl"
TRIALS = "trials"
AWAITING = "awaiting"
FORMAT = "terminalbench.run.v1"

_LOCK = ".lock"
_DRAFT = ".draft"
_MAX_DEPTH = 4


class RunStore:
    """This reads and writes the folder of one run."""

    def __init__(self, directory: Path, plan: Plan) -> None:
        self.directory, self.plan = directory, plan
        self.rows = Rows(plan)
        """The attempts whose last try ended."""
        self.spent_unfinished: dict[Slot, float | None] = {}
        self.redactor = Redactor()
        self._lock: int | None = None

    @classmethod
    def create(
        cls,
        parent: Path,
        run_id: str | None,
        plan: Plan,
        redactor: Redactor,
        fill: Callable[[Path], None] | None = None,
        flag: str = "--results-dir",
    ) -> Self:
        """`fill` writes into a folder what the run starts with. It gets all of that, or no plan.

        `flag` is the one by which the user chose the place.
        """
        try:
            store = cls(_claim(parent, run_id), plan)
        except OSError as error:
            cause = "Not a directory" if isinstance(error, FileExistsError) else error.strerror
            raise UsageError(f"{parent}: {cause}. Choose another {flag}.") from None
        store.redactor = redactor
        store._hold()
        try:
            if fill:
                store._fill(fill)
            store.save_plan(plan)
        except BaseException:
            store.close()
            shutil.rmtree(store.directory, ignore_errors=True)
            raise
        return store

    @classmethod
    def open(cls, directory: Path, *, to_write: bool = False) -> Self:
        plan = read_plan(directory)
        with _told_as_damage(directory):
            store = cls(directory, plan)
            if to_write:
                store._hold()
            for slot in store.slots():
                store.refresh(slot)
        return store

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    @property
    def run_id(self) -> str:
        """This is the name of the run's own folder, also if it was given by a link or as `..`."""
        return self.directory.resolve().name

    @property
    def total(self) -> int:
        return len(self.plan.tasks) * self.plan.k

    def count(self) -> Counts:
        return Counts.of(((row.correct, row.raw_reward) for row in self.rows.values()), self.total)

    @property
    def spent(self) -> float | None:
        """This is the cost of every try, in dollars, or None if it is unknown."""
        finished = (row.spent for row in self.rows.values())
        return add_costs(chain(finished, self.spent_unfinished.values()))

    def estimated_cost(self) -> float:
        """Estimate the cost of the run's own tries, also where `spent` is unknown.

        The run's cost limit goes by this.
        """
        tries = (one for slot in self.slots() for one in self.tries(slot))
        return sum(one.estimated_cost for one in tries if not one.origin)

    def is_being_written(self) -> bool:
        try:
            with (self.directory / _LOCK).open("rb") as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def slots(self) -> Iterator[Slot]:
        """Every task's first attempt comes first, so that a partial run is a fair sample."""
        return ((task.id, n) for n in range(1, self.plan.k + 1) for task in self.plan.tasks)

    def save_plan(self, plan: Plan) -> None:
        self.plan = plan
        publish(self.directory / PLAN, self.redactor.json({"format": FORMAT, **asdict(plan)}, 2))

    def log(self, event: str, **fields: object) -> None:
        EventLog(self.directory / RUN_EVENTS, self.redactor).append(event, **fields)

    def details_path(self, task_id: str) -> Path:
        return self.directory / "details" / f"{file_name(task_id)}.json"

    def tries(self, slot: Slot) -> list[Try]:
        return [Try.read(folder) for folder in numbered(self._folder(slot), "try")]

    def begin(self, slot: Slot) -> Path:
        """A new try's folder."""
        # So that a details file which exists is never out of date.
        self.details_path(slot[0]).unlink(missing_ok=True)
        folder = next_numbered(self._folder(slot), "try")
        folder.mkdir(parents=True)
        self.log("started", task=slot[0], attempt=slot[1], folder=folder.name)
        return folder

    def copy_attempt(self, slot: Slot, target: Path) -> list[Try]:
        """Copy an attempt for another run, with every try that it has had."""
        origin = Origin(str(self.directory.resolve()), self.plan.uid, slot[1])
        return [one.copy_to(target / one.folder.name, origin) for one in self.tries(slot)]

    def awaiting(self, task_id: str) -> list[Path]:
        """List a task's attempts that were taken over, and are yet to be regraded."""
        return numbered(self.directory / AWAITING / file_name(task_id), "attempt")

    def admit(self, slot: Slot, folder: Path) -> None:
        """Make `folder` the attempt, now that it has been regraded."""
        self.details_path(slot[0]).unlink(missing_ok=True)
        self._folder(slot).parent.mkdir(parents=True, exist_ok=True)
        folder.rename(self._folder(slot))
        if row := self.refresh(slot):
            self.log("regraded", task=slot[0], attempt=slot[1], reward=row.reward)

    def refresh(self, slot: Slot) -> Row | None:
        tries = self.tries(slot)
        spent = add_costs(one.spent for one in tries)
        self.spent_unfinished.pop(slot, None)
        last = last_finished(tries)
        if (record := last.record if last else None) is None:
            if tries:
                self.spent_unfinished[slot] = spent
            return None
        earlier = (one.record for one in tries if one is not last)
        tests = (test for step in record.steps for test in step.verdict.tests.items())
        row = Row(
            **vars(replace(record, steps=(), changes=None)),
            task_id=slot[0],
            attempt=slot[1],
            spent=spent,
            discarded=tuple(one.fault for one in earlier if one and one.fault),
            failed_test=next((name for name, outcome in tests if outcome == "failed"), None),
            origin=last.origin if last else None,
        )
        self.rows.put(row)
        return row

    def _folder(self, slot: Slot) -> Path:
        return self.directory / TRIALS / attempt_path(slot)

    def _fill(self, fill: Callable[[Path], None]) -> None:
        shutil.rmtree(draft := self.directory / _DRAFT, ignore_errors=True)  # A killed one's.
        draft.mkdir()
        fill(draft)
        for entry in [*draft.iterdir()]:
            entry.rename(self.directory / entry.name)
        draft.rmdir()
        for slot in self.slots():
            self.refresh(slot)

    def _hold(self) -> None:
        self._lock = try_lock(self.directory / _LOCK)
        if self._lock is None:  # A viewer takes it for an instant, to see whether we have.
            time.sleep(0.1)
            self._lock = try_lock(self.directory / _LOCK)
        if self._lock is None:
            raise UsageError(
                f"{self.directory}: another tbench is running it. Wait, or stop that one."
            )


def read_plan(directory: Path) -> Plan:
    document = read_json(directory / PLAN, FORMAT)
    if document is None:
        others = (run for run in runs_below(directory) if run != directory)
        below = sorted(others, key=lambda run: (run / PLAN).stat().st_mtime)
        hint = f"Did you mean {below[-1]}?" if below else "Name the folder that has summary.md."
        raise UsageError(f"{directory}: is not a run, since it has no whole {PLAN}. {hint}")
    with _told_as_damage(directory):
        return _plan(document)


def as_read_back(plan: Plan, redactor: Redactor) -> Plan:
    """Return a plan as it will be read back, so that it can be compared with a stored one."""
    return _plan(json.loads(redactor.json(asdict(plan))))


def attempt_path(slot: Slot) -> Path:
    return Path(file_name(slot[0]), f"attempt-{slot[1]}")


def is_vacant(directory: Path) -> bool:
    """A run that was killed before it had a plan has nothing to lose."""
    if not directory.is_dir():
        return not os.path.lexists(directory)
    return all(name == _LOCK or name.endswith(_DRAFT) for name in os.listdir(directory))


def refuse_taken(directory: Path) -> None:
    if not is_vacant(directory):
        raise UsageError(
            f"{directory}: exists. Go on with `tbench resume {directory}`, "
            "or choose another --run-id."
        )


def runs_below(folder: Path, depth: int = _MAX_DEPTH) -> Iterator[Path]:
    """`folder` itself, if it is a run."""
    if os.path.isfile(folder / PLAN):
        yield folder
    elif depth:
        with suppress(OSError):
            for below in sorted(folder.iterdir()):
                if below.is_dir() and not below.name.startswith("."):
                    yield from runs_below(below, depth - 1)


def _plan(document: dict[str, Any]) -> Plan:
    document.pop("format", None)
    tasks = tuple(PlannedTask(**task) for task in document.pop("tasks"))
    return Plan(**document, tasks=tasks)


@contextmanager
def _told_as_damage(directory: Path) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, ValueError) as error:
        raise UsageError(
            f"{directory}: a file of the run was edited or damaged ({error!r})."
        ) from None


def _claim(parent: Path, run_id: str | None) -> Path:
    parent.mkdir(parents=True, exist_ok=True)
    stamp = datetime.now().strftime("%Y%m%d_%H%M%S")
    for number in count(1):
        directory = parent / (run_id or (stamp if number == 1 else f"{stamp}_{number}"))
        try:
            directory.mkdir()
            break
        except FileExistsError:
            if run_id:
                refuse_taken(directory)
                break
    return directory
