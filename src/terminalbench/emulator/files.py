"""The suite's commands read and write their reports and pages through these functions."""

import json
import logging
import os
import re
import time
from collections.abc import Iterable, Sequence
from datetime import datetime
from itertools import count
from pathlib import Path

from terminalbench.core.errors import UsageError
from terminalbench.core.json_type import Json
from terminalbench.core.publish import publish
from terminalbench.emulator.errors import SuiteError
from terminalbench.reports.diagnostics import InvalidReport
from terminalbench.reports.explain import explain_invalid
from terminalbench.reports.validation import is_agent_report, load_report

log = logging.getLogger(__name__)


RESULTS = Path("results")


def stamped(prefix: str, suffix: str = "") -> Path:
    """Return an unused path in `results/` with the date and time in its name."""
    stem = f"{prefix}-{time.strftime('%Y%m%d-%H%M%S')}"
    paths = (RESULTS / (f"{stem}-{n}{suffix}" if n > 1 else stem + suffix) for n in count(1))
    return next(path for path in paths if not path.exists())


def prepare(path: Path, sparing: Iterable[Path] = ()) -> Path:
    """Check an output path, follow its link and make its folder. Call it before measuring."""
    path = path.expanduser()
    if path.exists() and not path.is_file():
        raise UsageError(f"{path} is not a regular file. Name a file to write.")
    if os.path.realpath(path) in map(os.path.realpath, sparing):
        raise UsageError(f"{path} is one of the reports to read. Name another file to write.")
    target = Path(os.path.realpath(path)) if path.is_symlink() else path
    prepare_folder(target.parent)
    return target


def prepare_folder(folder: Path) -> Path:
    folder = folder.expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(
            f"The folder {folder} cannot be made ({error.strerror}). Name another place."
        ) from None
    if not os.access(folder, os.W_OK | os.X_OK):
        raise UsageError(f"You may not write in {folder}. Name another place.")
    return folder


def as_text(report: Json) -> str:
    return json.dumps(report, indent=2) + "\n"


def save(path: Path, report: Json) -> None:
    publish(path, as_text(report))


def load(path: Path) -> Json:
    try:
        report = load_report(path)
    except InvalidReport as error:
        raise SuiteError(explain_invalid(error), exit_code=2) from None
    if is_agent_report(report):
        raise UsageError(f"{path} is an agent's report. Name a terminal emulator's.")
    return report


def load_all(paths: Sequence[Path]) -> dict[Path, Json]:
    """Load the reports at `paths`, or with none, those that lie directly in `results/`."""
    if paths:
        return {path: load(path) for path in paths}
    found = {}
    for path in sorted(RESULTS.glob("*.json")):
        try:
            found[path] = load(path)
        except (SuiteError, UsageError):
            log.warning("Left out %s, which is not a conformant emulator report.", path)
    if not found:
        raise UsageError(f"{RESULTS}/ holds no emulator report. Name one, or start `tbench run`.")
    return found


def made_at(report: Json) -> datetime:
    # The protocol also allows a leap second and the year 0, which `datetime` does not.
    text = re.sub(r"(?<=T\d\d:\d\d:)60", "59", report["meta"]["timestamp"].upper())
    return datetime.fromisoformat(max(text, "0002-01-01T00:00:00Z"))
