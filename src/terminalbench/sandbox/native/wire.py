"""The harness and its supervisor exchange pickles, which is safe since both ends are ours."""

import os
import pickle
import socket
import struct
from collections.abc import Sequence
from typing import Any

_LENGTH = struct.Struct("Q")
_MAX_DESCRIPTORS = 8


def send(channel: socket.socket, message: object, descriptors: Sequence[int] = ()) -> None:
    body = pickle.dumps(message)
    socket.send_fds(channel, [_LENGTH.pack(len(body))], descriptors)
    channel.sendall(body)


def receive(channel: socket.socket) -> tuple[Any, list[int]]:
    """Raises EOFError when the other end is gone."""
    header, descriptors, _, _ = socket.recv_fds(channel, _LENGTH.size, _MAX_DESCRIPTORS)
    if not header:
        raise EOFError
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    body = bytearray(*_LENGTH.unpack(header))
    missing = memoryview(body)
    while missing:
        count = channel.recv_into(missing)
        if not count:
            raise EOFError
        missing = missing[count:]
    return pickle.loads(body), descriptors
