"""A registered profile says what a measurement is, and what it may not claim.

Each JSON file in `registry/` holds the profiles of one schema. `v1.json` is the protocol's own
list and never changes; to register more, add a file.
"""

import json
import os
import re
from functools import cache
from typing import NamedTuple

from terminalbench.core.json_type import Json

CLAIM_FIELDS = ("classification", "scope", "observed_boundary", "limitations", "excluded_claims")
METHOD_FIELDS = ("method_id", "method_version", "unit", "direction")
CONTRACT_FIELDS = ("profile_id", "profile_version", *METHOD_FIELDS, *CLAIM_FIELDS)

_REGISTRY = os.path.join(os.path.dirname(__file__), "registry")


class Profile(NamedTuple):
    """A profile fixes one measurement's method, workload, claims and required controls."""

    registry: str
    """Its file's name, without `.json`."""
    schema: str
    profile_id: str
    profile_version: str
    metric: str
    unit: str
    classification: str
    method_id: str
    method_version: str
    scope: str
    observed_boundary: str
    direction: str
    limitations: list[str]
    excluded_claims: list[str]
    required_controls: list[str]
    backends: tuple[str, ...] | list[str] = ()
    variants: tuple[str | None, ...] | list[str | None] = (None,)
    variant_geometry: Json | None = None
    variant_pattern: str | None = None
    """A regular expression that takes the place of `variants`."""
    shell_required: bool = False
    workload_id: str = ""
    workload_version: str | None = None
    """None leaves it to the report, such as a payload's digest. The gate still compares it."""
    canonical_note: str | None = None

    def contract(self) -> Json:
        """The fields that a report copies, to carry its claims with it."""
        fields = {name: getattr(self, name) for name in CONTRACT_FIELDS}
        return {name: [*v] if isinstance(v, list) else v for name, v in fields.items()}

    def workload_of(self, variant: object) -> str:
        return self.workload_id.replace("{variant}", variant if isinstance(variant, str) else "")

    def allows_variant(self, variant: object) -> bool:
        if bounds := self.variant_geometry:
            size = isinstance(variant, str) and re.fullmatch("([0-9]{1,9})x([0-9]{1,9})", variant)
            sides = (bounds["width"], bounds["rows"])
            return bool(
                size and all(low <= int(size[n]) <= high for n, (low, high) in enumerate(sides, 1))
            )
        if self.variant_pattern:
            return isinstance(variant, str) and bool(re.fullmatch(self.variant_pattern, variant))
        return variant in self.variants

    def describe_variants(self) -> str:
        if bounds := self.variant_geometry:
            return "a size from {0[0]}x{1[0]} to {0[1]}x{1[1]}".format(
                bounds["width"], bounds["rows"]
            )
        if self.variant_pattern:
            return f"text that matches {self.variant_pattern}"
        return "one of " + ", ".join(variant or "null" for variant in self.variants)


@cache
def profiles() -> dict[str, Profile]:
    """Every registered profile, by its id."""
    found: dict[str, Profile] = {}
    for name in sorted(os.listdir(_REGISTRY)):
        if not name.endswith(".json"):
            continue
        with open(os.path.join(_REGISTRY, name), "rb") as file:
            registry = json.load(file)
        for entry in registry["profiles"]:
            profile = Profile(name.removesuffix(".json"), registry["schema"], **entry)
            if found.setdefault(profile.profile_id, profile) is not profile:
                raise ValueError(f"{name} registers {profile.profile_id} a second time")
    return found
