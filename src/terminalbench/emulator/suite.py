"""This module runs the suite once, in the terminal that this process is in."""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from terminalbench.core.aio import try_lock
from terminalbench.core.json_type import Json
from terminalbench.emulator import facts, workloads
from terminalbench.emulator.context import ScenarioContext
from terminalbench.emulator.errors import Skip, SuiteError
from terminalbench.emulator.files import RESULTS
from terminalbench.emulator.result import SuiteResult
from terminalbench.emulator.scenarios import SCENARIOS
from terminalbench.emulator.settings import SuiteSettings
from terminalbench.emulator.terminal_process import find_terminal_process
from terminalbench.emulator.tty import Tty, controlling_terminal
from terminalbench.reports.emulator.rules import SYNC
from terminalbench.reports.envelope import now
from terminalbench.reports.values import is_known, known, unknown

log = logging.getLogger(__name__)

_LOCK = RESULTS / ".tbench.lock"


def run_suite(settings: SuiteSettings) -> SuiteResult:
    started, process = now(), find_terminal_process()
    folders = workloads.find(settings.workloads)
    environment = facts.of_machine() | {"terminal": facts.of_terminal(settings.app, process)}
    notes = [value["reason"] for value in facts.declared().values() if not is_known(value)]
    if process.is_relay:
        notes.append(
            f"{process.name} stands between tbench and the emulator, and is what was measured. "
            "Run tbench directly in the emulator's window"
        )
    empty = []
    with ExitStack() as stack:
        tty: Tty | Skip
        try:
            tty = stack.enter_context(controlling_terminal(settings.reply_timeout))
        except Skip as reason:
            tty = reason
        context = ScenarioContext(settings, tty, process)
        environment[SYNC] = _synchronized_output(context)
        if settings.scenarios:
            _announce(context, environment, notes)
        if "parsed-throughput" in settings.scenarios and workloads.fits(context.size):
            # Before anything is measured, since a user's script may fail.
            context.workloads = [workloads.load(*each, context.size) for each in folders.items()]
        for number, name in enumerate(settings.scenarios, 1):
            context.step, before = f"[{number}/{len(settings.scenarios)}]", len(context.rows)
            with context.skipping(name):
                SCENARIOS[name].measure(context)
            if len(context.rows) == before:
                empty.append(name)
    meta = {
        "timestamp": started,
        "terminal": os.environ.get("TERM", ""),
        "cpu": facts.processor(),
        "meta_notes": "; ".join(notes),
    }
    return SuiteResult(
        settings,
        environment | {"shell": facts.of_shells(context.shells)},
        meta={name: value for name, value in meta.items() if value},
        window=str(context.size) if isinstance(tty, Tty) else None,
        rows=context.rows,
        warnings=[*(f"{note}." for note in notes), *context.warnings],
        empty_scenarios=empty,
        busy_percent=context.meter.busy_percent,
    )


@contextmanager
def run_lock(*, force: bool, timeout: float = 120) -> Iterator[None]:
    """Hold the lock on `results/`, since two runs at once would measure each other."""
    deadline = time.monotonic() + timeout
    try:
        descriptor = try_lock(_LOCK)
    except OSError as error:
        log.warning("%s cannot be made (%s), so another run may overlap.", _LOCK, error.strerror)
        descriptor, force = None, True
    if descriptor is None and not force:
        log.info("Another run holds %s. Waiting up to %g s; --force skips this.", _LOCK, timeout)
        while (descriptor := try_lock(_LOCK)) is None:
            if time.monotonic() > deadline:
                raise SuiteError(f"Another run still holds {_LOCK}. Let it end, or pass --force.")
            time.sleep(0.2)
    try:
        yield
    finally:
        if descriptor is not None:
            os.close(descriptor)


def _synchronized_output(context: ScenarioContext) -> Json:
    try:
        return known(context.tty.probe_synchronized_output())
    except Skip as reason:
        return unknown(str(reason))


def _announce(context: ScenarioContext, environment: dict[str, Json], notes: list[str]) -> None:
    """Warn before measuring, while it costs the user nothing to stop and fix the cause."""
    if context.size.columns:
        log.info(
            "Measuring %s at %s. Leave the window visible and at this size. Ctrl-C stops.",
            environment["terminal"].get("value", "this terminal"),
            context.size,
        )
    for note in notes:
        log.warning("%s.", note)
    if missing := facts.how_to_declare(environment):
        log.warning("%s", missing)
