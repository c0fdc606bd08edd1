"""This module speaks tmux's control mode, which mixes replies with the pane's output."""

import asyncio
import codecs
import re
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

MAX_LINE = 2**20
MAX_REPLY = 8 * 2**20

_BAD_ESCAPE = re.compile(rb"\\(?![0-3][0-7]{2})")


class ChannelClosed(Exception):
    """tmux has ended, or has refused a command because the pane is gone."""


@dataclass
class CommandReply:
    """This is tmux's reply to one command."""

    lines: deque[bytes] = field(default_factory=deque)
    """The last ones, if there were more than `MAX_REPLY` bytes."""
    failed: bool = False
    cut: bool = False


class ControlParser:
    """This parses the stream in pieces of any size, and holds a bounded amount of it."""

    def __init__(
        self, on_output: Callable[[bytes], None], on_reply: Callable[[CommandReply], None]
    ) -> None:
        self._on_output, self._on_reply = on_output, on_reply
        self._partial = b""
        self._guard: bytes | None = None
        self._reply = CommandReply()
        self._size = 0
        self.stray = b""
        """The last line that was not of the protocol, such as an error at start-up."""

    def feed(self, data: bytes) -> None:
        *lines, partial = (self._partial + data).split(b"\n")
        self._partial = partial[:MAX_LINE]
        for line in lines:
            if self._guard is not None:
                self._reply_line(line)
            elif line.startswith(b"%output "):
                self._on_output(_unescape(line[8:].partition(b" ")[2]))
            elif line.startswith(b"%begin "):
                self._guard, self._reply, self._size = line[7:], CommandReply(), 0
            elif not line.startswith(b"%"):
                self.stray = line[:500]

    def _reply_line(self, line: bytes) -> None:
        word, _, guard = line.partition(b" ")
        # A screen may show `%end` too, but not with this command's time and number.
        if guard == self._guard and word in (b"%end", b"%error"):
            self._guard, self._reply.failed = None, word == b"%error"
            if guard.endswith(b" 1"):  # Others answer the command line, not us.
                self._on_reply(self._reply)
            elif self._reply.failed:
                self.stray = b" ".join(self._reply.lines)[:500]
            return
        self._reply.lines.append(line)
        self._size += len(line) + 1
        while self._size > MAX_REPLY:
            self._size -= len(self._reply.lines.popleft()) + 1
            self._reply.cut = True


def _unescape(data: bytes) -> bytes:
    """tmux writes control bytes and the backslash in octal, as Python's literals may."""
    return data if _BAD_ESCAPE.search(data) else codecs.escape_decode(data)[0]


class Channel:
    """A channel sends commands to tmux as lines, and matches each with its reply."""

    def __init__(self, on_output: Callable[[bytes], None]) -> None:
        self.parser = ControlParser(on_output, self._answer)
        self.write: Callable[[bytes], None] = lambda _: None
        self._waiting: deque[tuple[int, list[CommandReply], asyncio.Future[list[CommandReply]]]] = (
            deque()
        )
        self._closed = False

    async def ask(self, *commands: str) -> list[CommandReply]:
        """Run the commands in one go, with no pane output taken in between."""
        if self._closed:
            raise ChannelClosed
        answered = asyncio.get_running_loop().create_future()
        self._waiting.append((len(commands), [], answered))
        self.write(" ; ".join(commands).encode() + b"\n")
        replies: list[CommandReply] = await answered
        if not replies or replies[-1].failed:
            raise ChannelClosed
        return replies

    def close(self) -> None:
        self._closed = True
        while self._waiting:
            self._settle([])

    def _answer(self, reply: CommandReply) -> None:
        if self._waiting:
            expected, replies, _ = self._waiting[0]
            replies.append(reply)
            if reply.failed or len(replies) == expected:  # tmux skips the rest after a failure.
                self._settle(replies)

    def _settle(self, replies: list[CommandReply]) -> None:
        *_, answered = self._waiting.popleft()
        if not answered.done():
            answered.set_result(replies)


_NAMES = (
    "F[1-9]|F1[0-2]|IC|Insert|DC|Delete|Home|End|NPage|PageDown|PgDn|PPage|PageUp|PgUp|Tab|BTab|"
    r"Space|BSpace|Enter|Escape|Up|Down|Left|Right|KP[-/*+.0-9]|KPEnter"
)
_KEY = re.compile(
    rf"\^?(?:[CMS]-)*(?:{_NAMES})|\^?(?:[CMS]-)+[ -~]|\^[?-_]", re.IGNORECASE | re.ASCII
)
# tmux sends these as `screen` does, but our TERM is xterm's, and programs go by that.
_AS_XTERM = {"home": b"\x1bOH", "end": b"\x1bOF"}
_BYTES_AT_ONCE = 1024  # tmux's parser overflows at some thousands of arguments.


def send_commands(text: str) -> list[str]:
    """Text goes as hexadecimal bytes, so that nothing in it can be read as tmux's syntax."""
    if len(text) < 32 and _KEY.fullmatch(text):
        if sequence := _AS_XTERM.get(text.lower()):
            return byte_commands(sequence)
        octal = "".join(f"\\{byte:03o}" for byte in text.encode())
        return [f'send-keys -- "{octal}"']
    return byte_commands(text.encode(errors="replace"))


def byte_commands(data: bytes) -> list[str]:
    """tmux's manual promises this only for ASCII. A test holds it to every byte."""
    starts = range(0, len(data), _BYTES_AT_ONCE)
    return [f"send-keys -H {data[start : start + _BYTES_AT_ONCE].hex(' ')}" for start in starts]
