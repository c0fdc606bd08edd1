"""This scenario times the terminal's reply to a query, when idle and amid heavy output."""

import time
from collections.abc import Callable
from functools import partial
from itertools import cycle, islice
from random import Random
from statistics import median

from terminalbench.emulator.context import OUR_BACKEND, ScenarioContext
from terminalbench.emulator.scenarios.parsed import check_cursor
from terminalbench.emulator.tty import Tty
from terminalbench.emulator.workloads import Workload, built_in, check_window

TYPICAL = "tbench.emulator.response-time"
_TAIL = "tbench.emulator.response-tail"

QUERIES = 20
"""One trial makes this many queries."""

# In blocks of 32 KiB. The lead fills the terminal's buffers. The trail keeps up the pressure until
# the last reply, and is bounded for a terminal that buffers without limit.
_LEAD, _BETWEEN, _TRAIL = 32, 4, 64


def measure(context: ScenarioContext) -> None:
    context.tty.catch_up()
    with context.series("response-time idle"):
        _record(context, "idle", "1.0.0", partial(_idle, context.tty, Random(0)))
    with context.series("response-time loaded"):
        check_window(context.size)
        workload = built_in("ascii", context.size)
        _record(context, "loaded", workload.version, partial(_loaded, context, workload))


def _record(
    context: ScenarioContext, variant: str, version: str, probe: Callable[[], list[float]]
) -> None:
    batches: list[list[float]] = []

    def trial() -> float:
        batches.append([seconds * 1e3 for seconds in probe()])
        return median(batches[-1])

    medians = context.repeat(trial)
    timed = batches[-len(medians) :]
    # Slow replies are what is being measured, so none is an outlier.
    add = partial(
        context.add,
        backend=OUR_BACKEND,
        variant=variant,
        drop_outliers=False,
        workload_version=version,
    )
    add(TYPICAL, medians)
    add(_TAIL, [max(batch) for batch in timed])


def _idle(tty: Tty, rng: Random) -> list[float]:
    tty.catch_up()
    waits = []
    for _ in range(QUERIES):
        time.sleep(rng.uniform(0.002, 0.018))  # Uneven, so as not to fall in step with frames.
        reply = tty.reply(tty.ask())
        waits.append(reply.arrived - reply.asked)
    return waits


def _loaded(context: ScenarioContext, workload: Workload) -> list[float]:
    tty, stream = context.tty, cycle(workload.blocks)
    lead = b"".join(islice(stream, _LEAD))
    # Each ends with one more mark on the tally, so every reply has a cursor of its own.
    stretches = [b"".join(islice(stream, _BETWEEN)) + b"\x1b8x\x1b7" for _ in range(QUERIES)]
    with tty.raw_output():
        tty.restore()
        tty.write(workload.setup)
        tty.catch_up()
        tty.write(lead)
        queries = []
        for stretch in stretches:
            tty.write(stretch)
            queries.append(tty.ask())
        for block in islice(stream, _TRAIL):
            if tty.is_answered:
                break
            tty.write(block)
        replies = [tty.reply(query) for query in queries]
    context.check_size()
    for marks, reply in enumerate(replies, 1):
        check_cursor(reply, (1, marks + 1))
    return [reply.arrived - reply.asked for reply in replies]
