"""This prints for a person. What tasks and agents wrote cannot drive their terminal."""

import io
import logging
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class _Messages(logging.Handler):
    """This handler prints our log as plain lines on standard error."""

    def emit(self, record: logging.LogRecord) -> None:
        label = "warning: " if record.levelno >= logging.WARNING else ""
        # Looked up each time, since a live display replaces it.
        print(label + harmless(record.getMessage()), file=sys.stderr, flush=True)


def set_up() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    log = logging.getLogger("terminalbench")
    log.handlers = [_Messages()]
    log.setLevel(logging.INFO)


def quieten() -> None:
    logging.getLogger("terminalbench").setLevel(logging.WARNING)


def complain(message: str) -> None:
    print(f"error: {harmless(message)}", file=sys.stderr)


@contextmanager
def reader_may_leave() -> Iterator[None]:
    """A reader of standard output that has gone, as `head` does, changes no exit code."""
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:
        drop_output()


def drop_output() -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def harmless(text: str) -> str:
    return _CONTROL.sub("", text)


def one_line(text: str, limit: int = 300) -> str:
    """A long message keeps its start and its end, where the cause usually is."""
    line = harmless(" ".join(text.split()))
    return line if len(line) <= limit else f"{line[: limit // 3]} ... {line[-2 * limit // 3 :]}"


def print_columns(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Aligned for a terminal; for a pipe, separated by tabs and with no header."""
    cells = [[one_line("-" if cell is None else str(cell)) for cell in row] for row in rows]
    if not sys.stdout.isatty():
        sys.stdout.writelines("\t".join(row) + "\n" for row in cells)
        return
    widths = [max(map(len, column)) for column in zip(header, *cells, strict=True)]
    for row in (header, *cells):
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def asker() -> Callable[[str], bool] | None:
    """A way to put a question to the user, if there is one at a terminal."""

    def ask(question: str) -> bool:
        print(f"{harmless(question)} [y/N] ", end="", file=sys.stderr, flush=True)
        return sys.stdin.readline().strip().lower() in ("y", "yes")

    return ask if sys.stdin and sys.stdin.isatty() and sys.stderr.isatty() else None
