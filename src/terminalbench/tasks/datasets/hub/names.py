"""This module reads the names of the hub's packages."""

import re
from dataclasses import dataclass, replace
from typing import Self

LATEST = "latest"
SHA256 = "sha256:"

_PART = r"(?![\w.-]*\.\.)[A-Za-z0-9][\w.-]{0,199}"
_NAME = re.compile(rf"({_PART})/({_PART})(?:@(\S{{0,200}}))?", re.ASCII)


@dataclass(frozen=True)
class HubName:
    """This names a version of a package, by a tag, a revision number or a digest."""

    org: str
    name: str
    ref: str = LATEST

    @classmethod
    def parse(cls, text: str) -> Self | None:
        if not (found := _NAME.fullmatch(text.strip())) or not found[0].isprintable():
            return None
        ref = found[3] or LATEST
        if ref.lower().startswith(SHA256):
            ref = ref.lower()
        elif ref.isascii() and ref.isdigit():
            ref = str(int(ref))
        return cls(found[1], found[2], ref)

    def __str__(self) -> str:
        return f"{self.package}@{self.ref}"

    def at(self, ref: str) -> Self:
        return replace(self, ref=ref)

    @property
    def package(self) -> str:
        return f"{self.org}/{self.name}"

    @property
    def digest(self) -> str | None:
        """This is the digest that the name asks for, in hex. It may be only the start of one."""
        return self.ref.removeprefix(SHA256) if self.ref.startswith(SHA256) else None

    @property
    def is_revision(self) -> bool:
        return self.ref.isascii() and self.ref.isdigit()

    @property
    def is_tag(self) -> bool:
        return self.digest is None and not self.is_revision
