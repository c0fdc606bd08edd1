"""These scenarios time how fast the terminal accepts a fixture from `cat`, parsed or not."""

import tempfile

from terminalbench.emulator import timers
from terminalbench.emulator.context import ScenarioContext, rate
from terminalbench.emulator.payloads import LINE_COUNT, LINES, fixture

BYTES = "org.terminalbench.render.throughput.bytes"
_LINES = "org.terminalbench.render.throughput.lines"
SCROLL = "org.terminalbench.scroll.proxy"

_BACKEND = "zsh-timer"
_TIMEOUTS_PER_FIXTURE = 8
"""How many reply timeouts one fixture may take."""


def throughput(context: ScenarioContext) -> None:
    _prepare(context)
    for variant, line in LINES.items():
        with context.series(f"render-throughput {variant}"):
            seconds = _time_cat(context, variant)
            for profile, amount in ((BYTES, len(line) * LINE_COUNT / 1e6), (_LINES, LINE_COUNT)):
                context.add(
                    profile, seconds, backend=_BACKEND, variant=variant, convert=rate(amount)
                )


def scroll(context: ScenarioContext) -> None:
    _prepare(context)
    with context.series("scroll-proxy"):
        trials = [seconds * 1e3 for seconds in _time_cat(context, "plain")]
        context.add(SCROLL, trials, backend=_BACKEND)


def _prepare(context: ScenarioContext) -> None:
    context.require_terminal()
    timers.require(timers.ZSH)


def _time_cat(context: ScenarioContext, variant: str) -> list[float]:
    with tempfile.NamedTemporaryFile(prefix="tbench-") as file:
        file.write(fixture(variant))
        file.flush()

        def trial() -> float:
            context.drain()
            limit = _TIMEOUTS_PER_FIXTURE * context.settings.reply_timeout
            [seconds] = timers.time_with_zsh(
                ["cat", file.name], 1, context.tty.descriptor_for_child(), limit
            )
            context.check_size()
            return seconds

        return context.repeat(trial)
