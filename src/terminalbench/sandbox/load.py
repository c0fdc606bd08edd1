"""Reading a sandbox's use of the CPUs from the kernel's files."""

import re
from collections import Counter
from collections.abc import Mapping

from terminalbench.sandbox.protocol import Load

MAX_FILE = 512
"""Bytes of each file that are needed."""

_TICKS_PER_SECOND = 100  # USER_HZ, which is the same on every architecture that we run on.
_OF_A_THREAD = re.compile(r"/proc/(\d+)/task/(\d+)/(stat|schedstat)")


def parse_load(files: Mapping[str, str]) -> Load:
    """`files` has, by path, `/proc/stat`, each thread's `stat` and `schedstat`, and the `cpu.stat`
    or `cpuacct.usage` of the sandbox's control groups if it has any."""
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
