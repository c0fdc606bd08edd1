"""The supervisor lists a sandbox's processes here, and misses none that is between two states."""

import os
import time
from contextlib import suppress

from terminalbench.sandbox.protocol import MAX_COMMAND_LINE

_LOOKS, _BETWEEN_LOOKS = 50, 0.005
_PF_EXITING, _PF_KTHREAD = 0x4, 0x200000


def command_lines(root: str) -> list[str]:
    """A live process that shows no command line is listed as `ps` lists it: `[name]`."""
    listed: dict[str, str] = {}
    for left in reversed(range(_LOOKS)):
        pids = [pid for pid in os.listdir(f"{root}/proc") if pid.isdigit() and pid not in listed]
        found = {pid: _command_line(f"{root}/proc/{pid}", may_wait=left > 0) for pid in pids}
        listed |= {pid: line for pid, line in found.items() if line is not None}
        if all(found.values()):  # One that has ended may have left a child, as a daemon does.
            break
        if None in found.values():
            time.sleep(_BETWEEN_LOOKS)
    return list(filter(None, listed.values()))


def _command_line(folder: str, *, may_wait: bool) -> str | None:
    """It is empty if the process has ended, and None in the middle of an exec."""
    with suppress(OSError, IndexError, ValueError):
        raw = _start_of(f"{folder}/cmdline")
        if line := raw.replace("\0", " ").strip():
            return line
        name, _, rest = _start_of(f"{folder}/stat").partition("(")[2].rpartition(")")
        fields = rest.split()
        state, flags, threads = fields[0], int(fields[6]), int(fields[17])
        if flags & _PF_KTHREAD:
            return ""
        if state in "ZX" or flags & _PF_EXITING:
            return f"[{name}]" if threads > 1 else ""  # Only its first thread may have ended.
        return None if may_wait and not raw else f"[{name}]"
    return ""


def _start_of(path: str) -> str:
    # Not cmdline's whole length: a process decides that itself.
    with open(path, "rb") as file:
        return file.read(MAX_COMMAND_LINE).decode(errors="replace")
