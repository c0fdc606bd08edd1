"""Scenarios run their trials and record their result rows through a shared context."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Self, TypeVar

from terminalbench.core.json_type import Json
from terminalbench.emulator.errors import Skip
from terminalbench.emulator.noise import RestMeter, is_precise
from terminalbench.emulator.payloads import LINES
from terminalbench.emulator.settings import SuiteSettings
from terminalbench.emulator.terminal_process import TerminalProcess
from terminalbench.emulator.tty import Size, Tty
from terminalbench.emulator.workloads import Workload
from terminalbench.reports.emulator.build import result_row
from terminalbench.reports.emulator.samples import SampleSummary, summarise

log = logging.getLogger(__name__)
T = TypeVar("T")
OUR_BACKEND = "python-writer"
_AUTO_BATCH, _AUTO_MOST = 10, 50


@dataclass(frozen=True)
class MeasuredRow:
    """A measured row keeps all of its trials, so that several launches can be pooled."""

    profile: str
    backend: str
    variant: str | None
    shell: str | None
    workload_version: str | None
    summary: SampleSummary

    @property
    def key(self) -> tuple[str | None, ...]:
        return self.profile, self.backend, self.variant, self.shell, self.workload_version

    def joined(self, other: Self) -> Self:
        ours, theirs = self.summary, other.summary
        pooled = SampleSummary(ours.samples + theirs.samples, ours.outliers + theirs.outliers)
        return replace(self, summary=pooled)

    def to_json(self, *, keep_samples: bool) -> Json:
        return result_row(
            self.profile,
            self.summary,
            backend=self.backend,
            shell=self.shell,
            variant=self.variant,
            keep_samples=keep_samples,
            workload_version=self.workload_version,
        )


class ScenarioContext:
    """The context gives scenarios the terminal, the trial loop and progress, and keeps the rows."""

    def __init__(self, settings: SuiteSettings, tty: Tty | Skip, process: TerminalProcess) -> None:
        self.settings = settings
        self.process = process
        self._tty = tty
        self.size = tty.size if isinstance(tty, Tty) else Size(0, 0)
        self.workloads: list[Workload] = []
        self.rows: list[MeasuredRow] = []
        self.meter = RestMeter()
        self.shells: dict[str, str] = {}
        """The path of each shell that has a row."""
        self.warnings: list[str] = []
        self.step = ""
        self._has_worked = False

    @property
    def tty(self) -> Tty:
        return self.require_terminal()

    def require_terminal(self) -> Tty:
        if isinstance(self._tty, Skip):
            raise self._tty
        return self._tty

    @contextmanager
    def skipping(self, name: str) -> Iterator[None]:
        try:
            yield
        except Skip as reason:
            self.warnings.append(f"Skipped {name}: {reason}.")

    @contextmanager
    def series(self, name: str, *, pause: float = 0) -> Iterator[None]:
        """Run one group of trials. Progress is drawn only here, well before anything is timed."""
        with self.skipping(name):
            log.info("%s %s", self.step, name)
            self.drain()
            self.meter.rest(max(pause, self.settings.settle * self._has_worked))
            self._has_worked = True
            try:
                yield
            finally:
                with suppress(Skip, OSError):
                    self.tty.restore()

    def drain(self) -> None:
        """Let the terminal finish earlier output, if it can tell us when it has."""
        with suppress(Skip):
            self.tty.catch_up()

    def collect(self, take: Callable[[int], list[float]]) -> list[float]:
        """Warm up, then gather as many trials as --runs asks for. `take(n)` runs n trials."""
        if self.settings.warmup:
            take(self.settings.warmup)
        if self.settings.runs != "auto":
            return take(self.settings.runs)
        trials: list[float] = []
        while len(trials) < _AUTO_MOST and not is_precise(trials):
            trials += take(_AUTO_BATCH)
        return trials

    def repeat(self, trial: Callable[[], float]) -> list[float]:
        return self.collect(lambda count: [trial() for _ in range(count)])

    def under_load(self, work: Callable[[], T]) -> T:
        """Do `work` in another thread while plain text floods the terminal."""
        tty, flood = self.tty, LINES["plain"] * 1000
        outcome: Future[T] = Future()

        def run() -> None:
            try:
                outcome.set_result(work())
            except Exception as error:
                outcome.set_exception(error)

        tty.write_blocking(flood)
        # Not an executor, whose threads an interrupted process would wait for.
        threading.Thread(target=run, daemon=True).start()
        while not outcome.done():
            tty.write_blocking(flood)
        return outcome.result()

    def check_size(self) -> None:
        if self.tty.size != self.size:
            raise Skip(f"the window was resized from {self.size} to {self.tty.size}")

    def add(
        self,
        profile: str,
        trials: Sequence[float],
        *,
        backend: str,
        variant: str | None = None,
        shell: str | None = None,
        convert: Callable[[float], float] = float,
        drop_outliers: bool = True,
        workload_version: str | None = None,
    ) -> None:
        summary = summarise(trials, drop_outliers=drop_outliers, convert=convert)
        self.rows.append(MeasuredRow(profile, backend, variant, shell, workload_version, summary))


def rate(amount: float) -> Callable[[float], float]:
    return lambda seconds: amount / seconds
