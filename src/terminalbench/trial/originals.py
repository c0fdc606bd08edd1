"""This keeps what edited or deleted files held before, so that changes can be diffs."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from terminalbench.core.publish import publish
from terminalbench.core.redaction import Redactor
from terminalbench.sandbox.protocol import Change, Sandbox
from terminalbench.tasks.task import Task
from terminalbench.tasks.tree import Entry

ORIGINALS = "originals.json"
FORMAT = "terminalbench.originals.v1"
MAX_TEXT = 2**18

_MAX_FILES = 40
_BY_PRODUCT = re.compile(
    r"/(?:var/(?:lib|cache|log)|usr/(?:s?bin|lib|share|include)|logs|solution|oracle)(?:/|$)"
    r"|.*/(?:\.cache|\.git|\.venv|__pycache__|node_modules|site-packages)(?:/|$)"
)


def is_by_product(path: str) -> bool:
    """Whether it is likelier left by a tool than written on purpose."""
    return bool(_BY_PRODUCT.match(path))


def as_text(content: bytes) -> str | None:
    return None if b"\0" in content or len(content) > MAX_TEXT else content.decode(errors="replace")


async def keep_originals(
    sandbox: Sandbox, task: Task, changes: Sequence[Change], directory: Path, redactor: Redactor
) -> None:
    paths = [c.path for c in changes if c.kind != "added" and not is_by_product(c.path)]
    given = dict(given_files(task, sandbox.facts.workdir)) if paths else {}
    texts = {}
    for path in paths[:_MAX_FILES]:
        entry = given.get(path)
        content = entry.read(MAX_TEXT) if entry else await sandbox.original(path, MAX_TEXT)
        if content is not None and (text := as_text(content)) is not None:
            texts[path] = text
    if texts:
        publish(directory / ORIGINALS, redactor.json({"format": FORMAT, "files": texts}))


def given_files(task: Task, workdir: str) -> Iterator[tuple[str, Entry]]:
    """The files that are put in each of the task's sandboxes when it starts, by path."""
    for folder, files in task.environment.files.items():
        for entry in files.entries:
            if isinstance(entry.content, bytes | Path):
                yield posixpath.normpath(posixpath.join(workdir, folder, entry.path)), entry
