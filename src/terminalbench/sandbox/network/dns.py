"""This module reads a sandbox's DNS questions, and answers those for addresses."""

import re
import struct
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from terminalbench.tasks.network import Address

PORT = 53
A, AAAA = 1, 28
SERVER_FAILED, NO_SUCH_NAME = 2, 3

_HEADER = 12
_MOST_ANSWERS = 8  # They fit a datagram of 512 bytes.
_SECONDS_TO_LIVE = 30


class Question(NamedTuple):
    """A DNS query asks for this name and type of record."""

    name: str
    kind: int
    start: bytes
    """The query, up to the end of its question."""

    def answer(self, addresses: Sequence[Address] = (), *, error: int = 0) -> bytes:
        """`addresses` are IPv4 addresses."""
        addresses = addresses[:_MOST_ANSWERS]
        header = self.start[:2] + struct.pack("!HHHxxxx", 0x8180 | error, 1, len(addresses))
        record = struct.pack("!HHHIH", 0xC000 | _HEADER, A, 1, _SECONDS_TO_LIVE, 4)
        return header + self.start[_HEADER:] + b"".join(record + a.packed for a in addresses)


def question_in(query: bytes) -> Question | None:
    labels, at = [], _HEADER
    with suppress(IndexError, struct.error):
        while size := query[at]:
            labels.append(query[at + 1 : at + 1 + size].lower())
            at += 1 + size
        [kind] = struct.unpack_from("!Hxx", query, at + 1)
        if at < _HEADER + 255 and all(re.fullmatch(rb"[a-z0-9_-]{1,63}", part) for part in labels):
            return Question(b".".join(labels).decode(), kind, query[: at + 5])
    return None
