"""This follows a sandbox's symbolic links without touching any file."""

import re
from collections.abc import Iterable, Mapping

_MAX_LINKS = 40  # As Linux has it.
_OWN_ROOT = re.compile(r"/proc/[^/]+(?:/task/[^/]+)?/root")


def resolve(path: str, links: Mapping[str, str]) -> str | None:
    """Where the absolute `path` leads, given each link's target. None if it never gets there."""
    reached, ahead, followed = "", path.split("/"), 0
    while ahead:
        name = ahead.pop(0)
        if name == "..":
            reached = reached.rpartition("/")[0]
        elif (target := links.get(f"{reached}/{name}")) is not None:
            if (followed := followed + 1) > _MAX_LINKS:
                return None
            reached, ahead = "" if target.startswith("/") else reached, target.split("/") + ahead
        elif name not in ("", "."):
            reached = "" if _OWN_ROOT.fullmatch(f"{reached}/{name}") else f"{reached}/{name}"
    return reached or "/"


def is_within(path: str | None, folders: Iterable[str]) -> bool:
    return path is not None and any(f"{path}/".startswith(f"{f.rstrip('/')}/") for f in folders)
