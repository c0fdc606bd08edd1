"""This module starts a supervisor. It imports little, so that a command can do that first."""

import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import terminalbench
from terminalbench.core.paths import cache_dir
from terminalbench.sandbox.native.identity import Identity
from terminalbench.sandbox.open_files import allow_open_files

_BOOT = (
    "import sys; sys.path.append({source!r}); "
    "from terminalbench.sandbox.native.supervisor_main import main; main{args!r}"
)


class Launched(NamedTuple):
    """This is a supervisor's process that has been started, with its folder and socket."""

    directory: Path
    channel: socket.socket
    process: "subprocess.Popen[bytes]"


_ahead: list[Launched] = []


@contextmanager
def launched_ahead() -> Iterator[None]:
    """Start a supervisor now, on another core, for the first `launch` within this block."""
    _ahead.append(launch(Identity.discover()))
    try:
        yield
    finally:
        while _ahead:
            unused = _ahead.pop()
            unused.channel.close()
            unused.process.wait()


def launch(identity: Identity) -> Launched:
    if _ahead:
        return _ahead.pop()
    allow_open_files()
    directory = cache_dir() / "sandboxes" / os.urandom(6).hex()
    ours, theirs = socket.socketpair()
    with theirs:
        boot = _BOOT.format(
            source=str(Path(terminalbench.__file__).parent.parent),
            args=(theirs.fileno(), str(directory), identity.id_maps),
        )
        process = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", boot],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env={"PATH": os.pathsep.join([*os.defpath.split(os.pathsep), *os.get_exec_path()])},
            pass_fds=[theirs.fileno()],
            start_new_session=True,  # Ctrl-C is for the harness, which then closes us.
        )
    return Launched(directory, ours, process)
