"""`tbench import` makes reports from the results of Harbor, tb or AgentCompass."""

import argparse
import json
import re
from pathlib import Path

from terminalbench.core.errors import UsageError, suggest
from terminalbench.core.json_type import Json
from terminalbench.core.publish import publish
from terminalbench.reports.agent.build import CONTROLS, serialise
from terminalbench.reports.agent.summary import summary
from terminalbench.reports.diagnostics import InvalidReport
from terminalbench.reports.importers.folder import import_folder
from terminalbench.reports.numbers import percent
from terminalbench.reports.reading import REPORT_NAME
from terminalbench.reports.validation import load_report
from terminalbench.reports.values import is_known, printable


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "folders",
        metavar="FOLDER",
        nargs="+",
        type=Path,
        help="a Harbor job, or a run of tb or AgentCompass",
    )
    add(
        "--results-dir",
        metavar="DIR",
        type=Path,
        default="results",
        help="each lands in DIR/<dataset>/<model>/<name> (results)",
    )
    add(
        "-o",
        "--output",
        metavar="PATH",
        type=Path,
        help="write one run to this folder, or its report alone to this .json file",
    )
    add(
        "--declare",
        metavar="CONTROL=TEXT",
        action="append",
        default=[],
        help=f"state what the harness did not record: {', '.join(CONTROLS)}",
    )
    add("--json", action="store_true", help="print a JSON object on a line for each run")


def main(args: argparse.Namespace) -> int:
    declared = dict(map(_declaration, args.declare))
    reports = [report for folder in args.folders for report in import_folder(folder, declared)]
    if args.output and len(reports) > 1:
        raise UsageError(
            f"--output takes one run, and these are {len(reports)}. Use --results-dir."
        )
    files: dict[Path, Json] = {}
    for report in reports:
        target = args.output or _folder(args.results_dir, report, files)
        files[target if args.output and target.suffix == ".json" else target / REPORT_NAME] = report
    is_folder = not args.output or args.output.suffix != ".json"
    for file, report in files.items():
        _refuse_to_replace(file, report, is_folder)
    for file, report in files.items():
        file.parent.mkdir(parents=True, exist_ok=True)
        publish(file, serialise(report))
        if is_folder:
            publish(file.with_name("summary.md"), summary(report))
        _announce(report, file.parent if is_folder else file, args.json)
    return 0


def _declaration(word: str) -> tuple[str, str]:
    name, _, text = (part.strip() for part in word.partition("="))
    if name not in CONTROLS or not text:
        hint = "" if name in CONTROLS else suggest(name, CONTROLS)
        raise UsageError(
            f"--declare {word}: write CONTROL=TEXT, with one of {', '.join(CONTROLS)}.{hint}"
        )
    return name, text


def _folder(results: Path, report: Json, taken: dict[Path, Json]) -> Path:
    agent, model = (report["subject"][name].get("value") for name in ("agent", "model"))
    names = (report["run"]["dataset"], model or agent or "unknown", report["run"]["id"])
    first = folder = results.joinpath(
        *(re.sub(r"[^\w.@=-]+|^\.", "_", name)[:60] for name in names)
    )
    number = 1
    while folder / REPORT_NAME in taken:
        number += 1
        folder = first.with_name(f"{first.name}_{number}")
    return folder


def _refuse_to_replace(file: Path, report: Json, with_summary: bool) -> None:
    """Only an earlier import of the same run may be written over."""
    if not file.exists() and not (with_summary and file.with_name("summary.md").exists()):
        return
    try:
        earlier = load_report(file).get("run", {})
    except InvalidReport:
        earlier = {}
    if any(earlier.get(name) != report["run"][name] for name in ("harness", "timestamp")):
        place = file.parent if with_summary else file
        raise UsageError(f"{place}: holds other results. Choose another --output or --results-dir.")


def _announce(report: Json, place: Path, as_json: bool) -> None:
    figures = report["results"][0]["figures"]
    if as_json:
        names = ("total", "evaluated", "errors", "accuracy", "accuracy_all")
        print(json.dumps({"run_dir": str(place.absolute()), **{n: figures[n] for n in names}}))
        return
    passed, evaluated, total = (figures[name] for name in ("passed", "evaluated", "total"))
    tasks = report["tasks"]
    gaps = [name for name in CONTROLS if not all(is_known(t["controls"][name]) for t in tasks)]
    lines = [
        f"Imported {report['run']['id']} from {report['run']['harness']}: {place}",
        f"  Accuracy: {percent(figures['accuracy'])} of evaluated ({passed}/{evaluated}), "
        f"{percent(figures['accuracy_all'])} of all ({passed}/{total})",
    ]
    if gaps:
        lines.append(
            f"  Unknown, so comparisons are undetermined: {', '.join(gaps)}. See --declare."
        )
    print("\n".join(map(printable, lines)))
