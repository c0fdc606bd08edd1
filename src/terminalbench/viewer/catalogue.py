"""This keeps the runs that a page shows up to date, and gives the documents that it asks for."""

import hashlib
import json
import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from terminalbench.core.errors import UsageError
from terminalbench.reports.agent.breakdown import cause_of
from terminalbench.runs.reading.attempt_view import attempt_view
from terminalbench.runs.reading.overview import overview
from terminalbench.runs.records import Json
from terminalbench.runs.report import reported_trial, run_breakdown
from terminalbench.runs.rows import Slot
from terminalbench.runs.store import PLAN, RUN_EVENTS, RunStore, runs_below

log = logging.getLogger(__name__)

_MAX_REASON = 200
_NUMBER = re.compile(r"[0-9]{1,9}")


class WatchedRun:
    """This follows one run. Its log says which trials to read again, so a look costs little."""

    def __init__(self, directory: Path) -> None:
        self._events, self._read = directory / RUN_EVENTS, 0
        self._planned = _stamp(directory)
        self._running: set[Slot] = set()
        self._new_events()
        self.store = RunStore.open(directory)
        self._task_ids = {task.id for task in self.store.plan.tasks}
        self._is_live = False
        self._totals: tuple[Json, list[Json]] | None = None

    def catch_up(self) -> None:
        is_live = self.store.is_being_written()
        touched = self._new_events()
        for slot in touched:
            self.store.refresh(slot)
        if touched or is_live != self._is_live:
            self._is_live, self._totals = is_live, None

    def overview(self) -> Json:
        version = f"{self._planned} {self._read} {self._is_live}"
        return self._counted()[0] | {"live": self._is_live, "version": version}

    def grid(self) -> Json:
        planned = self.store.plan.tasks
        tasks = [{"id": t.id, "category": t.category, "cells": self.cells(t.id)} for t in planned]
        return {"tasks": tasks, "failures": self._counted()[1]}

    def cells(self, task_id: str) -> list[Json]:
        """Empty if the run has no such task."""
        attempts = self.store.plan.k if task_id in self._task_ids else 0
        return [self._cell((task_id, number + 1)) for number in range(attempts)]

    def attempt_view(self, slot: Slot) -> Json | None:
        if slot[0] not in self._task_ids:
            return None
        return attempt_view(self.store, slot, is_running=self._is_running(slot))

    def _counted(self) -> tuple[Json, list[Json]]:
        if self._totals is None:
            rewards = run_breakdown(self.store)._asdict()
            failures = [group._asdict() for group in rewards.pop("failures")]
            self._totals = overview(self.store) | rewards, failures
        return self._totals

    def _is_running(self, slot: Slot) -> bool:
        return self._is_live and slot in self._running

    def _cell(self, slot: Slot) -> Json:
        row = self.store.rows.get(slot)
        if self._is_running(slot):
            return {"outcome": "running"}
        if row is None:
            return {"outcome": "interrupted" if slot in self.store.spent_unfinished else "waiting"}
        cause = cause_of(reported_trial(row))
        facts = {
            "outcome": row.outcome,
            "cause": cause and str(cause),
            "fault": row.fault and row.fault.party.value,
            "flags": sorted({flag.kind for flag in row.flags}),
            "why": "; ".join(row.explanations)[:_MAX_REASON],
        }
        return {name: value for name, value in facts.items() if value}

    def _new_events(self) -> set[Slot]:
        touched: set[Slot] = set()
        with suppress(FileNotFoundError), self._events.open("rb") as file:
            file.seek(self._read)
            whole = file.read().rpartition(b"\n")[0]
            self._read += len(whole)
            for line in whole.split(b"\n"):
                with suppress(ValueError, LookupError):  # Cut off, or about the whole run.
                    event = json.loads(line)
                    if event["event"] in ("resumed", "ended"):
                        touched |= self._running
                        self._running = set()
                    touched.add(slot := (event["task"], event["attempt"]))
                    if event["event"] == "started":
                        self._running.add(slot)
                    else:
                        self._running.discard(slot)
        return touched


class Catalogue:
    """This holds every run below the given folders."""

    def __init__(self, paths: Sequence[Path]) -> None:
        """Each is a run, or a folder with runs below it."""
        for path in paths:
            if not path.is_dir():
                raise UsageError(f"{path}: is no folder. Name a run, or a folder that has runs.")
        self._paths = paths
        self._stamps: dict[Path, tuple[int, int]] = {}
        self.runs: dict[str, WatchedRun] = {}
        """By a key that a run keeps when it is moved, and that no later run takes over."""
        self._discover()

    def overviews(self) -> list[Json]:
        """Also brings every run up to date."""
        self._discover()
        for each in self.runs.values():
            each.catch_up()
        return [{"key": key, **each.overview()} for key, each in self.runs.items()]

    def attempts(self, task_id: str) -> dict[str, list[Json]]:
        """By the key of each run that has the task."""
        return {key: cells for key, run in self.runs.items() if (cells := run.cells(task_id))}

    def document(self, *request: str) -> object:
        """None if there is no such thing."""
        match request:
            case ["runs"]:
                return self.overviews()
            case ["attempts", task_id]:
                return self.attempts(task_id)
            case ["grid", key] if key in self.runs:
                return self.runs[key].grid()
            case ["trial", key, task_id, number] if key in self.runs and _NUMBER.fullmatch(number):
                return self.runs[key].attempt_view((task_id, int(number)))
        return None

    def _discover(self) -> None:
        """A removed run goes, and one with a new plan, as under a reused id, is read again."""
        stamps: dict[Path, tuple[int, int]] = {}
        for directory in (found for path in self._paths for found in runs_below(path)):
            with suppress(OSError):
                stamps[directory.resolve()] = _stamp(directory)
        for key, watched in list(self.runs.items()):
            if stamps.get(watched.store.directory) != self._stamps[watched.store.directory]:
                del self.runs[key]
        for directory, stamp in stamps.items():
            if self._stamps.get(directory) == stamp:
                continue
            try:
                watched = WatchedRun(directory)
            except (UsageError, OSError) as error:
                log.warning("%s It is left out.", error)
                continue
            plan = watched.store.plan
            key = f"{directory.name}.{_short(plan.created, plan.agent, plan.model)}"
            # Only a copy of a run has the same.
            self.runs[f"{key}.{_short(directory)}" if key in self.runs else key] = watched
        self._stamps = stamps


def _stamp(directory: Path) -> tuple[int, int]:
    status = (directory / PLAN).stat()
    return status.st_ino, status.st_mtime_ns


def _short(*facts: object) -> str:
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:6]
