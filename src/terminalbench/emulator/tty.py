"""This module writes to a terminal at full speed, and matches its replies to our queries."""

import errno
import os
import re
import select
import signal
import termios
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any, NamedTuple, NoReturn

from terminalbench.emulator.errors import Skip, first_interrupt_held, interrupted_twice

ALTERNATE_SCREEN = b"\x1b[?1049h\x1b[2J\x1b[H"
BEGIN_FRAME, END_FRAME = b"\x1b[?2026h", b"\x1b[?2026l"
# Undoes what a payload may have set, wherever it was cut off. Unlike a full reset, it spares the
# user's scrollback.
RESTORE = (
    b"\x18\x1b\\"  # Ends an unfinished sequence.
    b"\x1b[?2026l"
    # Entering first makes leaving harmless on either screen, and hides that margins and origin
    # mode move the cursor.
    b"\x1b[?1049h\x1b[r\x1b[?6l\x1b[?1049l"
    b"\x1b[0m\x0f\x1b(B\x1b[4l\x1b[?7h\x1b[?25h"
    b"\x1b>\x1b[?1l\x1b[?1000l\x1b[?1002l\x1b[?1003l\x1b[?1004l\x1b[?1006l\x1b[?2004l"
)

_WHERE = b"\x1b[6n"
_REPLY = re.compile(rb"(?:\x1b\[|\x9b)(?:(\d{1,5});(\d{1,5})R|\?2026;(\d)\$y)")
_LONGEST_REPLY = 16
_CHUNK = 256 * 1024
_IS_IN_FRAME = b"\x1b[?2026$p"
_SYNC_SECONDS = 1.0
_HELD_SECONDS = 0.08
"""Terminals end a frame by themselves after 0.1 s or more."""
_LAST_WAIT = 0.2
_INPUT, _OUTPUT, _LOCAL, _CHARACTERS = 0, 1, 3, 6


class Size(NamedTuple):
    """A window's size is counted in character cells."""

    columns: int
    rows: int

    def __str__(self) -> str:
        return f"{self.columns}x{self.rows}"


class QueryReply(NamedTuple):
    """A reply gives the cursor's position, with the times of the query and of its answer."""

    asked: float
    arrived: float
    cursor: tuple[int, int]
    """Row and column, from 1."""


class Tty:
    """A Tty writes to a terminal device and queries it.

    Terminals reply in order, so reply n belongs to query n however late it comes.
    """

    def __init__(self, path: str, timeout: float) -> None:
        self._reply_timeout = timeout
        # Our own descriptors: the flags of those that we inherit are shared with the shell.
        self._blocking = os.open(path, os.O_WRONLY | os.O_NOCTTY)
        self._polled = os.open(path, os.O_RDWR | os.O_NOCTTY | os.O_NONBLOCK)
        self._asked: list[float] = []
        self._replies: list[QueryReply] = []
        self._unread = b""
        self._sync_state: bytes | None = None
        self._needs_restore = False

    def close(self) -> None:
        os.close(self._blocking)
        os.close(self._polled)

    @property
    def _timeout(self) -> float:
        return _LAST_WAIT if interrupted_twice() else self._reply_timeout

    @property
    def is_foreground(self) -> bool:
        return os.tcgetpgrp(self._polled) == os.getpgrp()

    @property
    def size(self) -> Size:
        return Size(*os.get_terminal_size(self._polled))

    @property
    def is_answered(self) -> bool:
        return len(self._replies) == len(self._asked)

    def write_blocking(self, data: bytes) -> None:
        """Write as `cat` does, with the waiting left to the kernel. For the main thread only."""
        self._needs_restore = True
        rest = memoryview(data)
        before = signal.signal(signal.SIGALRM, self._stalled)
        try:
            while rest:
                signal.setitimer(signal.ITIMER_REAL, self._timeout)
                rest = rest[os.write(self._blocking, rest[:_CHUNK]) :]
                self._read()  # A terminal whose replies pile up may stop reading.
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, before)

    def write(self, data: bytes) -> None:
        """Write more slowly than `write_blocking`, but notice a reply the moment that it comes."""
        self._needs_restore = True
        self._write(data)

    def descriptor_for_child(self) -> int:
        """Return a descriptor for another program to write to."""
        self._await_room()
        self._needs_restore = True
        return self._blocking

    def ask(self) -> int:
        """Ask where the cursor is, which a terminal knows only after parsing all earlier output."""
        self._read()
        rest = _WHERE
        while rest:
            self._await_room()
            # An interrupt between sending and counting would leave the reply to the shell.
            with first_interrupt_held():
                sent = time.perf_counter()
                rest = rest[self._write_some(rest) :]
                if not rest:
                    self._asked.append(sent)
        return len(self._asked) - 1

    def reply(self, query: int) -> QueryReply:
        if not self._await_reply(query, self._timeout):
            raise Skip(
                f"the terminal did not answer within {self._timeout:g} s. "
                "If it is only slow, raise --reply-timeout"
            )
        return self._replies[query]

    def catch_up(self) -> None:
        """Return when the terminal has parsed everything and owes no reply."""
        # A mute terminal, or one that lost a query, costs this wait once and not at every call.
        if self._asked and not self._await_reply(0, self._timeout / 3):
            raise Skip(
                "the terminal does not answer cursor position queries "
                f"(we waited {self._timeout / 3:.3g} s). If it is only slow, raise --reply-timeout"
            )
        if self._asked and not self._await_reply(len(self._asked) - 1, 2 * self._timeout):
            raise Skip("the terminal never answered an earlier query")
        self.reply(self.ask())

    def probe_synchronized_output(self) -> str:
        # Some terminals print the end of this query, hence the erased line. The second query
        # saves the wait in those that ignore the first.
        self._write(_IS_IN_FRAME + b"\r\x1b[K")
        self._await_reply(self.ask(), _SYNC_SECONDS)
        return {None: "no_reply", b"0": "unsupported"}.get(self._sync_state, "supported")

    def holds_frames(self) -> bool:
        """Find out whether the terminal holds back output during a frame.

        One that does either says that it is in a frame, or keeps even its replies back.
        """
        idle = self.reply(self.ask())
        self.write(BEGIN_FRAME + _IS_IN_FRAME)
        query = self.ask()
        is_held = not self._await_reply(query, _HELD_SECONDS + 3 * (idle.arrived - idle.asked))
        self.write(END_FRAME)
        self.reply(query)
        return is_held or self._sync_state == b"1"

    def restore(self) -> None:
        if self._needs_restore:
            self._write(RESTORE)
            self._needs_restore = False

    @contextmanager
    def quiet_input(self) -> Iterator[None]:
        """Replies and stray keys are not echoed, and keys cannot pause or suspend the run."""
        with self._changed_modes() as modes:
            modes[_INPUT] &= ~termios.IXON
            # Without NOFLSH, Ctrl-C would throw away queries and replies that we have counted.
            modes[_LOCAL] &= ~(termios.ECHO | termios.ICANON | termios.TOSTOP | termios.IEXTEN)
            modes[_LOCAL] |= termios.NOFLSH | termios.ISIG
            modes[_CHARACTERS][termios.VMIN], modes[_CHARACTERS][termios.VTIME] = 1, 0
            modes[_CHARACTERS][termios.VSUSP] = os.fpathconf(self._polled, "PC_VDISABLE")
            termios.tcsetattr(self._polled, termios.TCSANOW, modes)
            termios.tcflush(self._polled, termios.TCIFLUSH)
            try:
                yield
            finally:
                with suppress(termios.error):
                    termios.tcflush(self._polled, termios.TCIFLUSH)

    @contextmanager
    def raw_output(self) -> Iterator[None]:
        """Stop the kernel turning LF into CR LF, which is slower than a fast terminal's parser."""
        with self._changed_modes() as modes:
            modes[_OUTPUT] &= ~termios.OPOST
            termios.tcsetattr(self._polled, termios.TCSANOW, modes)
            yield

    @contextmanager
    def _changed_modes(self) -> Iterator[list[Any]]:
        before = termios.tcgetattr(self._polled)
        try:
            yield termios.tcgetattr(self._polled)
        finally:
            with suppress(termios.error):  # The window was closed.
                termios.tcsetattr(self._polled, termios.TCSANOW, before)

    def _write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            self._await_room()
            rest = rest[self._write_some(rest) :]

    def _write_some(self, data: bytes | memoryview) -> int:
        try:
            return os.write(self._polled, data)
        except BlockingIOError:
            return 0

    def _await_room(self) -> None:
        deadline = time.perf_counter() + self._timeout
        while not self._wait(deadline, for_room=True):
            if time.perf_counter() >= deadline:
                self._stalled()

    def _await_reply(self, query: int, seconds: float) -> bool:
        deadline = self._asked[query] + seconds
        while len(self._replies) <= query:
            self._wait(deadline)
            if time.perf_counter() >= deadline:
                break
        return len(self._replies) > query

    def _wait(self, deadline: float, *, for_room: bool = False) -> bool:
        """Wait for input, or for room to write. Return True if there is room."""
        left = max(0, deadline - time.perf_counter())
        # Not `poll`, which macOS does not support on /dev/tty.
        polled = [self._polled]
        readable, writable, _ = select.select(polled, polled if for_room else [], [], left)
        if readable:
            self._read()
        return bool(writable)

    @first_interrupt_held()  # Or a reply would be read but never counted.
    def _read(self) -> None:
        try:
            data = os.read(self._polled, 65536)
        except BlockingIOError:
            return
        arrived = time.perf_counter()
        if not data:
            raise OSError(errno.EIO, "The terminal was closed")
        self._unread += data
        end = 0
        for match in _REPLY.finditer(self._unread):
            row, column, sync_state = match.groups()
            end = match.end()
            if sync_state:
                self._sync_state = sync_state
            elif not self.is_answered:
                asked = self._asked[len(self._replies)]
                self._replies.append(QueryReply(asked, arrived, (int(row), int(column))))
        self._unread = self._unread[end:][-_LONGEST_REPLY:]

    def _stalled(self, *_: object) -> NoReturn:
        raise Skip(f"the terminal stopped reading for {self._timeout:g} s")


@contextmanager
def controlling_terminal(timeout: float) -> Iterator[Tty]:
    """Open the terminal that we run in, and restore it afterwards. Raises Skip if there is none."""
    try:
        tty = Tty("/dev/tty", timeout)
    except OSError:
        raise Skip("there is no controlling terminal. Run tbench inside the emulator") from None
    with closing(tty):
        if not tty.is_foreground:
            raise Skip(
                "tbench is a background job, which may not read the terminal. "
                "Run it in the foreground (with `timeout`, pass --foreground)"
            )
        with tty.quiet_input():
            try:
                yield tty
            finally:
                with first_interrupt_held(), suppress(Skip, OSError):
                    tty.restore()
                    tty.catch_up()  # Or a reply would be typed at the user's prompt.
