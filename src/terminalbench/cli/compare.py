"""`tbench compare` sets runs or reports side by side, if the gate allows it."""

import argparse
import json
import os
import sys
from pathlib import Path

from terminalbench.cli.outputs import write_output
from terminalbench.core.errors import UsageError
from terminalbench.core.flag_values import amount, percentage
from terminalbench.emulator.files import stamped
from terminalbench.reports.comparison.compare import REGRESSION, NotComparable, compare
from terminalbench.reports.comparison.render import render, render_refusal
from terminalbench.reports.comparison.threshold import DEFAULT_MIN_SHARED
from terminalbench.reports.emulator.regression import DEFAULT_POINTS
from terminalbench.reports.importers.folder import is_foreign
from terminalbench.reports.reading import REPORT_NAME, locate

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
        help="- is stdout, the default; for html it is results/compare-DATE-TIME.html",
    )
    add("--baseline", metavar="LABEL|FILE", help="what the others are set against (the first)")
    add("--label", action="append", help="a name for each report, in their order")
    add(
        "--vary",
        metavar="KEY",
        action="append",
        default=[],
        help="let this setting differ, named as in a config file; repeat it for several",
    )
    add(
        "--common-tasks",
        "--common-rows",
        action="store_true",
        help="compare only the unedited tasks, or an emulator's rows, that every report measured",
    )
    add(
        "--threshold",
        metavar="PCT",
        type=percentage,
        help=f"exit {REGRESSION} if a median is worse by more than PCT percent, or an accuracy by "
        "more than PCT points",
    )
    add(
        "--beyond-noise",
        action="store_true",
        help="with --threshold: a fall in accuracy counts only if it is also beyond noise",
    )
    add(
        "--min-shared",
        metavar="PCT",
        type=percentage,
        default=DEFAULT_MIN_SHARED,
        help="with --threshold and --common-tasks: exit 8 if less than this share of the "
        f"baseline's tasks is left ({DEFAULT_MIN_SHARED:g})",
    )
    add(
        "--threshold-points",
        metavar="N",
        type=amount(1, 1000, "%"),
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
    output = args.output or (str(stamped("compare", ".html")) if format == "html" else "-")
    if args.latest and args.threshold is None:
        raise UsageError("--latest says what --threshold judges. Give both.")
    if output != "-":
        _check_output(output, sources)
    try:
        comparison = compare(
            args.reports,
            labels=args.label,
            baseline=args.baseline,
            vary=args.vary,
            common=args.common_tasks,
            threshold=args.threshold,
            beyond_noise=args.beyond_noise,
            min_shared=args.min_shared,
            threshold_points=args.threshold_points,
            latest=args.latest,
        )
    except NotComparable as refusal:
        if format == "json":
            _write(output, json.dumps(refusal.answer, indent=2) + "\n")
        elif format == "markdown" and output != "-":
            _write(output, render_refusal(str(refusal)))
        print(refusal, file=sys.stderr)
        if refusal.exit_code in (3, 4) and is_foreign(Path(refusal.answer["source"]).parent):
            print("\nThis is another harness's run. Use `tbench import` first.", file=sys.stderr)
        return refusal.exit_code

    _write(output, render(comparison, format))
    if output != "-" or (comparison["regressions"] and not sys.stdout.isatty()):
        print(render(comparison, "brief"), end="", file=sys.stderr)
    return REGRESSION if comparison["regressions"] else 0


def _check_output(output: str, sources: list[str]) -> None:
    if os.path.isdir(output) or output.endswith("/"):
        raise UsageError(f"--output {output}: is a folder. Name a file.")
    target = Path(output).resolve()
    is_input = any(target == Path(locate(source)).resolve() for source in sources)
    if is_input or (target.name == REPORT_NAME and target.exists()):
        raise UsageError(f"--output {output}: would replace a report. Name another file.")


def _write(output: str, text: str) -> None:
    if output == "-":
        sys.stdout.write(text)
    else:
        write_output(Path(output), text)
