"""`tbench trend` shows how an emulator's results changed over time."""

import argparse
import logging
from pathlib import Path

from terminalbench.core.flag_values import percentage
from terminalbench.emulator.commands.flags import command

log = logging.getLogger(__name__)

_TITLE = "Terminal emulators over time"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "If the gate lets no row be compared, the exit code is the gate's: 7 or 8."
    add = parser.add_argument
    add("reports", metavar="REPORT", nargs="*", type=Path, help="(default: results/*.json)")
    add(
        "--noise",
        metavar="PCT",
        type=percentage,
        default=5,
        help="a change up to this is steady (default: 5)",
    )
    add(
        "--format",
        choices=("markdown", "html"),
        help="markdown, unless the name given to --output says otherwise",
    )
    add(
        "--output",
        metavar="FILE",
        type=Path,
        help="(default: standard output; for html, results/trend-DATE-TIME.html)",
    )


@command
def main(args: argparse.Namespace) -> int:
    from terminalbench.core.publish import publish
    from terminalbench.emulator import files
    from terminalbench.emulator.trend import Trend
    from terminalbench.reports.document import Heading, markdown
    from terminalbench.reports.page.html import page

    reports = files.load_all(args.reports)
    trend = Trend(reports, args.noise)
    blocks, output = [Heading(_TITLE, 1), *trend.blocks], args.output
    is_named_html = output and output.suffix.lower() in (".html", ".htm")
    if args.format == "html" or (is_named_html and not args.format):
        text, output = page(blocks), output or files.stamped("trend", ".html")
    else:
        text = markdown(blocks)
    if output:
        publish(files.prepare(output, sparing=reports), text)
        log.info("Wrote %s", output)
    else:
        print(text, end="")
    return 0 if trend.compared_rows else trend.refusals.exit_code
