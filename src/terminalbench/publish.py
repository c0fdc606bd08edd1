"""Writing a file so that a reader, or a crash, sees all of the old one or all of the new."""

import os
from pathlib import Path


def publish(path: Path, content: str | bytes) -> None:
    draft = path.with_name(f".{os.urandom(6).hex()}.draft")
    try:
        draft.write_bytes(content.encode(errors="replace") if isinstance(content, str) else content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
