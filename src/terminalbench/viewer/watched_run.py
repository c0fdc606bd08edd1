"""This follows one run as it changes, and gives the documents about it."""

import json
import logging
import shlex
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from terminalbench.core.errors import UsageError
from terminalbench.core.json_type import Json
from terminalbench.reports.agent.breakdown import cause_of
from terminalbench.runs.audit.stored import AUDIT, read_audit
from terminalbench.runs.reading.attempt_view import attempt_view
from terminalbench.runs.reading.overview import overview
from terminalbench.runs.report import reported_trial, run_breakdown
from terminalbench.runs.rows import Slot
from terminalbench.runs.series_file import read_series, series_of
from terminalbench.runs.store import PLAN, RUN_EVENTS, RunStore

log = logging.getLogger(__name__)

_MAX_REASON = 200
_FOUND = "model-labelled found"


class _Derived(NamedTuple):
    """This is worked out from all of a run's trials, once after each change."""

    overview: Json
    failures: list[Json]
    audits: dict[Slot, Json]


class WatchedRun:
    """This follows one run. Its log says which trials to read again, so a look costs little."""

    def __init__(self, directory: Path) -> None:
        self._as_named, directory = str(directory), directory.resolve()
        self._events, self._read = directory / RUN_EVENTS, 0
        self._planned = stamp(directory / PLAN)
        self._running: set[Slot] = set()
        self._new_events()
        self.store = RunStore.open(directory)
        self._task_ids = {task.id for task in self.store.plan.tasks}
        self._experiment = _experiment(self.store)
        self._is_live = False
        self._audited = stamp(directory / AUDIT)

    def catch_up(self) -> None:
        state = self.store.is_being_written(), stamp(self.store.directory / AUDIT)
        touched = self._new_events()
        for slot in touched:
            self.store.refresh(slot)
        if touched or state != (self._is_live, self._audited):
            self._is_live, self._audited = state
            vars(self).pop("_derived", None)

    def overview(self) -> Json:
        version = f"{self._planned} {self._audited} {self._read} {self._is_live}"
        return self._derived.overview | {
            "live": self._is_live,
            "version": version,
            "experiment": self._experiment,
        }

    def grid(self) -> Json:
        planned = self.store.plan.tasks
        tasks = [{"id": t.id, "category": t.category, "cells": self.cells(t.id)} for t in planned]
        return {"tasks": tasks, "failures": self._derived.failures}

    def cells(self, task_id: str) -> list[Json]:
        """Return a cell for each attempt at a task, or none if the run has no such task."""
        attempts = self.store.plan.k if task_id in self._task_ids else 0
        return [self._cell((task_id, number + 1)) for number in range(attempts)]

    def attempt_view(self, slot: Slot) -> Json | None:
        if slot[0] not in self._task_ids:
            return None
        view = attempt_view(self.store, slot, is_running=self._is_running(slot))
        if view and self.store.plan.model and view["outcome"] != "running":
            words = ["tbench", "retry", self._as_named, slot[0], "--attempt", str(slot[1])]
            view["retry_command"] = shlex.join(words)
        return view and view | {"audit": self._derived.audits.get(slot)}

    @cached_property
    def _derived(self) -> _Derived:
        rewards = run_breakdown(self.store)._asdict()
        failures = [group._asdict() for group in rewards.pop("failures")]
        facts, passes = overview(self.store) | rewards, []
        try:
            if audit := read_audit(self.store):
                passes = audit["passes"]
                found = sum(_FOUND in _audit_marks(one) for one in passes)
                facts["audit"] = {"counts": audit["counts"], "labelled_found": found}
        except UsageError as error:  # The other runs must still be shown.
            log.warning("%s", error)
        return _Derived(facts, failures, {(one["task_id"], one["attempt"]): one for one in passes})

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
            "audit": (audit := self._derived.audits.get(slot)) and _audit_marks(audit),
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


def _audit_marks(audit: Json) -> list[str]:
    """The choices of the page's filter that it matches."""
    label = (audit["opinion"] or {}).get("label")
    return [audit["status"], *([f"model-labelled {label}"] if label else [])]


def stamp(file: Path) -> tuple[int, int] | None:
    """It changes whenever the file is published again. None if there is no such file."""
    with suppress(OSError):
        status = file.stat()
        return status.st_ino, status.st_mtime_ns
    return None
