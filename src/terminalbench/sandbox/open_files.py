"""Each live sandbox holds a few descriptors, and macOS starts a program with room for 256."""

import resource
from contextlib import suppress


def allow_open_files() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = min(hard, 65536) if 0 < hard < 2**31 else 10240
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
