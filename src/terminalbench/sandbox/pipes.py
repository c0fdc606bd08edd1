"""The event loop serves a local process's standard streams through these pipes."""

import asyncio
import fcntl
import os
import struct
import sys
import termios
from contextlib import suppress

from terminalbench.sandbox.protocol import Sink

_CHUNK = 65536
_WIDE = 2**20


class Pipes:
    """These pipes write a child's input without blocking, and pass its output to sinks."""

    def __init__(self, stdout: Sink, stderr: Sink | None) -> None:
        self._loop = asyncio.get_running_loop()
        self._unsent = bytearray()
        self._closing = False
        self._sinks: dict[int, Sink] = {}
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        self._input: int | None = writer
        output = self._open(stdout)
        self.child_ends = (reader, output, self._open(stderr) if stderr else output)

    @property
    def open(self) -> bool:
        return bool(self._sinks)

    def handed_over(self) -> None:
        for descriptor in set(self.child_ends):
            os.close(descriptor)

    def write(self, data: bytes) -> None:
        if len(data) > _WIDE and self._input is not None and sys.platform == "linux":
            with suppress(OSError):  # A wider pipe takes it in fewer turns of the loop.
                fcntl.fcntl(self._input, fcntl.F_SETPIPE_SZ, _WIDE)
        self._unsent += data
        self._send()

    def close_input(self) -> None:
        self._closing = True
        self._send()

    def drain(self) -> None:
        """Deliver what an ended process wrote, and discard what its children write from now on.

        The pipes stay open, since closing them would kill a background server with SIGPIPE.
        """
        self._drop_input()
        for descriptor, sink in self._sinks.items():
            [waiting] = struct.unpack("i", fcntl.ioctl(descriptor, termios.FIONREAD, b"\0" * 4))
            if waiting:
                sink(os.read(descriptor, waiting))
            self._sinks[descriptor] = lambda _: None

    def close(self) -> None:
        self._drop_input()
        for descriptor in list(self._sinks):
            self._drop_output(descriptor)

    def _open(self, sink: Sink) -> int:
        reader, writer = os.pipe()
        os.set_blocking(reader, False)
        self._sinks[reader] = sink
        self._loop.add_reader(reader, self._receive, reader)
        return writer

    def _receive(self, descriptor: int) -> None:
        try:
            data = os.read(descriptor, _CHUNK)
        except BlockingIOError:
            return
        if data:
            self._sinks[descriptor](data)
        else:
            self._drop_output(descriptor)

    def _send(self) -> None:
        if self._input is None:
            self._unsent.clear()
            return
        try:
            while self._unsent:
                del self._unsent[: os.write(self._input, self._unsent[:_WIDE])]
        except BlockingIOError:
            self._loop.add_writer(self._input, self._send)
            return
        except BrokenPipeError:
            self._closing = True
        self._loop.remove_writer(self._input)
        if self._closing:
            self._drop_input()

    def _drop_input(self) -> None:
        if self._input is not None:
            self._loop.remove_writer(self._input)
            os.close(self._input)
            self._input = None

    def _drop_output(self, descriptor: int) -> None:
        self._loop.remove_reader(descriptor)
        os.close(descriptor)
        del self._sinks[descriptor]
