"""This module gives editors the JSON Schemas of task files. The loaders do not use them."""

from pathlib import Path

FORMATS = ("harbor", "tb1", "taskspec")


def schema_text(format: str) -> str:
    return (Path(__file__).with_name("schemas") / f"{format}.json").read_text(encoding="utf-8")
