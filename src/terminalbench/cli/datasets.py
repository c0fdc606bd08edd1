"""`tbench datasets` lists the datasets that can be named."""

import argparse
import logging
from pathlib import Path

from terminalbench.cli.flags import add_settings
from terminalbench.core.console import print_columns


def configure(parser: argparse.ArgumentParser) -> None:
    add_settings(parser, lambda name, _: name in ("registry_url", "data_dir"))


def main(args: argparse.Namespace) -> int:
    from terminalbench.tasks.datasets.resolve import list_datasets

    found = list_datasets(
        data_dir=Path(args.data_dir) if args.data_dir else None,
        registry_url=args.registry_url,
        progress=logging.getLogger(__name__).info,
    )
    rows = [(dataset.selector, dataset.task_count, dataset.description) for dataset in found]
    print_columns(("DATASET", "TASKS", "DESCRIPTION"), rows)
    return 0
