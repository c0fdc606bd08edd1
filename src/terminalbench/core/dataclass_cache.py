"""This keeps the compiled methods of dataclasses between runs, as Python keeps a module's.

To compile them anew takes a third of a command's start. Only our own processes do this.
"""

import atexit
import dataclasses
import marshal
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from terminalbench.core.publish import publish

_MOST = 5000


def cache_dataclasses(folder: Path) -> None:
    """New methods are stored at exit, if `folder` exists by then."""
    if "exec" in vars(dataclasses):
        return
    path = folder / f"dataclasses.{sys.implementation.cache_tag}.{sys.hexversion:x}"
    stored: dict[str, bytes] = {}
    with suppress(OSError, EOFError, ValueError, TypeError):
        stored = dict(marshal.loads(path.read_bytes()))
    new: dict[str, bytes] = {}

    def execute(source: str, *scopes: dict[str, Any]) -> None:
        if not (code := stored.get(source) or new.get(source)):
            code = new[source] = marshal.dumps(compile(source, "<string>", "exec"))
        exec(marshal.loads(code), *scopes)

    @atexit.register
    def store() -> None:
        with suppress(OSError):
            if new:
                publish(path, marshal.dumps(new | (stored if len(stored) < _MOST else {})))

    vars(dataclasses)["exec"] = execute
