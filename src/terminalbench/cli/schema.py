"""`tbench schema` prints the JSON Schema of a task format."""

import argparse

from terminalbench.tasks.formats.schema import FORMATS, schema_text


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("format", choices=FORMATS, help="task.toml, task.yaml or a TaskSpec file")


def main(args: argparse.Namespace) -> int:
    print(schema_text(args.format), end="")
    return 0
