"""This keeps the runs that a page shows up to date, and gives the documents that it asks for."""

import hashlib
import logging
import re
from collections.abc import Sequence
from pathlib import Path

from terminalbench.core.errors import UsageError
from terminalbench.core.json_type import Json
from terminalbench.runs.plan import Plan
from terminalbench.runs.store import PLAN, runs_below
from terminalbench.viewer.comparison import comparison
from terminalbench.viewer.watched_run import WatchedRun, stamp

log = logging.getLogger(__name__)

_NUMBER = re.compile(r"[0-9]{1,9}")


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
        """Bring every run up to date, and return an overview of each."""
        self._discover()
        for each in self.runs.values():
            each.catch_up()
        return [self._overview(key) for key in self.runs]

    def attempts(self, task_id: str) -> dict[str, list[Json]]:
        """Return the attempts at a task, by the key of each run that has it."""
        return {key: cells for key, run in self.runs.items() if (cells := run.cells(task_id))}

    def document(self, *request: str) -> object:
        """Return the document that a request names, or None if there is no such thing."""
        match request:
            case ["runs"]:
                return self.overviews()
            case ["attempts", task_id]:
                return self.attempts(task_id)
            case ["grid", key] if key in self.runs:
                return self.runs[key].grid()
            case ["trial", key, task_id, number] if key in self.runs and _NUMBER.fullmatch(number):
                return self.runs[key].attempt_view((task_id, int(number)))
            case ["comparison", a, b, tasks, *vary] if {a, b} <= self.runs.keys():
                stores = [self.runs[key].store for key in (a, b)]
                return comparison(stores, vary, common=tasks == "common")
        return None

    def _overview(self, key: str) -> Json:
        watched = self.runs[key]
        facts = {"key": key, **watched.overview()}
        if facts["retry"]:
            facts["retry"] = facts["retry"] | {"key": self._retried_by(watched.store.plan)}
        return facts

    def _retried_by(self, plan: Plan) -> str | None:
        """The results may have been moved, and a later run may have taken the name."""
        assert plan.retry
        place = Path(plan.retry["run"]).parts[-3:]
        stores = ((key, watched.store) for key, watched in self.runs.items())
        earlier = ((key, store) for key, store in stores if store.plan.created < plan.created)
        return next((key for key, store in earlier if store.directory.parts[-3:] == place), None)

    def _discover(self) -> None:
        """A removed run goes, and one with a new plan, as under a reused id, is read again."""
        named = {found.resolve(): found for path in self._paths for found in runs_below(path)}
        stamps = {directory: planned for directory in named if (planned := stamp(directory / PLAN))}
        for key, watched in list(self.runs.items()):
            if stamps.get(watched.store.directory) != self._stamps[watched.store.directory]:
                del self.runs[key]
        for directory, planned in stamps.items():
            if self._stamps.get(directory) == planned:
                continue
            try:
                watched = WatchedRun(named[directory])
            except (UsageError, OSError) as error:
                log.warning("%s It is left out.", error)
                continue
            plan = watched.store.plan
            key = f"{directory.name}.{_short(plan.created, plan.agent, plan.model)}"
            # Only a copy of a run has the same.
            self.runs[f"{key}.{_short(directory)}" if key in self.runs else key] = watched
        self._stamps = stamps


def _short(*facts: object) -> str:
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:6]
