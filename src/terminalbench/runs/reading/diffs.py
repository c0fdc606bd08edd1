"""This shows the files that an attempt changed, as diffs."""

import difflib
import tarfile
import zlib
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from terminalbench.core.json_type import Json
from terminalbench.runs.records import read_json
from terminalbench.trial import originals, snapshot

_MAX_FILES = 300
_MAX_LINES = 4000
_MAX_SHOWN = 2 * 2**20


def changed_files(folder: Path, flagged: Collection[str] = ()) -> Json | None:
    """List the files that an attempt changed, or return None if they were not recorded.

    Flagged files come first, then the agent's likely work.
    """
    if (listing := read_json(folder / snapshot.LISTING, snapshot.FORMAT)) is None:
        return None
    kept = read_json(folder / originals.ORIGINALS, originals.FORMAT) or {"files": {}}
    ordered = sorted(
        listing["files"], key=lambda c: (c[1] not in flagged, originals.is_by_product(c[1]))
    )
    shown = {path: kind for kind, path in ordered[:_MAX_FILES]}
    texts, notes = _contents(folder / snapshot.ARCHIVE, shown, flagged)
    files = []
    for path, kind in shown.items():
        before, after = kept["files"].get(path), texts.get(path)
        note = notes.get(path)
        lines: list[str] = []
        if kind == "deleted":
            lines = _diff(before, "") if before else []
        elif after is None:
            note = note or "its content was not kept"
        elif kind == "modified" and before is None:
            lines = [f" {line}" for line in _lines(after)]
            note = "shown whole, since what it held before was not kept"
        else:
            lines = _diff(before or "", after)
            note = None if lines else "empty" if kind == "added" else "the same text"
        if len(lines) > _MAX_LINES:
            lines[_MAX_LINES:] = [f"@@ {len(lines) - _MAX_LINES} more lines @@"]
        is_minor = originals.is_by_product(path) or note == "a folder"
        marks = {"flagged": path in flagged, "minor": is_minor and path not in flagged}
        files.append({"path": path, "kind": kind, "diff": lines, "note": note, **marks})
    return {"files": files, "total": len(ordered), "complete": listing["complete"]}


def _contents(
    archive: Path, wanted: Collection[str], flagged: Collection[str]
) -> tuple[dict[str, str], dict[str, str]]:
    """The text of each file that has one, and what each of the others is."""
    texts, notes, room = {}, {}, _MAX_SHOWN
    # It may be missing, or still being written.
    with suppress(OSError, EOFError, tarfile.TarError, zlib.error), tarfile.open(archive) as tar:
        for member in tar:
            if (path := f"/{member.name}") not in wanted:
                continue
            notes[path] = f"{member.size:,} bytes" if member.isreg() else "not a file"
            if member.isdir() or member.issym():
                notes[path] = "a folder" if member.isdir() else f"a link to {member.linkname}"
            share = room // 4 if originals.is_by_product(path) else room
            limit = originals.MAX_TEXT if path in flagged else min(share, originals.MAX_TEXT)
            file = tar.extractfile(member) if member.isreg() and member.size <= limit else None
            if file and (text := originals.as_text(file.read())) is not None:
                texts[path], room = text, room - member.size
                del notes[path]
    return texts, notes


def _diff(before: str, after: str) -> list[str]:
    old, new = _lines(before), _lines(after)
    if old and new and len(old) + len(new) > 5 * _MAX_LINES:  # Comparing would take minutes.
        return [f"@@ too long to compare: {len(old)} lines became {len(new)} @@"]
    return list(difflib.unified_diff(old, new, lineterm=""))[2:]


def _lines(text: str) -> list[str]:
    if not text:
        return []
    *lines, last = text.split("\n")
    return [*lines, f"{last} [no newline]"] if last else lines
