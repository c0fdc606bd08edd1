"""An event log is an append-only file of JSON lines, readable even if it was cut off."""

import json
import os
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from terminalbench.core.redaction import Redactor

FORMAT = "terminalbench.events.v1"


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


class EventLog:
    """This appends redacted events to one file."""

    def __init__(self, path: Path, redactor: Redactor) -> None:
        self._path, self._redactor = path, redactor
        self._clean = False

    def append(self, event: str, **fields: object) -> None:
        line = self._redactor.json({"event": event, "at": now(), **fields}) + "\n"
        with self._path.open("ab+") as file:
            if not self._clean:
                line = _opening(file.fileno()) + line
            self._clean = False
            file.write(line.encode(errors="replace"))
        self._clean = True


def _opening(descriptor: int) -> str:
    """What must come before a new line: the header, or the end of a line that was cut off."""
    size = os.fstat(descriptor).st_size
    if not size:
        return json.dumps({"format": FORMAT}) + "\n"
    return "" if os.pread(descriptor, 1, size - 1) == b"\n" else "\n"


def read_events(path: Path) -> Iterator[dict[str, Any]]:
    """Lines that were cut off are passed over."""
    with path.open("rb") as file:
        for line in file:
            try:
                event = json.loads(line)
            except ValueError:
                continue
            if isinstance(event, dict) and "event" in event:
                yield event
