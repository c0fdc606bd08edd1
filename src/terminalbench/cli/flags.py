"""Command-line flags for `runs.options`."""

import argparse
from collections.abc import Callable, Mapping
from dataclasses import MISSING
from typing import Any

from terminalbench.runs.options import LISTS, SETTABLE, checked, switch


def add_options(
    parser: argparse.ArgumentParser, wanted: Callable[[str, Mapping[str, Any]], bool]
) -> dict[str, Any]:
    """Add a flag for each option whose name and metadata are `wanted`. Returns the groups."""
    groups: dict[str, Any] = {}
    for name, option in SETTABLE.items():
        about = option.metadata
        if not wanted(name, about):
            continue
        if about["group"] not in groups:
            groups[about["group"]] = parser.add_argument_group(about["group"])
        has_default = option.default not in (None, (), False, MISSING) and not parser.get_default(
            "resumes"
        )
        how: dict[str, Any] = {"metavar": about["metavar"]}
        if about["check"] is switch:
            how = {"action": "store_true"}
        elif about["check"] in LISTS:
            how["action"] = "append"
        groups[about["group"]].add_argument(
            *about["flags"],
            dest=name,
            default=None,
            help=about["help"] + (f" (default: {option.default})" if has_default else ""),
            **how,
        )
    return groups


def given_options(args: argparse.Namespace) -> dict[str, Any]:
    given = {name: getattr(args, name, None) for name in SETTABLE}
    # A local server needs no key, so one from an unset shell variable is as good as none.
    return {
        name: checked(name, value, SETTABLE[name].metadata["flags"][0])
        for name, value in given.items()
        if value is not None and (value, name) != ("", "model_api_key")
    }
