"""An image is identified by what it was made from, alike in any cache and on either back end.

No two builds have the same bytes, so one of ours carries its recipe in a label. Any other image
is known by its layers and its settings, without the times and names that a store adds.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from terminalbench.sandbox.image_names import OURS

RECIPE = "terminalbench.recipe"
"""The label. It holds a digest of the build's inputs, then `name=identity` for each image used."""

Config = Mapping[str, Any]
"""An image's `config` object."""

_SETTINGS = """
    Cmd Entrypoint Env ExposedPorts Healthcheck OnBuild Shell StopSignal User Volumes WorkingDir
"""


def recipe_label(name: str, used: Mapping[str, str | None]) -> dict[str, str]:
    """For the build `name`. It is empty if an image's identity is unknown, and never inherited."""
    words = (name.rpartition(":")[2], *(f"{image}={used[image]}" for image in sorted(used)))
    return {RECIPE: " ".join(words) if all(used.values()) else ""}


def identity_of(name: str, architecture: str, layers: Sequence[str], config: Config) -> str:
    """`layers` are the digests of the uncompressed layers."""
    settings = {key: config[key] for key in _SETTINGS.split() if config.get(key)}
    made_from = [architecture, _recipe(name, config) or [layers, settings]]
    return f"sha256:{hashlib.sha256(json.dumps(made_from, sort_keys=True).encode()).hexdigest()}"


def bases_of(name: str, config: Config) -> dict[str, str] | None:
    """The identities of the images that a build used, by name. None if it has no recipe."""
    words = _recipe(name, config).split()
    return dict(word.partition("=")[::2] for word in words[1:]) if words else None


def with_bases(images: Mapping[str, Config]) -> Iterator[str]:
    """The images' names, each after those that it was built on."""
    for name, config in images.items():
        yield from bases_of(name, config) or ()
        yield name


def _recipe(name: str, config: Config) -> str:
    # Under another name, the image may be someone's own build on top of ours.
    return str((config.get("Labels") or {}).get(RECIPE, "")) if name.startswith(OURS) else ""
