"""What the scenarios share: the terminal, the trial loop, the progress line and the rows."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import TypeVar

from terminalbench.emulator.fixtures import LINES
from terminalbench.emulator.noise import RestMeter, is_precise
from terminalbench.emulator.owner import TerminalProcess
from terminalbench.emulator.rows import Measured
from terminalbench.emulator.settings import Settings
from terminalbench.emulator.stops import Skip
from terminalbench.emulator.tty import Size, Tty
from terminalbench.emulator.workloads import Workload
from terminalbench.reports.emulator.samples import summarise

log = logging.getLogger(__name__)
T = TypeVar("T")

OUR_BACKEND = "python-writer"
_AUTO_BATCH, _AUTO_MOST = 10, 50


class Bench:
    def __init__(self, settings: Settings, tty: Tty | Skip, owner: TerminalProcess) -> None:
        self.settings = settings
        self.owner = owner
        self._tty = tty
        self.size = tty.size if isinstance(tty, Tty) else Size(0, 0)
        self.workloads: list[Workload] = []
        self.rows: list[Measured] = []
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
        """One group of trials. Progress is drawn only here, well before anything is timed."""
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
        """`take(n)` runs n trials."""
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

        tty.pour(flood)
        # Not an executor, whose threads an interrupted process would wait for.
        threading.Thread(target=run, daemon=True).start()
        while not outcome.done():
            tty.pour(flood)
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
        self.rows.append(Measured(profile, backend, variant, shell, workload_version, summary))


def rate(amount: float) -> Callable[[float], float]:
    return lambda seconds: amount / seconds
