"""This scenario times parsing, up to the terminal's reply to a query behind the payload."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

from terminalbench.emulator.context import OUR_BACKEND, ScenarioContext, rate
from terminalbench.emulator.errors import Skip
from terminalbench.emulator.tty import QueryReply, Tty
from terminalbench.emulator.workloads import CLEAR, Workload, check_window

PROFILE = "tbench.emulator.parsed-throughput"
FEATURE_PROFILE = "tbench.emulator.feature-throughput"

# Long enough that one frame or one input delay is a small part of a sample.
_SAMPLE_SECONDS = 0.25
_MOST_BYTES = 128_000_000


def measure(context: ScenarioContext) -> None:
    context.tty.catch_up()
    check_window(context.size)
    for workload in context.workloads:
        with context.series(f"parsed-throughput {workload.name}"), _tidily(context.tty, workload):
            context.check_size()
            if workload.feature:
                workload.feature.check(context.tty, context.size)
            sample = _calibrated(context, workload)
            context.add(
                FEATURE_PROFILE if workload.feature else PROFILE,
                context.repeat(partial(_trial, context, workload, sample)),
                backend=OUR_BACKEND,
                variant=workload.name,
                convert=rate(len(sample) / 1e6),
                workload_version=workload.version,
            )


def time_parsing(tty: Tty, setup: bytes, sample: bytes) -> tuple[float, QueryReply]:
    with tty.raw_output():
        tty.restore()
        tty.write_blocking(setup)
        tty.catch_up()
        started = time.perf_counter()
        tty.write_blocking(sample)
        reply = tty.reply(tty.ask())
    return reply.arrived - started, reply


def check_cursor(reply: QueryReply, expected: tuple[int, int]) -> None:
    if reply.cursor != expected:
        raise Skip(
            "the cursor check failed: it is at row {}, column {}, not row {}, column {}. "
            "The terminal dropped text or decoded it otherwise than as UTF-8, "
            "so it is not ranked".format(*reply.cursor, *expected)
        )


@contextmanager
def _tidily(tty: Tty, workload: Workload) -> Iterator[None]:
    """On the main screen, the user's prompt would otherwise come in the midst of the payload."""
    try:
        yield
    finally:
        if workload.feature and workload.feature.on_main_screen:
            with suppress(Skip, OSError):
                tty.restore()
                tty.write(CLEAR)


def _trial(context: ScenarioContext, workload: Workload, sample: bytes) -> float:
    seconds, reply = time_parsing(context.tty, workload.setup, sample)
    context.check_size()
    check_cursor(reply, workload.final_cursor)
    return seconds


def _calibrated(context: ScenarioContext, workload: Workload) -> bytes:
    passes, sample = 1, workload.sample(1)
    most = max(1, _MOST_BYTES // len(sample))
    _trial(context, workload, sample)  # The first sight of a glyph loads a font.
    while passes < most and (seconds := _trial(context, workload, sample)) < 0.8 * _SAMPLE_SECONDS:
        passes = min(most, math.ceil(passes * _SAMPLE_SECONDS / seconds))
        sample = workload.sample(passes)
    return sample
