"""Several emulators are measured in turn, so that a drift of the machine affects all alike."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from terminalbench.emulator import files, workloads
from terminalbench.emulator.apps import App
from terminalbench.emulator.errors import SuiteError
from terminalbench.emulator.facts import how_to_declare, of_machine
from terminalbench.emulator.launch import launch
from terminalbench.emulator.result import SuiteResult, pool
from terminalbench.emulator.scenarios import SCENARIOS
from terminalbench.emulator.settings import SuiteSettings
from terminalbench.emulator.tty import Size
from terminalbench.reports.decision import EXIT_CODES
from terminalbench.reports.emulator.rules import REFRESH, SYNC

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class MultiRun:
    """A multi-run launches each emulator several times, interleaved, and pools the results."""

    apps: Sequence[App]
    size: Size
    repeats: int
    timeout: float
    folder: Path

    def check(self, settings: SuiteSettings) -> None:
        """Refuse at once what would otherwise spoil the comparison after minutes."""
        workloads.find(settings.workloads)
        facts = of_machine()
        if not any(SCENARIOS[name].needs(REFRESH) for name in settings.scenarios):
            del facts[REFRESH]
        if missing := how_to_declare(facts):
            raise SuiteError(missing, EXIT_CODES["UNDETERMINED"])

    def probe(self, settings: SuiteSettings, *, may_narrow: bool) -> SuiteSettings:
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
            raise SuiteError(f"{why} Choose other scenarios.", EXIT_CODES["NOT_COMPARABLE"])
        log.warning("%s Those are left out.", why)
        return replace(settings, scenarios=rest)

    def measure(self, settings: SuiteSettings) -> dict[str, SuiteResult]:
        """Return each emulator's launches, pooled. Every launch is saved as soon as it ends."""
        launches: dict[str, list[SuiteResult]] = {app.name: [] for app in self.apps}
        turns = [
            (repeat + 1, self.apps[(repeat + place) % len(self.apps)])
            for repeat in range(self.repeats)
            for place in range(len(self.apps))
        ]
        for number, (repeat, app) in enumerate(turns, 1):
            log.info("[%d/%d] %s, repeat %d", number, len(turns), app.terminal, repeat)
            result = self._launch(app, settings)
            if not result.rows:
                raise SuiteError(" ".join([f"{app.name}: nothing was measured.", *result.warnings]))
            path = files.prepare(self.folder / "launches" / f"{app.name}-{repeat}.json")
            files.save(path, result.report(keep_samples=True))
            launches[app.name].append(result)
            _check_unchanged(app, launches[app.name][0].environment, result.environment)
        return {name: pool(results) for name, results in launches.items()}

    def _launch(self, app: App, settings: SuiteSettings) -> SuiteResult:
        return launch(app, settings, self.size, self.timeout, self.folder)


def _check_unchanged(app: App, first: Mapping[str, object], last: Mapping[str, object]) -> None:
    if changed := [name for name in first if first[name] != last[name]]:
        raise SuiteError(
            f"{app.name}: {', '.join(changed)} changed between launches, so they cannot be pooled. "
            "Keep the machine as it is, and run again.",
            EXIT_CODES["NOT_COMPARABLE"],
        )
