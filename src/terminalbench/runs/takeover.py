"""This chooses the attempts that a new run takes over from earlier ones. It reads no reward.

To run an attempt again is to give it a second chance. So a run's attempts at a task are taken in
their order and all alike. Whether one can be regraded depends on what its agent did, so one that
cannot keeps its place, and has no verdict.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from terminalbench.core import timers
from terminalbench.core.aio import for_each
from terminalbench.core.errors import Fault, UsageError
from terminalbench.runs.executors import local_concurrency
from terminalbench.runs.plan import Plan, PlannedTask
from terminalbench.runs.records import Try, last_finished, repeat_verdict
from terminalbench.runs.run_controls import differing_controls
from terminalbench.runs.setup import RunSetup, TrialSetup
from terminalbench.runs.sources import SourceRun
from terminalbench.runs.store import AWAITING, TRIALS, RunStore, attempt_path
from terminalbench.sandbox.images import KeepsImages
from terminalbench.sandbox.requirements import environments
from terminalbench.tasks.task import HOST_IMAGE, Environment, Task


@dataclass(frozen=True)
class Offer:
    """This is an attempt that an earlier run began, and that the new run can use."""

    store: RunStore
    number: int
    identity: tuple[str | None, int]
    """The run that began it, and its number there. Copies of one attempt have the same."""
    is_finished: bool
    """One that is not keeps its place, and is tried again as `resume` would."""
    work: str = "take_over"
    """Or else what `foreseen_work` says."""

    @property
    def needs_regrading(self) -> bool:
        return self.work != "take_over"


@dataclass(frozen=True)
class Takeover:
    """This says, by task, what a new run gets from earlier ones."""

    offers: dict[str, list[Offer]] = field(default_factory=dict)
    """They become the task's first attempts."""
    refusals: dict[str, str] = field(default_factory=dict)
    """Why earlier attempts at it are of no use."""

    def count(self, task_id: str) -> Counter[str]:
        return Counter(one.work for one in self.offers.get(task_id, ()) if one.is_finished)

    def copy_into(self, plan: Plan, folder: Path) -> None:
        for task in plan.tasks:
            for number, offer in enumerate(self.offers.get(task.id, ()), 1):
                place = AWAITING if offer.needs_regrading else TRIALS
                target = folder / place / attempt_path((task.id, number))
                copies = offer.store.copy_attempt((task.id, offer.number), target)
                last = None if offer.needs_regrading else last_finished(copies)
                if last and _graded_for(last) != task.digest:
                    repeat_verdict(last, task.digest)


class _Unusable(Exception):
    """None of a run's attempts at a task can be taken over."""


@dataclass(frozen=True)
class _Earlier:
    """This is one task of an earlier run, beside the same task of the new one."""

    source: SourceRun
    planned: PlannedTask
    has_same_tests: bool


async def choose_takeover(
    setup: RunSetup, plan: Plan, sources: Sequence[SourceRun], *, is_dry: bool = False
) -> Takeover:
    """If it `is_dry`, an image that is not ready is not built, and is taken to be unchanged."""
    takeover, planned = Takeover(), {task.id: task for task in plan.tasks}
    earlier: dict[str, list[_Earlier]] = {name: [] for name in planned}
    for source in sources:
        is_graded_alike = not differing_controls(source.plan, plan)
        edited = _edited_file(setup, source.store)
        for was in (task for task in source.plan.tasks if task.id in planned):
            if edited:
                takeover.refusals[was.id] = f"the agent read {edited}, which may have changed"
            elif was.agent_digest != planned[was.id].agent_digest:
                takeover.refusals[was.id] = "what the agent is given has changed"
            else:
                is_same = is_graded_alike and was.tests_digest == planned[was.id].tests_digest
                earlier[was.id].append(_Earlier(source, was, is_same))

    async def choose(task: Task) -> None:
        images = [await _identity(setup, task, one, is_dry) for one in environments(task)]
        offers: list[Offer] = []
        for one in earlier[task.id]:
            try:
                offers += _offers(one, task, plan, setup.backends[task.id].label, images)
            except _Unusable as refusal:
                takeover.refusals[task.id] = str(refusal)
        takeover.offers[task.id] = _distinct(offers)[: plan.k]

    if wanted := [task for task in setup.tasks.tasks if earlier[task.id]]:
        await for_each(wanted, choose, local_concurrency(setup))
    for name, offers in takeover.offers.items():
        if len(offers) == plan.k:
            takeover.refusals.pop(name, None)
    return takeover


def _edited_file(setup: RunSetup, store: RunStore) -> str | None:
    """It counts against all of a run's attempts, or only those that read it would be run again."""
    if not (changed := setup.configured.changed_file):
        return None
    firsts = (one.gradings[0][1] for s in store.slots() for one in store.tries(s) if one.gradings)
    read = {pair for first in firsts for pair in (first.conditions.read_files or {}).items()}
    return next(filter(None, (changed(*pair) for pair in sorted(read))), None)


def _offers(
    earlier: _Earlier, task: Task, plan: Plan, backend: str, images: Sequence[str | None]
) -> list[Offer]:
    """Raises `_Unusable`."""
    from terminalbench.runs.regrade.choice import foreseen_work
    from terminalbench.runs.regrade.files import why_always_replay, why_replay

    store, offers = earlier.source.store, []
    must_regrade, finished = not earlier.has_same_tests, {}
    for number, tries in _begun(store, task.id):
        last = last_finished(tries)
        record = last.record if last else None
        if is_finished := bool(record and not record.is_unfinished):
            assert last and record
            seen = record.conditions
            if seen.backend.partition(" without ")[0] != backend:
                raise _Unusable(f"it ran on {seen.backend}")
            if seen.image and images[0] not in (None, seen.image):
                raise _Unusable("its image has changed")
            pairs = zip(images[1:], seen.verifier_images or (), strict=False)
            must_regrade |= any(now not in (None, was) for now, was in pairs)
            finished[number] = last
        origin = tries[0].origin
        identity = (origin.uid, origin.attempt) if origin else (store.plan.uid, number)
        offers.append(Offer(store, number, identity, is_finished))
    stale = {n for n, last in finished.items() if _graded_for(last) != earlier.planned.digest}
    was_regraded = any(last.gradings[-1][1].conditions.regraded for last in finished.values())
    if plan.config.from_same_tests and (must_regrade or stale or was_regraded):
        raise _Unusable("its tests have changed")
    due = {offer.number for offer in offers} if must_regrade else stale
    graded = {number: last for number, last in finished.items() if number in due}
    if graded and not plan.model and (cause := why_always_replay(task)):  # That picks no attempt.
        raise _Unusable(f"its tests have changed, and {cause}")
    if plan.is_fixed_script:
        for last in graded.values():
            if cause := why_replay(task, last):
                raise _Unusable(f"its tests have changed, and {cause}")
    return [
        replace(offer, work=foreseen_work(store.plan, task, graded.get(offer.number)))
        if offer.number in due
        else offer
        for offer in offers
    ]


def _graded_for(last: Try) -> str:
    """The digest of the task's version that last gave it a grading."""
    return last.gradings[-1][1].task_digest


def _begun(store: RunStore, task_id: str) -> Iterator[tuple[int, list[Try]]]:
    for number in range(1, store.plan.k + 1):
        if tries := store.tries((task_id, number)):
            yield number, tries


def _distinct(offers: Sequence[Offer]) -> list[Offer]:
    """Each attempt once, in its first place, from the copy that leaves the least to do."""
    best: dict[object, Offer] = {}
    for offer in offers:
        copies = (best.get(offer.identity, offer), offer)
        best[offer.identity] = min(copies, key=lambda o: (not o.is_finished, o.needs_regrading))
    return [*best.values()]


async def _identity(
    setup: TrialSetup, task: Task, environment: Environment, is_dry: bool
) -> str | None:
    backend = setup.backends[task.id]
    try:
        if is_dry and environment.image != HOST_IMAGE:
            store = backend.images if isinstance(backend, KeepsImages) else None
            if not (store and environment.image and await store.identity(environment.image)):
                return None
        async with timers.timeout(environment.start_timeout):
            return await backend.prepare(environment)
    except (Fault, TimeoutError, ValueError) as error:
        cause = setup.settings.redactor.text(str(error)) or "It was not ready in time."
        raise UsageError(
            f"--from: without the image of {task.id}, nothing tells whether it has changed. "
            f"Mend that, or leave the task out with --exclude. {cause}"
        ) from None
