"""`tbench export` writes a run as CSV, JUnit XML, conversations or a job folder of Harbor's."""

import argparse
import json
import os
import shlex
import sys
from contextlib import nullcontext
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from terminalbench.cli.outputs import write_output
from terminalbench.core.console import harmless
from terminalbench.core.errors import UsageError

if TYPE_CHECKING:
    from terminalbench.runs.store import RunStore

_BY_SUFFIX = {".csv": "csv", ".xml": "junit", ".jsonl": "chat", ".json": "chat"}


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("runs", metavar="RUN", nargs="+", type=Path, help="a run's folder")
    add(
        "-o",
        "--output",
        metavar="FILE",
        type=Path,
        help="a new file, or for harbor a new folder (default: standard output)",
    )
    add(
        "--format",
        choices=("chat", "csv", "junit", "harbor"),
        help="conversations for fine-tuning, a row for each trial, or a job for `harbor view` "
        "(default: by FILE, else chat)",
    )
    add("--min-reward", metavar="X", type=float, help="chat: leave out attempts below this (1)")
    add("--keep-flagged", action="store_true", help="chat: keep attempts that have a flag")


def main(args: argparse.Namespace) -> int:
    from terminalbench.runs.reading.tables import as_csv, as_junit
    from terminalbench.runs.store import RunStore

    kind = args.format or _format_of(args.output)
    if kind != "chat" and (args.min_reward is not None or args.keep_flagged):
        raise UsageError(f"--min-reward and --keep-flagged are for chat: {kind} has every trial.")
    if args.output and args.output.is_file():
        raise UsageError(f"{args.output}: exists. Remove it, or name another file.")
    stores = [RunStore.open(run) for run in args.runs]
    if kind == "chat":
        _export_chat(stores, args)
        return 0
    for store in stores:
        if store.plan.retry:
            raise UsageError(
                f"{store.directory}: is a retry, whose attempts would count as a score in {kind}. "
                "Leave it out. Its conversations can be exported, and details/ has the rest."
            )
    if kind == "harbor":
        _export_job(stores, args.output)
        return 0
    text = (as_csv if kind == "csv" else as_junit)(stores)
    if args.output:
        write_output(args.output, text)
    else:
        sys.stdout.write(harmless(text) if sys.stdout.isatty() else text)
    return 0


def _format_of(output: Path | None) -> str:
    suffix = output.suffix.lower() if output else ""
    if suffix and suffix not in _BY_SUFFIX:
        raise UsageError(f"{output}: end its name in .csv, .xml or .jsonl, or give --format.")
    return _BY_SUFFIX.get(suffix, "chat")


def _export_job(stores: "list[RunStore]", folder: Path | None) -> None:
    from terminalbench.runs.jobs.job_folder import write_job

    if folder is None:
        raise UsageError("A job is a folder. Name a new one, as in --output jobs/my-job.")
    write_job(stores, folder)
    jobs = shlex.quote(os.path.relpath(folder.absolute().parent))
    print(harmless(f"Wrote {folder}. To open it: harbor view {jobs}"), file=sys.stderr)


def _export_chat(stores: "list[RunStore]", args: argparse.Namespace) -> None:
    from terminalbench.runs.reading.conversations import conversations

    least = 1 if args.min_reward is None else args.min_reward
    found = (
        one | {"retry": run.plan.retry} if run.plan.retry else one
        for run in stores
        for one in conversations(run, least, args.keep_flagged)
    )
    if (first := next(found, None)) is None:
        raise UsageError(
            f"No attempt by a model has a reward of {least:g} or more"
            f"{'' if args.keep_flagged else ' and no flag'}, so there is no conversation. See "
            "--min-reward and --keep-flagged, or --format csv for a row for each trial."
        )
    if args.output:
        args.output.parent.mkdir(parents=True, exist_ok=True)
    written = 0
    with args.output.open("w") if args.output else nullcontext(sys.stdout) as sink:
        for conversation in chain([first], found):
            sink.write(json.dumps(conversation) + "\n")
            written += 1
    attempts = sum(store.total for store in stores)
    print(f"Conversations: {written}, from {attempts} trials.", file=sys.stderr)
