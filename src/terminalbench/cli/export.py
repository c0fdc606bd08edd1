"""`tbench export`."""

import argparse
import json
import sys
from contextlib import nullcontext
from pathlib import Path

from terminalbench.errors import UsageError


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("runs", metavar="RUN", nargs="+", type=Path, help="a run's folder")
    add("-o", "--output", metavar="FILE", type=Path, help="a new file (default: standard output)")
    add(
        "--min-reward", metavar="X", type=float, default=1, help="leave out attempts below this (1)"
    )
    add("--keep-flagged", action="store_true", help="keep attempts that have a flag")


def main(args: argparse.Namespace) -> int:
    from itertools import chain

    from terminalbench.runs.export import conversations
    from terminalbench.runs.store import RunStore

    stores = [RunStore.open(run) for run in args.runs]
    found = (
        one for run in stores for one in conversations(run, args.min_reward, args.keep_flagged)
    )
    if (first := next(found, None)) is None:
        raise UsageError(
            f"No attempt by a model has a reward of {args.min_reward:g} or more"
            f"{'' if args.keep_flagged else ' and no flag'}. See --min-reward and --keep-flagged."
        )
    if args.output and args.output.is_file():
        raise UsageError(f"{args.output}: exists. Remove it, or name another file.")
    written = 0
    with args.output.open("w") if args.output else nullcontext(sys.stdout) as sink:
        for conversation in chain([first], found):
            sink.write(json.dumps(conversation) + "\n")
            written += 1
    attempts = sum(store.total for store in stores)
    print(f"Conversations: {written}, from {attempts} trials.", file=sys.stderr)
    return 0
