"""The index lists each native image's layers by its name, so a ready one costs one small read."""

import hashlib
import json
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from terminalbench.core.publish import publish
from terminalbench.sandbox.image_identity import bases_of
from terminalbench.sandbox.image_names import BUILT
from terminalbench.sandbox.images import Listing
from terminalbench.sandbox.native.image import Image

Entry = dict[str, Any]
"""An image's `name`, `identity`, `layers`, `config` and `listing`. One that `build` made, and
that buildah therefore does not know, also has `built`."""

_FORMAT = 3


class Index:
    """This keeps a file for each image of the store in `directory`."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def path(self, name: str) -> Path:
        kind = "built" if name.startswith(BUILT) else "named"
        digest = hashlib.sha256(name.encode()).hexdigest()
        return self._directory / "index" / f"{kind}-{digest}.json"

    def entry(self, name: str) -> Entry:
        """Empty if there is none."""
        with suppress(OSError, ValueError):
            entry: Entry = json.loads(self.path(name).read_text())
            if entry["format"] == _FORMAT:  # It is a cache: any other is made anew.
                return entry
        return {}

    def find(self, name: str) -> Image | None:
        image = self.image(entry) if (entry := self.entry(name)) else None
        return image if image and all(map(os.path.lexists, image.layers)) else None

    def image(self, entry: Entry) -> Image:
        layers = tuple(str(self._directory / layer) for layer in entry["layers"])
        return Image(entry["identity"], layers, entry["config"], listing=entry.get("listing"))

    def relative(self, layers: Sequence[str]) -> list[str]:
        """An entry names its layers so, since the store may be moved."""
        return [os.path.relpath(layer, self._directory) for layer in layers]

    def add(self, entry: Entry) -> Image:
        (path := self.path(entry["name"])).parent.mkdir(exist_ok=True)
        publish(path, json.dumps({"format": _FORMAT, **entry}))
        return self.image(entry)

    def own_listings(self) -> Iterator[Listing]:
        for _, entry in self._built_entries():
            if built := entry.get("built"):
                size, identity = f"+{built['size'] / 1e6:,.1f} MB", entry["identity"][7:19]
                created = time.strftime("%b %d, %Y %H:%M", time.localtime(built["time"]))
                yield Listing(entry["name"], identity, size, created)

    def forget(self, *, built_only: bool) -> None:
        for path in self._directory.glob(f"index/{'built' if built_only else '*'}-*.json"):
            path.unlink(missing_ok=True)

    def forget_builds_on_another(self, name: str, identity: str) -> list[str]:
        """Those built on another image of this name, or that cannot say what they were built on."""
        forgotten = []
        for path, entry in self._built_entries():
            with suppress(OSError, LookupError):
                bases = bases_of(entry["name"], entry["config"])
                if bases is None or bases.get(name, identity) != identity:
                    path.unlink()
                    forgotten.append(entry["name"])
        return forgotten

    def _built_entries(self) -> Iterator[tuple[Path, Entry]]:
        for path in self._directory.glob("index/built-*.json"):
            with suppress(OSError, ValueError):
                yield path, json.loads(path.read_text())
