"""This keeps the logs of one of Harbor's agents with its trial."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from terminalbench.agents.logs import FOLDER, MAX_LOGS
from terminalbench.core.publish import publish
from terminalbench.core.redaction import Redactor
from terminalbench.sandbox.commands import BoundedOutput
from terminalbench.sandbox.files import closing, read_folder
from terminalbench.tasks.tree import Entry, Tree
from terminalbench.trial.artifacts import keep_files

CONTEXT = "agent-context.json"


def read_logs(folder: Path) -> tuple[Tree, bool]:
    """Return a folder's plain files, the smallest first, and whether those are all."""
    folder.mkdir(exist_ok=True)
    with closing(os.open(folder, os.O_RDONLY)) as descriptor:
        found = read_folder(descriptor, MAX_LOGS, smallest_first=True)
    files = (entry for entry in found.files.entries if isinstance(entry.content, bytes))
    return Tree(tuple(files)), found.complete


def redacted(files: Tree, redactor: Redactor) -> Tree:
    def masked(entry: Entry) -> Entry:
        assert isinstance(entry.content, bytes)
        text = redactor.text(entry.content.decode(errors="surrogateescape"))
        return Entry(redactor.text(entry.path), text.encode(errors="surrogateescape"))

    return Tree(tuple(map(masked, files.entries)))


def keep_logs(
    files: Tree, printed: Path, context: Mapping[str, Any], target: Path, redactor: Redactor
) -> None:
    """`printed` is emptied, so that each step has its own."""
    target.mkdir(parents=True, exist_ok=True)
    keep_files(redacted(files, redactor), target / FOLDER, redactor)
    output = BoundedOutput()
    with printed.open("a+b") as file:
        file.seek(0)
        while piece := file.read(2**20):
            output(piece)
        file.truncate(0)
    publish(target / printed.name, redactor.text(output.text()))
    if any(value is not None for value in context.values()):
        publish(target / CONTEXT, json.dumps(redactor.data(context)))
