"""This follows one run as it changes, and gives the documents about it."""

import json
from contextlib import suppress
from pathlib import Path

from terminalbench.reports.agent.breakdown import cause_of
from terminalbench.runs.reading.attempt_view import attempt_view
from terminalbench.runs.reading.overview import overview
from terminalbench.runs.records import Json
from terminalbench.runs.report import reported_trial, run_breakdown
from terminalbench.runs.rows import Slot
from terminalbench.runs.series_file import read_series, series_of
from terminalbench.runs.store import PLAN, RUN_EVENTS, RunStore

_MAX_REASON = 200


class WatchedRun:
    """This follows one run. Its log says which trials to read again, so a look costs little."""

    def __init__(self, directory: Path) -> None:
        self._events, self._read = directory / RUN_EVENTS, 0
        self._planned = stamp(directory / PLAN)
        self._running: set[Slot] = set()
        self._new_events()
        self.store = RunStore.open(directory)
        self._task_ids = {task.id for task in self.store.plan.tasks}
        self._experiment = _experiment(self.store)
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
        return self._counted()[0] | {
            "live": self._is_live,
            "version": version,
            "experiment": self._experiment,
        }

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


def _experiment(store: RunStore) -> Json | None:
    if (path := series_of(store)) is None:
        return None
    return {"key": str(hash(path.resolve())), "name": path.stem, "runs": len(read_series(path))}


def stamp(file: Path) -> tuple[int, int] | None:
    """It changes whenever the file is published again. None if there is no such file."""
    with suppress(OSError):
        status = file.stat()
        return status.st_ino, status.st_mtime_ns
    return None
