"""This scenario times parsing, up to the terminal's reply to a query behind the payload."""

import math
import time
from functools import partial

from terminalbench.emulator.context import OUR_BACKEND, ScenarioContext, rate
from terminalbench.emulator.errors import Skip
from terminalbench.emulator.tty import QueryReply, Tty
from terminalbench.emulator.workloads import Workload, check_window

PROFILE = "tbench.emulator.parsed-throughput"

# Long enough that one frame or one input delay is a small part of a sample.
_SAMPLE_SECONDS = 0.25
_MOST_BYTES = 128_000_000


def measure(context: ScenarioContext) -> None:
    context.tty.catch_up()
    check_window(context.size)
    for workload in context.workloads:
        with context.series(f"parsed-throughput {workload.name}"):
            context.check_size()
            sample = _calibrated(context, workload)
            context.add(
                PROFILE,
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
