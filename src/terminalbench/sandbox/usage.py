"""Adding up the disk space of a sandbox's files, from what `find` prints of them."""

from contextlib import suppress

FIND_FORMAT = "%b %n %y\\n"
FILE_BYTES = 4096
"""Each file counts as at least this, since a disk can also run out of inodes."""


class DiskUsage:
    """Adds up a stream of lines in `FIND_FORMAT`."""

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
