"""This writes the file that `--output` names."""

import re
import sys
from pathlib import Path

from terminalbench.core.console import harmless
from terminalbench.core.errors import UsageError
from terminalbench.core.publish import publish

_STREAM = re.compile(r"/dev/(stdout|stderr|fd/\d+)|/proc/self/fd/\d+")


def write_output(path: Path, text: str) -> None:
    try:
        # A stream may lead to a log, by `>>`, which must be neither replaced nor emptied.
        if _STREAM.fullmatch(str(path)) or (path.exists() and not path.is_file()):
            with path.open("a", encoding="utf-8", errors="replace") as stream:
                stream.write(text)
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        publish(path.resolve(), text)
    except OSError as error:
        raise UsageError(f"{path}: cannot be written: {error.strerror}. Name another.") from None
    print(f"Wrote {harmless(str(path))}", file=sys.stderr)
