"""`tbench compare`."""

import argparse
import json
import math
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

from terminalbench.errors import UsageError
from terminalbench.publish import publish
from terminalbench.reports.comparison.compare import REGRESSION, Refusal, compare
from terminalbench.reports.comparison.render import render
from terminalbench.reports.emulator.regression import DEFAULT_POINTS
from terminalbench.reports.importers.folder import is_foreign
from terminalbench.reports.reading import REPORT_NAME, locate
from terminalbench.reports.values import printable

_SUFFIXES = {".html": "html", ".htm": "html", ".json": "json"}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Exit 0: compared. 2: bad usage. 3 to 6: a report is not conformant. 7: NOT_COMPARABLE. "
        f"8: UNDETERMINED. {REGRESSION}: a regression past --threshold."
    )
    add = parser.add_argument
    add("reports", metavar="REPORT", nargs="+", help="a report, or a run's folder; two or more")
    add(
        "--format",
        choices=("markdown", "json", "html"),
        help="markdown, unless the name given to --output says otherwise",
    )
    add(
        "-o",
        "--output",
        metavar="FILE",
        help="- is stdout, the default; for html it is results/compare-<time>.html",
    )
    add("--baseline", metavar="LABEL|FILE", help="what the others are set against (the first)")
    add("--label", action="append", help="a name for each report, in their order")
    add(
        "--common-tasks",
        "--common-rows",
        action="store_true",
        help="compare only the tasks, or an emulator's rows, that every report measured",
    )
    add(
        "--threshold",
        metavar="PCT",
        type=_at_least(0),
        help=f"exit {REGRESSION} if a median is worse by more than PCT percent, or an accuracy by "
        "more than PCT points",
    )
    add(
        "--threshold-points",
        metavar="N",
        type=_at_least(1),
        default=DEFAULT_POINTS,
        help=f"how far a percentage such as CPU use may rise from 0 ({DEFAULT_POINTS:g})",
    )
    add(
        "--latest",
        metavar="REPORT",
        nargs="+",
        default=[],
        help="newer runs of an emulator, judged as one set against all the others",
    )


def main(args: argparse.Namespace) -> int:
    sources = [*args.reports, *args.latest]
    format = args.format or _SUFFIXES.get(Path(args.output or "").suffix.lower(), "markdown")
    stamped = time.strftime("results/compare-%Y%m%d-%H%M%S.html")
    output = args.output or (stamped if format == "html" else "-")
    if args.latest and args.threshold is None:
        raise UsageError("--latest says what --threshold judges. Give both.")
    if output != "-":
        _check_output(output, sources)
    try:
        comparison = compare(
            args.reports,
            labels=args.label,
            baseline=args.baseline,
            common=args.common_tasks,
            threshold=args.threshold,
            threshold_points=args.threshold_points,
            latest=args.latest,
        )
    except Refusal as refusal:
        if format == "json":
            _write(output, json.dumps(refusal.answer, indent=2) + "\n")
        print(refusal, file=sys.stderr)
        if refusal.exit_code in (3, 4) and is_foreign(Path(refusal.answer["source"]).parent):
            print("\nThis is another harness's run. Use `tbench import` first.", file=sys.stderr)
        return refusal.exit_code

    _write(output, render(comparison, format))
    if output != "-" or (comparison["regressions"] and not sys.stdout.isatty()):
        print(render(comparison, "brief"), end="", file=sys.stderr)
    if output != "-":
        print(f"Wrote {printable(output)}", file=sys.stderr)
    return REGRESSION if comparison["regressions"] else 0


def _at_least(least: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= (value := float(text.removesuffix("%"))) < math.inf:
            raise argparse.ArgumentTypeError(f"must be a number of {least:g} or more")
        return value

    return number


def _check_output(output: str, sources: list[str]) -> None:
    if os.path.isdir(output) or output.endswith("/"):
        raise UsageError(f"--output {output}: is a folder. Name a file.")
    target = Path(output).resolve()
    is_input = any(target == Path(locate(source)).resolve() for source in sources)
    if is_input or (target.name == REPORT_NAME and target.exists()):
        raise UsageError(f"--output {output}: would replace a report. Name another file.")


def _write(output: str, text: str) -> None:
    path = Path(output)
    if output == "-":
        sys.stdout.write(text)
    elif output.startswith("/dev/") or path.is_fifo():  # A rename would replace it.
        with path.open("a", encoding="utf-8") as stream:
            stream.write(text)
    else:
        path.parent.mkdir(parents=True, exist_ok=True)
        publish(path.resolve(), text)
