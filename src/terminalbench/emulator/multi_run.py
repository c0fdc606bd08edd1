"""Measuring several emulators in turn, so that a drift of the machine falls on all alike."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from terminalbench.emulator import files, workloads
from terminalbench.emulator.apps import App
from terminalbench.emulator.facts import how_to_declare, of_machine
from terminalbench.emulator.launch import launch
from terminalbench.emulator.outcome import Outcome, pool
from terminalbench.emulator.scenarios import SCENARIOS
from terminalbench.emulator.settings import Settings
from terminalbench.emulator.stops import Failed
from terminalbench.emulator.tty import Size
from terminalbench.reports.decision import EXIT_CODES
from terminalbench.reports.emulator.context import REFRESH, SYNC

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Orchestra:
    apps: Sequence[App]
    size: Size
    repeats: int
    timeout: float
    folder: Path

    def check(self, settings: Settings) -> None:
        """Refuse at once what would otherwise spoil the comparison after minutes."""
        workloads.find(settings.workloads)
        facts = of_machine()
        if not any(SCENARIOS[name].needs(REFRESH) for name in settings.scenarios):
            del facts[REFRESH]
        if missing := how_to_declare(facts):
            raise Failed(missing, EXIT_CODES["UNDETERMINED"])

    def rehearse(self, settings: Settings, *, may_narrow: bool) -> Settings:
        """Open each window once. Returns the settings under which all may be compared."""
        log.info("Opening each emulator once, to check it.")
        idle = replace(settings, scenarios=())
        states = {
            app.name: self._launch(app, idle).environment[SYNC].get("value") for app in self.apps
        }
        bound = [name for name in settings.scenarios if SCENARIOS[name].needs(SYNC)]
        if not bound or len(set(states.values())) == 1:
            return settings
        each = ", ".join(f"{name}: {state}" for name, state in states.items())
        why = (
            f"The protocol compares {' and '.join(bound)} only between terminals that agree on "
            f"synchronized output ({each})."
        )
        rest = tuple(name for name in settings.scenarios if name not in bound)
        if not may_narrow or not rest:
            raise Failed(f"{why} Choose other scenarios.", EXIT_CODES["NOT_COMPARABLE"])
        log.warning("%s Those are left out.", why)
        return replace(settings, scenarios=rest)

    def perform(self, settings: Settings) -> dict[str, Outcome]:
        """Each emulator's launches, pooled. Every launch is saved as soon as it ends."""
        launches: dict[str, list[Outcome]] = {app.name: [] for app in self.apps}
        turns = [
            (repeat + 1, self.apps[(repeat + place) % len(self.apps)])
            for repeat in range(self.repeats)
            for place in range(len(self.apps))
        ]
        for number, (repeat, app) in enumerate(turns, 1):
            log.info("[%d/%d] %s, repeat %d", number, len(turns), app.terminal, repeat)
            outcome = self._launch(app, settings)
            if not outcome.rows:
                raise Failed(" ".join([f"{app.name}: nothing was measured.", *outcome.warnings]))
            path = files.prepare(self.folder / "launches" / f"{app.name}-{repeat}.json")
            files.save(path, outcome.report(keep_samples=True))
            launches[app.name].append(outcome)
            _check_unchanged(app, launches[app.name][0].environment, outcome.environment)
        return {name: pool(outcomes) for name, outcomes in launches.items()}

    def _launch(self, app: App, settings: Settings) -> Outcome:
        return launch(app, settings, self.size, self.timeout, self.folder)


def _check_unchanged(app: App, first: Mapping[str, object], last: Mapping[str, object]) -> None:
    if changed := [name for name in first if first[name] != last[name]]:
        raise Failed(
            f"{app.name}: {', '.join(changed)} changed between launches, so they cannot be pooled. "
            "Keep the machine as it is, and run again.",
            EXIT_CODES["NOT_COMPARABLE"],
        )
