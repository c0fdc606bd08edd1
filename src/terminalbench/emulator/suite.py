"""One run of the suite, in the terminal that this process is in."""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from terminalbench.core.aio import try_lock
from terminalbench.emulator import facts, host, workloads
from terminalbench.emulator.bench import Bench
from terminalbench.emulator.files import RESULTS
from terminalbench.emulator.outcome import Outcome
from terminalbench.emulator.owner import find_owner
from terminalbench.emulator.scenarios import SCENARIOS
from terminalbench.emulator.settings import Settings
from terminalbench.emulator.stops import Failed, Skip
from terminalbench.emulator.tty import Tty, controlling_terminal
from terminalbench.reports.emulator.context import SYNC
from terminalbench.reports.envelope import now
from terminalbench.reports.values import Json, is_known, known, unknown

log = logging.getLogger(__name__)

_LOCK = RESULTS / ".tbench.lock"


def run_suite(settings: Settings) -> Outcome:
    started, owner = now(), find_owner()
    folders = workloads.find(settings.workloads)
    environment = facts.of_machine() | {"terminal": facts.of_terminal(settings.app, owner)}
    notes = [value["reason"] for value in facts.declared().values() if not is_known(value)]
    if owner.is_relay:
        notes.append(
            f"{owner.name} stands between tbench and the emulator, and is what was measured. "
            "Run tbench directly in the emulator's window"
        )
    empty = []
    with ExitStack() as stack:
        tty: Tty | Skip
        try:
            tty = stack.enter_context(controlling_terminal(settings.reply_timeout))
        except Skip as reason:
            tty = reason
        bench = Bench(settings, tty, owner)
        environment[SYNC] = _synchronized_output(bench)
        if settings.scenarios:
            _announce(bench, environment, notes)
        if "parsed-throughput" in settings.scenarios and workloads.fits(bench.size):
            # Before anything is measured, since a user's script may fail.
            bench.workloads = [workloads.load(*each, bench.size) for each in folders.items()]
        for number, name in enumerate(settings.scenarios, 1):
            bench.step, before = f"[{number}/{len(settings.scenarios)}]", len(bench.rows)
            with bench.skipping(name):
                SCENARIOS[name].measure(bench)
            if len(bench.rows) == before:
                empty.append(name)
    meta = {
        "timestamp": started,
        "terminal": os.environ.get("TERM", ""),
        "cpu": host.processor(),
        "meta_notes": "; ".join(notes),
    }
    return Outcome(
        settings,
        environment | {"shell": facts.of_shells(bench.shells)},
        meta={name: value for name, value in meta.items() if value},
        window=str(bench.size) if isinstance(tty, Tty) else None,
        rows=bench.rows,
        warnings=[*(f"{note}." for note in notes), *bench.warnings],
        empty_scenarios=empty,
        busy_percent=bench.meter.busy_percent,
    )


@contextmanager
def alone(*, force: bool, patience: float = 120) -> Iterator[None]:
    """Two runs at once would measure each other."""
    deadline = time.monotonic() + patience
    try:
        descriptor = try_lock(_LOCK)
    except OSError as error:
        log.warning("%s cannot be made (%s), so another run may overlap.", _LOCK, error.strerror)
        descriptor, force = None, True
    if descriptor is None and not force:
        log.info("Another run holds %s. Waiting up to %g s; --force skips this.", _LOCK, patience)
        while (descriptor := try_lock(_LOCK)) is None:
            if time.monotonic() > deadline:
                raise Failed(f"Another run still holds {_LOCK}. Let it end, or pass --force.")
            time.sleep(0.2)
    try:
        yield
    finally:
        if descriptor is not None:
            os.close(descriptor)


def _synchronized_output(bench: Bench) -> Json:
    try:
        return known(bench.tty.probe_synchronized_output())
    except Skip as reason:
        return unknown(str(reason))


def _announce(bench: Bench, environment: dict[str, Json], notes: list[str]) -> None:
    """Said now, while stopping to fix it costs nothing."""
    if bench.size.columns:
        log.info(
            "Measuring %s at %s. Leave the window visible and at this size. Ctrl-C stops.",
            environment["terminal"].get("value", "this terminal"),
            bench.size,
        )
    for note in notes:
        log.warning("%s.", note)
    if missing := facts.how_to_declare(environment):
        log.warning("%s", missing)
