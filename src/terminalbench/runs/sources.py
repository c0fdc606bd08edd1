"""This finds the runs that `--from` names, and says which of them each new run may draw on."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from terminalbench.core.errors import UsageError
from terminalbench.runs.plan import Plan
from terminalbench.runs.run_controls import OF_THE_TESTS, address_of, differing_controls
from terminalbench.runs.series_file import read_series
from terminalbench.runs.store import PLAN, RunStore, read_plan, runs_below

log = logging.getLogger(__name__)

_MAX_NAMED = 5


@dataclass(frozen=True, eq=False)
class SourceRun:
    """This is an earlier run that is only read. Its attempts are read on first use."""

    directory: Path
    plan: Plan
    is_named: bool = True
    """Otherwise it merely lies below a folder that was named."""

    @classmethod
    def at(cls, directory: Path, *, is_named: bool = True) -> "SourceRun":
        plan = read_plan(directory)
        if plan.retry:
            raise UsageError(
                f"{directory}: is a retry from a turn of another attempt, and no score. "
                "Leave it out."
            )
        if not plan.uid:
            raise UsageError(
                f"{directory}: was begun by terminalbench 0.1.0, whose limits and grading differ "
                "from today's, so its attempts cannot join new ones. Leave it out."
            )
        return cls(directory, plan, is_named)

    @cached_property
    def store(self) -> RunStore:
        store = RunStore.open(self.directory)
        if store.is_being_written():
            raise UsageError(
                f"{self.directory}: another tbench is running it. Wait, or stop that one."
            )
        return store


def find_sources(paths: Sequence[str]) -> list[SourceRun]:
    """The oldest comes first, in whatever order they were named."""
    found = {one.directory.resolve(): one for path in paths for one in _sources_at(Path(path))}
    return sorted(found.values(), key=lambda one: (one.plan.created, one.plan.uid))


def match_sources(sources: Sequence[SourceRun], plans: Sequence[Plan]) -> list[list[SourceRun]]:
    """Find, for each run of a series, the sources with its agent, model and controls."""
    matched = [_matching(sources, plan, plans) for plan in plans]
    used = {source for some in matched for source in some}
    notes = []
    for source in (one for one in sources if one not in used):
        causes = [_differences(source.plan, plan) or [_moved(source, plan)] for plan in plans]
        nearest = min(range(len(plans)), key=lambda number: len(causes[number]))
        if source.is_named or not matched[nearest] or not _differences(source.plan, plans[nearest]):
            notes.append((len(causes[nearest]), source.directory, ", ".join(causes[nearest])))
    for _, directory, cause in sorted(notes)[:_MAX_NAMED]:
        log.warning("Nothing is taken over from %s, which differs in %s.", directory, cause)
    return matched


def _sources_at(path: Path) -> Iterator[SourceRun]:
    if path.is_file():
        yield from map(SourceRun.at, read_series(path))
    elif (path / PLAN).is_file():
        yield SourceRun.at(path)
    elif runs := [*runs_below(path)]:
        for run in runs:
            try:
                yield SourceRun.at(run, is_named=False)
            except UsageError as error:
                log.warning("%s", error)
    else:
        raise UsageError(f"--from {path}: holds no run. Name a run's folder, or one above it.")


def _matching(sources: Sequence[SourceRun], plan: Plan, series: Sequence[Plan]) -> list[SourceRun]:
    """One name at two addresses may be two checkpoints. In one experiment, it surely is."""
    alike = [one for one in sources if not _differences(one.plan, plan)]
    others = (one for one in series if address_of(one) != address_of(plan))
    are_several = any(not _differences(one, plan) for one in others) or _ran_side_by_side(alike)
    if plan.config.from_any_address and not are_several:
        return alike
    return [one for one in alike if address_of(one.plan) == address_of(plan)]


def _moved(source: SourceRun, plan: Plan) -> str:
    cause = f"model_base_url: it was {address_of(source.plan)}"
    if plan.config.from_any_address:
        return f"{cause}, and an experiment has that model's name at several addresses"
    return f"{cause}. If that served the same model, add --from-any-address"


def _ran_side_by_side(sources: Sequence[SourceRun]) -> bool:
    """Whether one experiment had them at several addresses."""
    places = {
        ((one.directory / one.plan.series).resolve(), address_of(one.plan))
        for one in sources
        if one.plan.series
    }
    return len(places) > len(dict(places))


def _differences(earlier: Plan, plan: Plan) -> list[str]:
    names = [name for name in differing_controls(earlier, plan) if name not in OF_THE_TESTS]
    is_apart = {task.id for task in plan.tasks}.isdisjoint(task.id for task in earlier.tasks)
    return [*names, "its tasks"] if is_apart else names
