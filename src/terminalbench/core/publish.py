"""This writes a file so that a reader, or a crash, sees all of the old one or all of the new."""

import os
from collections.abc import Iterator
from pathlib import Path


def publish(path: Path, content: str | bytes | Iterator[str]) -> None:
    draft = path.with_name(f".{os.urandom(6).hex()}.draft")
    try:
        with draft.open("wb") as file:
            for piece in content if isinstance(content, Iterator) else [content]:
                file.write(piece.encode(errors="replace") if isinstance(piece, str) else piece)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
