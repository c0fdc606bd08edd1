"""A folder of any harness that we know becomes conformant reports, or one clear error."""

from collections.abc import Mapping
from pathlib import Path

from terminalbench.core.errors import UsageError
from terminalbench.core.json_type import Json
from terminalbench.reports.importers import agentcompass, harbor, tb
from terminalbench.reports.validation import validate

_IMPORTERS = (harbor, tb, agentcompass)


def import_folder(folder: Path, declared: Mapping[str, str] | None = None) -> list[Json]:
    """A report for each agent, model and dataset. `declared` fills unrecorded controls."""
    if not folder.exists():
        raise UsageError(f"{folder}: does not exist. Name a run's folder.")
    folder = (folder if folder.is_dir() else folder.parent).resolve()
    importer = next((each for each in _IMPORTERS if each.recognises(folder)), None)
    if importer is None:
        raise UsageError(f"{folder}: is no run of Harbor, tb or AgentCompass. {_hint(folder)}")

    unexpected = f"{folder}: its files are damaged, or from a release that is not known here"
    try:
        reports = [run.report(declared or {}) for run in importer.read_runs(folder)]
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise UsageError(f"{unexpected} ({error!r}). Restore them, or upgrade.") from None
    if not reports:
        raise UsageError(f"{folder}: has no finished trial. Import it when it has.")
    for report in reports:
        if problems := validate(report):
            raise UsageError(
                f"{unexpected} ({problems[0].pointer} would be {problems[0].actual!r}). "
                "Restore them, or upgrade."
            )
    return reports


def is_foreign(folder: Path) -> bool:
    try:
        return any(importer.recognises(folder) for importer in _IMPORTERS)
    except (UsageError, OSError):
        return False


def _hint(folder: Path) -> str:
    if (folder / "report.json").is_file():
        return "It has a report already, which needs no import."
    for near in sorted(folder.glob("*/"), reverse=True)[:20]:
        if is_foreign(near):
            return f"Did you mean {near}?"
    return "Name the folder that has result.json, results.json or run_info.json."
