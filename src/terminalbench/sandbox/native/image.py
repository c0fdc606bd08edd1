"""A native sandbox starts from an image in this form."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Image:
    """This image is ready to run: its layers are folders on this machine."""

    identity: str
    layers: tuple[str, ...]
    """Folders, topmost first."""
    config: Mapping[str, Any]
    """The `config` object of an OCI image."""
    borrowed: tuple[str, ...] = ()
    """This machine's folders that appear read-only, at the same path."""
    hidden: tuple[str, ...] = ()
    """Folders within those that appear empty."""
    listing: str | None = None
    """The digest of its files' names, sizes, modes and times when it was stored."""
