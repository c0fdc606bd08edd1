"""This makes one run of several that differ only in their tasks, such as shards."""

import glob
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from terminalbench.core.errors import UsageError
from terminalbench.core.redaction import Redactor
from terminalbench.reports.decision import some
from terminalbench.runs.image_pins import read_pins, write_pins
from terminalbench.runs.plan import Plan, new_uid
from terminalbench.runs.run import write_outputs
from terminalbench.runs.run_controls import differing_controls
from terminalbench.runs.shards import shard_numbers
from terminalbench.runs.sources import SourceRun
from terminalbench.runs.store import AWAITING, TRIALS, RunStore, attempt_path, is_vacant

_MAX_PROBLEMS = 20
_NO_SELECTION: dict[str, object] = {
    "exclude": [],
    "category": [],
    "difficulty": [],
    "n_tasks": None,
}


def merge_runs(directories: Sequence[Path], output: Path) -> RunStore:
    """The parts are only read, and the new run shares no file with them."""
    parts = [*map(SourceRun.at, directories)]
    _refuse_place(output := Path(os.path.abspath(output)), parts)
    if problems := [*dict.fromkeys(_problems(parts))] or [*_missing(parts)]:
        if len(problems) > _MAX_PROBLEMS:
            problems[_MAX_PROBLEMS:] = [f"And {len(problems) - _MAX_PROBLEMS} more."]
        raise UsageError("\n  ".join(["These runs cannot be merged:", *problems]))

    def fill(folder: Path) -> None:
        for part in parts:
            for slot in part.store.slots():
                part.store.copy_attempt(slot, folder / TRIALS / attempt_path(slot))
        if pins := {key: pin for part in parts for key, pin in read_pins(part.directory).items()}:
            write_pins(folder, pins)

    plan = _plan(parts)
    with RunStore.create(output.parent, output.name, plan, Redactor(), fill, "--output") as store:
        store.log("merged", parts=[str(part.directory.resolve()) for part in parts])
        write_outputs(store)
    return store


def _refuse_place(output: Path, parts: Sequence[SourceRun]) -> None:
    if not is_vacant(output):
        raise UsageError(f"--output {output}: exists. Name a folder that is new or empty.")
    for part in parts:
        if output.resolve().is_relative_to(part.directory.resolve()):
            raise UsageError(f"--output {output}: lies within {part.directory}. Name another.")


def _problems(parts: Sequence[SourceRun]) -> Iterator[str]:
    owners: dict[str, SourceRun] = {}
    pins: dict[str, tuple[str, SourceRun]] = {}
    for part in parts:
        if names := _differences(parts[0], part):
            yield f"{part.directory} differs from {parts[0].directory} in {'; '.join(names)}."
        if shared := [task.id for task in part.plan.tasks if task.id in owners]:
            yield (
                f"{part.directory} and {owners[shared[0]].directory} both have {some(shared)}. "
                "To add up attempts at a task, give the runs to `tbench eval --from`."
            )
        owners |= {task.id: part for task in part.plan.tasks}
        for key, pin in read_pins(part.directory).items():
            was, other = pins.setdefault(key, (pin, part))
            if was != pin:
                image = key.rpartition(" ")[2]
                yield f"{part.directory} and {other.directory} had other versions of {image}."
        if (part.directory / AWAITING).is_dir():
            yield f"{part.directory} has attempts to regrade. Finish it with `tbench resume`."


def _differences(first: SourceRun, second: SourceRun) -> list[str]:
    ours, theirs = first.plan, second.plan
    names = differing_controls(ours, theirs)
    if ours.k != theirs.k:
        names.append("k")
    # With `auto`, it is each task that decides.
    if any(ours.options.get(name) != theirs.options.get(name) for name in ("env", "env_params")):
        used = [_backends(part.store) for part in (first, second)]
        if all(used) and used[0] != used[1]:
            names.append("env")
    if _shard_count(ours) != _shard_count(theirs):
        names.append("the number of shards")
    elif ours.shard_of and theirs.shard_of:
        if unlike := sorted({name for name, _ in ours.shard_of.items() ^ theirs.shard_of.items()}):
            names.append(f"the tasks {some(unlike)}")
    elif any(ours.dataset[name] != theirs.dataset[name] for name in ("name", "commit")):
        names.append("the dataset")
    return names


def _backends(store: RunStore) -> set[str]:
    return {row.conditions.backend for row in store.rows.values() if row.conditions.enforced}


def _shard_count(plan: Plan) -> int | None:
    return shard_numbers(shard)[1] if (shard := plan.config.shard) else None


def _missing(parts: Sequence[SourceRun]) -> Iterator[str]:
    count, given = _shard_count(parts[0].plan) or 0, {part.plan.config.shard for part in parts}
    for shard in (f"{index}/{count}" for index in range(1, count + 1)):
        if shard not in given:
            yield f"The shard {shard} is missing. Run it with --shard {shard}, and name it too."


def _plan(parts: Sequence[SourceRun]) -> Plan:
    first = parts[0].plan
    tasks = {task.id: task for part in parts for task in part.plan.tasks}
    passed = sorted({name for part in parts for name in part.plan.config.pass_env})
    options = first.options | {"shard": None, "from_runs": [], "run_id": None, "pass_env": passed}
    if not first.shard_of:  # Nothing shows that they are all of the dataset.
        options |= _NO_SELECTION | {"sample_ids": [*map(glob.escape, tasks)]}
    return replace(
        first,
        created=min(part.plan.created for part in parts),
        options=options,
        tasks=tuple(tasks[name] for name in first.shard_of or tasks),
        uid=new_uid(),
        shard_of=None,
        series=None,
    )
