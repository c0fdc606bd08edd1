"""This shows trials as they run: live on a terminal, and as plain lines anywhere else."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING

from terminalbench.cli.results import why
from terminalbench.core import console
from terminalbench.runs.rows import Row, Slot
from terminalbench.runs.run import Watch

if TYPE_CHECKING:
    from rich.console import RenderableType

_RUNNING_SHOWN = 8


def watcher(mode: str, *, as_json: bool) -> Watch:
    if mode == "none":
        console.quieten()
    elif mode == "auto" and sys.stderr.isatty() and (as_json or sys.stdout.isatty()):
        return _live
    return partial(_plain, shown=mode != "none", to_stderr=as_json)


class _Lines:
    """This prints a line for each trial that ends."""

    def __init__(self, total: int, shown: bool, to_stderr: bool) -> None:
        self._total, self._shown, self._to_stderr = total, shown, to_stderr
        self._done = 0

    def started(self, slot: Slot) -> None:
        pass

    def finished(self, row: Row) -> None:
        self._done += 1
        if self._shown:
            name = console.one_line(row.task_id) + (f" #{row.attempt}" if row.attempt > 1 else "")
            count = f"[{self._done}/{self._total}]"
            line = (
                f"{count} {row.outcome:<5} {name} ({row.metrics.seconds.total:.1f} s)  {why(row)}"
            )
            # A reader that has gone is no reason to stop a run.
            with suppress(BrokenPipeError):
                print(line.rstrip(), file=sys.stderr if self._to_stderr else sys.stdout, flush=True)


@contextmanager
def _plain(total: int, *, shown: bool, to_stderr: bool) -> Iterator[_Lines]:
    yield _Lines(total, shown, to_stderr)


class _Display:
    """This draws the counts so far, and the trials under way."""

    def __init__(self, total: int) -> None:
        self._total = total
        self._began = time.monotonic()
        self._running: dict[Slot, float] = {}
        self._counts = {"pass": 0, "fail": 0, "error": 0}

    def started(self, slot: Slot) -> None:
        self._running[slot] = time.monotonic()

    def finished(self, row: Row) -> None:
        self._running.pop((row.task_id, row.attempt), None)
        self._counts[row.outcome] += 1

    def __rich__(self) -> "RenderableType":
        from rich.console import Group
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        now, counts = time.monotonic(), self._counts
        done = sum(counts.values())
        status = Text.assemble(
            f"{done}/{self._total}  ",
            (f"{counts['pass']} passed", "green"),
            (f"  {counts['fail']} failed", "red" if counts["fail"] else "dim"),
            (f"  {counts['error']} errors", "yellow" if counts["error"] else "dim"),
            f"  {_clock(now - self._began)}",
        )
        top = Table.grid(padding=(0, 1))
        top.add_row(ProgressBar(self._total or 1, done, width=24), status)
        running = list(self._running.items())  # This is drawn from another thread.
        lines = [
            f"  {_clock(now - since)}  {console.one_line(task)}" + (f" #{n}" if n > 1 else "")
            for (task, n), since in running[:_RUNNING_SHOWN]
        ]
        if len(running) > _RUNNING_SHOWN:
            lines.append(f"  and {len(running) - _RUNNING_SHOWN} more")
        return Group(top, *(Text(line, "dim", no_wrap=True, overflow="ellipsis") for line in lines))


@contextmanager
def _live(total: int) -> Iterator[_Display]:
    from rich.console import Console
    from rich.live import Live

    display = _Display(total)
    with Live(display, console=Console(stderr=True), transient=True, redirect_stdout=False):
        yield display


def _clock(seconds: float) -> str:
    return f"{int(seconds) // 60}:{int(seconds) % 60:02}"
