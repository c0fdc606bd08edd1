"""`tbench init` writes a small task to start from."""

import argparse
import shlex
from pathlib import Path

from terminalbench.authoring.starter import DEFAULT_IMAGES, write_starter
from terminalbench.tasks.formats.schema import FORMATS


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("name", metavar="NAME", type=Path, help="the task's folder, which is also its id")
    add("--format", choices=FORMATS, default="harbor", help="(default: harbor)")
    add(
        "--image",
        help=f"to build on (default: {DEFAULT_IMAGES['harbor']}); `host` needs no download",
    )


def main(args: argparse.Namespace) -> int:
    task = shlex.quote(str(write_starter(args.name, args.format, args.image)))
    print(f"Wrote a task. Edit it, then:\n  tbench shell {task}\n  tbench check {task}")
    return 0
