"""This handles our own process while it runs sandboxes: its signals and its command line."""

import asyncio
import gc
import os
import signal
import sys
from collections.abc import Coroutine
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")

_ARG_START = 45  # Of the fields after the name in /proc/self/stat.


def run_interruptibly(work: Coroutine[Any, Any, T]) -> T:
    """The first Ctrl-C cancels `work`, which cleans up. The second leaves that to the sandboxes."""

    async def guarded() -> T:
        task = asyncio.create_task(work)
        heard = False

        def interrupt() -> None:
            nonlocal heard
            if heard:
                os._exit(130)
            heard = True
            task.cancel()

        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                asyncio.get_running_loop().add_signal_handler(number, interrupt)
        return await task

    gc.freeze()  # What was imported stays, so no collection need look at it.
    try:
        return asyncio.run(guarded())
    except asyncio.CancelledError:
        raise KeyboardInterrupt from None


def hide_from_process_list(secret: str | None) -> None:
    """Overwrite a key that was given as an argument, which `ps` would show to every user."""
    if not secret or sys.platform != "linux":
        return
    encoded = os.fsencode(secret)
    with suppress(OSError), open("/proc/self/mem", "r+b", buffering=0) as memory:
        start = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[_ARG_START])
        arguments = Path("/proc/self/cmdline").read_bytes()
        for before in (b"\0", b"="):
            hidden = before + b"*" * len(encoded) + b"\0"
            arguments = arguments.replace(before + encoded + b"\0", hidden)
        memory.seek(start)
        memory.write(arguments)
