"""Writing the file that `--output` names."""

import sys
from pathlib import Path

from terminalbench.cli.console import harmless
from terminalbench.errors import UsageError
from terminalbench.publish import publish


def write_output(path: Path, text: str) -> None:
    try:
        if path.exists() and not path.is_file():  # Such as /dev/stdout, which must not be replaced.
            path.write_text(text, encoding="utf-8", errors="replace")
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        publish(path.resolve(), text)
    except OSError as error:
        raise UsageError(f"{path}: cannot be written: {error.strerror}. Name another.") from None
    print(f"Wrote {harmless(str(path))}", file=sys.stderr)
