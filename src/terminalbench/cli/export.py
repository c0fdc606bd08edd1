"""`tbench export`."""

import argparse
import json
import sys
from contextlib import nullcontext
from pathlib import Path

from terminalbench.cli.console import harmless
from terminalbench.cli.outputs import write_output
from terminalbench.errors import UsageError

_BY_SUFFIX = {".csv": "csv", ".xml": "junit"}


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("runs", metavar="RUN", nargs="+", type=Path, help="a run's folder")
    add("-o", "--output", metavar="FILE", type=Path, help="a new file (default: standard output)")
    add(
        "--format",
        choices=("chat", "csv", "junit"),
        help="conversations for fine-tuning, or a row for each trial (default: by FILE, else chat)",
    )
    add(
        "--min-reward",
        metavar="X",
        type=float,
        default=1,
        help="chat: leave out attempts below this (1)",
    )
    add("--keep-flagged", action="store_true", help="chat: keep attempts that have a flag")


def main(args: argparse.Namespace) -> int:
    from itertools import chain

    from terminalbench.runs.reading.conversations import conversations
    from terminalbench.runs.reading.tables import as_csv, as_junit
    from terminalbench.runs.store import RunStore

    stores = [RunStore.open(run) for run in args.runs]
    if args.output and args.output.is_file():
        raise UsageError(f"{args.output}: exists. Remove it, or name another file.")
    kind = args.format or _BY_SUFFIX.get(args.output.suffix.lower() if args.output else "", "chat")
    if kind != "chat":
        text = (as_csv if kind == "csv" else as_junit)(stores)
        if args.output:
            write_output(args.output, text)
        else:
            sys.stdout.write(harmless(text) if sys.stdout.isatty() else text)
        return 0
    found = (
        one for run in stores for one in conversations(run, args.min_reward, args.keep_flagged)
    )
    if (first := next(found, None)) is None:
        raise UsageError(
            f"No attempt by a model has a reward of {args.min_reward:g} or more"
            f"{'' if args.keep_flagged else ' and no flag'}. See --min-reward and --keep-flagged."
        )
    written = 0
    with args.output.open("w") if args.output else nullcontext(sys.stdout) as sink:
        for conversation in chain([first], found):
            sink.write(json.dumps(conversation) + "\n")
            written += 1
    attempts = sum(store.total for store in stores)
    print(f"Conversations: {written}, from {attempts} trials.", file=sys.stderr)
    return 0
