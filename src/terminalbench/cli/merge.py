"""`tbench merge` makes one run of its shards."""

import argparse
from pathlib import Path


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s RUN... --output DIR [options]"
    parser.epilog = (
        "The runs may differ only in their tasks, and are not changed. "
        "It exits as `tbench eval` would have for the whole run."
    )
    add = parser.add_argument
    add("runs", metavar="RUN", nargs="+", type=Path, help="a shard's folder, or one above several")
    add("--output", "-o", metavar="DIR", type=Path, required=True, help="the new run's folder")
    add("--json", action="store_true", help="print only one JSON object")


def main(args: argparse.Namespace) -> int:
    from terminalbench.cli.results import conclude
    from terminalbench.runs.merge import merge_runs
    from terminalbench.runs.run import RunEnding
    from terminalbench.runs.store import runs_below

    parts = [part for run in args.runs for part in [*runs_below(run)] or [run]]
    return conclude(RunEnding(merge_runs(parts, args.output)), as_json=args.json)
