"""This keeps the runs that a page shows up to date, and gives the documents that it asks for."""

import json
import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from terminalbench.core.errors import UsageError
from terminalbench.runs.reading.attempt_view import attempt_view
from terminalbench.runs.reading.overview import overview
from terminalbench.runs.records import Json
from terminalbench.runs.rows import Slot
from terminalbench.runs.store import PLAN, RUN_EVENTS, RunStore, runs_below

log = logging.getLogger(__name__)

_MAX_REASON = 200


class WatchedRun:
    """This follows one run. Its log says which trials to read again, so a look costs little."""

    def __init__(self, directory: Path) -> None:
        self._events, self._read = directory / RUN_EVENTS, 0
        self._running: set[Slot] = set()
        self._new_events()
        self.store = RunStore.open(directory)
        self._task_ids = {task.id for task in self.store.plan.tasks}
        self._is_live = False
        self._overview: Json | None = None

    def catch_up(self) -> None:
        is_live = self.store.is_being_written()
        touched = self._new_events()
        for slot in touched:
            self.store.refresh(slot)
        if touched or is_live != self._is_live:
            self._is_live, self._overview = is_live, None

    def overview(self) -> Json:
        version = f"{self.store.plan.created} {self._read} {self._is_live}"
        state = {"live": self._is_live, "version": version}
        self._overview = self._overview or overview(self.store) | state
        return self._overview

    def grid(self) -> list[Json]:
        attempts = range(1, self.store.plan.k + 1)
        return [
            {"id": t.id, "category": t.category, "cells": [self._cell((t.id, n)) for n in attempts]}
            for t in self.store.plan.tasks
        ]

    def attempt_view(self, slot: Slot) -> Json | None:
        if slot[0] not in self._task_ids:
            return None
        return attempt_view(self.store, slot, is_running=self._is_running(slot))

    def _is_running(self, slot: Slot) -> bool:
        return self._is_live and slot in self._running

    def _cell(self, slot: Slot) -> Json:
        row = self.store.rows.get(slot)
        if self._is_running(slot):
            return {"outcome": "running"}
        if row is None:
            return {"outcome": "interrupted" if slot in self.store.spent_unfinished else "waiting"}
        facts = {
            "outcome": row.outcome,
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
        """By a key that stays the same when the results are moved, so that links do."""
        self._discover()

    def overviews(self) -> list[Json]:
        """Also brings every run up to date."""
        self._discover()
        for each in self.runs.values():
            each.catch_up()
        return [{"key": key, **each.overview()} for key, each in self.runs.items()]

    def document(self, kind: str, run: str = "", task: str = "", attempt: str = "") -> object:
        """None if there is no such thing."""
        if kind == "runs":
            return self.overviews()
        if (watched := self.runs.get(run)) is None:
            return None
        if kind == "grid":
            return watched.grid()
        is_number = attempt.isascii() and attempt.isdigit() and len(attempt) < 10
        return watched.attempt_view((task, int(attempt))) if kind == "trial" and is_number else None

    def _discover(self) -> None:
        """A removed run goes, and one with a new plan, as under a reused id, is read again."""
        stamps: dict[Path, tuple[int, int]] = {}
        for directory in (found for path in self._paths for found in runs_below(path)):
            with suppress(OSError):
                status = (directory / PLAN).stat()
                stamps[directory.resolve()] = (status.st_ino, status.st_mtime_ns)
        for key, watched in list(self.runs.items()):
            if stamps.get(watched.store.directory) != self._stamps[watched.store.directory]:
                del self.runs[key]
        for directory, stamp in stamps.items():
            if self._stamps.get(directory) == stamp:
                continue
            key = "/".join(directory.parts[-3:])
            while key in self.runs:
                key += "+"
            try:
                self.runs[key] = WatchedRun(directory)
            except UsageError as error:
                log.warning("%s It is left out.", error)
        self._stamps = stamps
