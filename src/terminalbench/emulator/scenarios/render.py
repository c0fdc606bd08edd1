"""How fast the terminal accepts a fixture from `cat`. It need not have parsed any of it by then."""

import tempfile

from terminalbench.emulator import timers
from terminalbench.emulator.bench import Bench, rate
from terminalbench.emulator.fixtures import LINE_COUNT, LINES, fixture

BYTES = "org.terminalbench.render.throughput.bytes"
_LINES = "org.terminalbench.render.throughput.lines"
SCROLL = "org.terminalbench.scroll.proxy"

_BACKEND = "zsh-timer"
_PATIENCE = 8
"""How many reply timeouts one fixture may take."""


def throughput(bench: Bench) -> None:
    _prepare(bench)
    for variant, line in LINES.items():
        with bench.series(f"render-throughput {variant}"):
            seconds = _time_cat(bench, variant)
            for profile, amount in ((BYTES, len(line) * LINE_COUNT / 1e6), (_LINES, LINE_COUNT)):
                bench.add(profile, seconds, backend=_BACKEND, variant=variant, convert=rate(amount))


def scroll(bench: Bench) -> None:
    _prepare(bench)
    with bench.series("scroll-proxy"):
        trials = [seconds * 1e3 for seconds in _time_cat(bench, "plain")]
        bench.add(SCROLL, trials, backend=_BACKEND)


def _prepare(bench: Bench) -> None:
    bench.require_terminal()
    timers.require(timers.ZSH)


def _time_cat(bench: Bench, variant: str) -> list[float]:
    with tempfile.NamedTemporaryFile(prefix="tbench-") as file:
        file.write(fixture(variant))
        file.flush()

        def trial() -> float:
            bench.drain()
            limit = _PATIENCE * bench.settings.reply_timeout
            [seconds] = timers.time_with_zsh(["cat", file.name], 1, bench.tty.lend(), limit)
            bench.check_size()
            return seconds

        return bench.repeat(trial)
