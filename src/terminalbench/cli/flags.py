"""This turns the declared settings into flags, and the parsed flags into their values."""

import argparse
from collections.abc import Callable
from typing import Any

from terminalbench.core.settings import Setting, switch
from terminalbench.runs.config import SETTINGS, merge

_GROUPS = ("tasks", "sandbox", "agent", "limits", "results")


def add_settings(
    parser: argparse.ArgumentParser, wanted: Callable[[str, Setting], bool]
) -> dict[str, Any]:
    """Add a flag for each setting that is `wanted`. Returns the groups."""
    groups = {title: parser.add_argument_group(title) for title in _GROUPS}
    for name, setting in SETTINGS.items():
        if not wanted(name, setting):
            continue
        how: dict[str, Any] = {"metavar": setting.metavar}
        if setting.check is switch:
            how = {"action": "store_true"}
        elif isinstance(setting.default, tuple | dict):
            how["action"] = "append"
        has_default = setting.default and not parser.get_default("resumes")
        help = setting.help + (f" (default: {setting.default})" if has_default else "")
        groups[setting.group].add_argument(
            *setting.flags, dest=name, default=None, help=help, **how
        )
    return groups


def given_settings(args: argparse.Namespace) -> dict[str, Any]:
    given = {}
    for name, setting in SETTINGS.items():
        value, flag = getattr(args, name, None), setting.flags[0]
        # A local server needs no key, so one from an unset shell variable is as good as none.
        if value is None or (value, name) == ("", "model_api_key"):
            continue
        if isinstance(setting.default, dict):
            given[name] = merge(setting.checked(each, flag) for each in value)
        else:
            given[name] = setting.checked(value, flag)
    return given
