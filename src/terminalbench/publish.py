"""Writing a file so that a reader, or a crash, sees all of the old one or all of the new."""

import os
from pathlib import Path


def publish(path: Path, text: str) -> None:
    draft = path.with_name(f".{os.urandom(6).hex()}.draft")
    try:
        draft.write_text(text, encoding="utf-8", errors="replace")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
