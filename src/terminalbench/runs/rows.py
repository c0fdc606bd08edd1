"""This holds a run's finished attempts, at a few bytes of memory each."""

from array import array
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from terminalbench.core.disk_list import DiskList
from terminalbench.runs.plan import Plan
from terminalbench.runs.records import Origin
from terminalbench.trial.outcome import Blame
from terminalbench.trial.record import TrialRecord

Slot = tuple[str, int]
"""A task's id and an attempt's number."""

_NONE = -1


@dataclass(frozen=True, kw_only=True)
class Row(TrialRecord):
    """This is an attempt in a run: its last try's record, with no `steps` or `changes`."""

    task_id: str
    attempt: int
    """From 1."""
    spent: float | None
    """Over all its tries, in dollars. None if unknown."""
    discarded: tuple[Blame, ...]
    """Why each earlier try was given up."""
    failed_test: str | None = None
    """The first of them, where the tests have names."""
    origin: Origin | None = None
    """None unless its last try was taken over from another run."""


class Rows(Mapping[Slot, Row]):
    """This gives rows in the plan's order: task by task, then attempt by attempt."""

    def __init__(self, plan: Plan) -> None:
        self._disk_list: DiskList[Row] = DiskList()
        self._places = {task.id: array("i", [_NONE]) * plan.k for task in plan.tasks}

    def put(self, row: Row) -> None:
        self._places[row.task_id][row.attempt - 1] = len(self._disk_list)
        self._disk_list.append(row)

    def __getitem__(self, slot: Slot) -> Row:
        places = self._places[slot[0]]
        if not 1 <= slot[1] <= len(places) or places[slot[1] - 1] == _NONE:
            raise KeyError(slot)
        return self._disk_list[places[slot[1] - 1]]

    def __iter__(self) -> Iterator[Slot]:
        for task_id, places in self._places.items():
            yield from ((task_id, n) for n, place in enumerate(places, 1) if place != _NONE)

    def __len__(self) -> int:
        return sum(len(places) - places.count(_NONE) for places in self._places.values())
