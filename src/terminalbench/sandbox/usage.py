"""These parsers measure a sandbox's use of disk and CPU.

The native supervisor imports this module, so it must stay light.
"""

import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress

from terminalbench.sandbox.protocol import Load

FIND_FORMAT = "%b %n %y\\n"
FILE_BYTES = 4096
"""Each file counts as at least this, since a disk can also run out of inodes."""

MAX_FILE = 512
"""`parse_load` needs this many bytes of each file."""

_TICKS_PER_SECOND = 100  # USER_HZ, which is the same on every architecture that we run on.
_OF_A_THREAD = re.compile(r"/proc/(\d+)/task/(\d+)/(stat|schedstat)")


class DiskUsage:
    """This sink adds up disk space from the lines that `find` prints in `FIND_FORMAT`."""

    def __init__(self) -> None:
        self.bytes = 0
        self._rest = b""

    def __call__(self, data: bytes) -> None:
        *lines, self._rest = (self._rest[:100] + data).split(b"\n")
        for line in lines:
            with suppress(ValueError):
                blocks, links, kind = line.split()
                names = 1 if kind == b"d" else max(int(links), 1)
                self.bytes += max(int(blocks) * 512, FILE_BYTES) // names


def parse_load(files: Mapping[str, str]) -> Load:
    """Read a sandbox's use of the CPUs from the kernel's files.

    `files` has, by path, `/proc/stat`, each thread's `stat` and `schedstat`, and the `cpu.stat` or
    `cpuacct.usage` of the sandbox's control groups if it has any.
    """
    runnable = ticks = machine = 0
    grouped: float | None = None
    activity: Counter[int] = Counter()
    for path, text in files.items():
        thread = _OF_A_THREAD.fullmatch(path)
        fields = text.rpartition(")")[2].split()
        if thread and thread[3] == "schedstat":
            activity[int(thread[1])] += _total(fields[:1])
        elif thread:
            runnable += fields[:1] == ["R"]
            # Every thread repeats the time of its process's ended children.
            spent = _total(fields[11 : 15 if thread[1] == thread[2] else 13])
            ticks += spent
            activity[int(thread[1])] += spent
        elif path == "/proc/stat":
            words = text.split()
            machine = _total(words[1:4] + words[6:9])
        elif path.endswith("cpuacct.usage") and fields:
            grouped = (grouped or 0) + _total(fields[:1]) / 1e9
        elif fields[:1] == ["usage_usec"]:
            grouped = (grouped or 0) + _total(fields[1:2]) / 1e6
    del activity[1]  # It also reaps what the tests leave.
    used = ticks / _TICKS_PER_SECOND if grouped is None else grouped
    return Load(used, runnable, machine / _TICKS_PER_SECOND, dict(activity))


def _total(words: list[str]) -> int:
    return sum(int(word) for word in words if word.isascii() and word.isdigit())
