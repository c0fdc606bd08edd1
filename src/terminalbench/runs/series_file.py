"""A series is recorded in one small file that lists its runs, so that they resume as one."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path

from terminalbench.core.errors import UsageError
from terminalbench.core.publish import publish
from terminalbench.runs.store import RunStore

FORMAT = "terminalbench.experiment.v1"

_FOLDER = "experiments"
_MAX_BYTES = 2**20


def write_series(stores: Sequence[RunStore], results_dir: Path, name: str) -> None:
    """Paths are relative, so that the results can be moved as a whole."""
    path = next(filter(None, map(series_of, stores)), None) or _claim(results_dir / _FOLDER, name)
    runs = [os.path.relpath(store.directory.resolve(), path.resolve().parent) for store in stores]
    publish(path, json.dumps({"format": FORMAT, "runs": runs}, indent=2))
    for store in stores:
        series = os.path.relpath(path.resolve(), store.directory.resolve())
        store.save_plan(replace(store.plan, series=series))


def read_series(path: Path) -> list[Path]:
    """The folders of its runs."""
    with suppress(ValueError, TypeError, KeyError), path.open("rb") as file:
        document = json.loads(file.read(_MAX_BYTES))
        if document["format"] == FORMAT and document["runs"]:
            return [_shortest(path.resolve().parent / run) for run in document["runs"]]
    raise UsageError(
        f"{path}: is not a run, nor the record of an experiment. Name a run's folder, or a file "
        f"in the results' folder `{_FOLDER}`."
    )


def series_of(store: RunStore) -> Path | None:
    """Find a run's series. None if it is part of none, or was moved away from the others."""
    if store.plan.series:
        path = _shortest(store.directory / store.plan.series)
        with suppress(OSError, UsageError):
            if _shortest(store.directory) in read_series(path):
                return path
    return None


def _shortest(path: Path) -> Path:
    whole, here = path.resolve(), Path.cwd()
    return whole.relative_to(here) if whole.is_relative_to(here) else whole


def _claim(folder: Path, name: str) -> Path:
    folder.mkdir(exist_ok=True)
    for number in count(1):
        path = folder / (f"{name}.json" if number == 1 else f"{name}_{number}.json")
        with suppress(FileExistsError):
            path.touch(exist_ok=False)
            break
    return path
