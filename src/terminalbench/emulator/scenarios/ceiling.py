"""This scenario measures the most that our writer and a PTY deliver to a reader that only reads."""

import os
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from functools import partial

from terminalbench.emulator.context import OUR_BACKEND, ScenarioContext, rate
from terminalbench.emulator.errors import Skip
from terminalbench.emulator.payloads import fixture
from terminalbench.emulator.tty import Tty

PROFILE = "tbench.emulator.pty-ceiling"


def measure(context: ScenarioContext) -> None:
    payload = fixture("plain")
    with null_terminal(context.settings.reply_timeout) as tty:
        # Parsed throughput is written raw, and the protocol's fixtures cooked.
        for variant, mode in (("raw", tty.raw_output), ("cooked", nullcontext)):
            with context.series(f"pty-ceiling {variant}"), mode():
                context.add(
                    PROFILE,
                    context.repeat(partial(time_write, tty, payload)),
                    backend=OUR_BACKEND,
                    variant=variant,
                    convert=rate(len(payload) / 1e6),
                )


def time_write(tty: Tty, payload: bytes) -> float:
    started = time.perf_counter()
    tty.write_blocking(payload)
    return time.perf_counter() - started


@contextmanager
def null_terminal(timeout: float) -> Iterator[Tty]:
    with ExitStack() as stack:
        try:
            master, slave = os.openpty()
        except OSError as error:
            raise Skip(f"no PTY could be opened ({error.strerror})") from None
        stack.callback(os.close, master)
        stack.callback(os.close, slave)
        nowhere = subprocess.DEVNULL
        reader = subprocess.Popen(["cat"], stdin=master, stdout=nowhere, stderr=nowhere)
        stack.enter_context(reader)
        stack.callback(reader.kill)
        yield stack.enter_context(closing(Tty(os.ttyname(slave), timeout)))
