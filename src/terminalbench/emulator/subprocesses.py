"""The suite runs other programs with limits on time and output, and leaves none behind."""

import os
import signal
import subprocess
import tempfile
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from terminalbench.emulator.errors import Skip
from terminalbench.reports.values import shorten

MOST_OUTPUT = 64 * 2**20


def output_of(
    argv: Sequence[str | Path],
    *,
    seconds: float,
    name: str | None = None,
    detached: bool = False,
    descriptors: Sequence[int] = (),
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
) -> bytes:
    """Return a program's output. Raises Skip unless it exits with 0 in time.

    `detached` keeps it off our terminal.
    """
    name = name or os.path.basename(argv[0])
    with tempfile.TemporaryFile() as errors:
        try:
            child = subprocess.Popen(
                argv,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=errors,
                pass_fds=descriptors,
                cwd=cwd,
                env={**os.environ, **(env or {})},
                start_new_session=detached,
                process_group=None if detached else 0,
            )
        except OSError as error:
            raise Skip(f"{name} could not be started ({error.strerror})") from None
        late = threading.Event()

        def give_up() -> None:
            late.set()
            end_group(child.pid)

        timer = threading.Timer(seconds, give_up)
        timer.daemon = True
        with child:
            try:
                timer.start()
                assert child.stdout
                output = child.stdout.read(MOST_OUTPUT + 1)
                if len(output) > MOST_OUTPUT:
                    raise Skip(f"{name} printed more than {MOST_OUTPUT >> 20} MiB")
                child.wait()
            finally:
                timer.cancel()
                if child.returncode is None:
                    end_group(child.pid)
        if late.is_set():
            raise Skip(f"{name} did not finish within {seconds:g} s")
        if child.returncode:
            errors.seek(max(0, errors.seek(0, os.SEEK_END) - 4096))
            said = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
            detail = f" ({shorten(said, 200)})" if said else ""
            raise Skip(f"{name} exited with {child.returncode}{detail}")
        return output


def tool_output(*argv: str) -> str:
    """Return what a system tool prints, or nothing if it is missing or fails."""
    try:
        output = output_of(argv, seconds=10, detached=True, env={"LC_ALL": "C"})
    except Skip:
        return ""
    return output.decode(errors="replace").strip()


def end_group(leader: int, number: int = signal.SIGKILL) -> None:
    with suppress(ProcessLookupError, PermissionError):  # macOS says the second of a zombie.
        os.killpg(leader, number)
