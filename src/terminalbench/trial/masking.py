"""This masks keys and passed variables in an archive of changes, and puts variables back.

A passed variable leaves its name where its value was, so that a regrade which is given the same
value has the exact files. A model's key cannot be put back.
"""

import hashlib
import io
import json
import os
import re
import tarfile
from collections.abc import Mapping
from typing import IO

from terminalbench.core.redaction import Redactor

ATTRIBUTE = "SCHILY.xattr."

_PLACES = "comment"  # Every tar ignores this header.
_ROUNDS = 100_000


class Masker:
    """This masks one archive, and notes where each passed value stood."""

    def __init__(self, redactor: Redactor) -> None:
        self.redactor = redactor
        self._longest_first = sorted(redactor.passed.items(), key=lambda item: -len(item[1]))
        self._used: set[str] = set()
        self.lost: list[str] = []
        """The paths that cannot be put back as they were."""

    def text(self, text: str, path: str) -> str:
        named = text
        for name, value in self._longest_first:
            if value in named:
                named = named.replace(value, _placeholder(name))
                self._used.add(name)
        masked = self.redactor.keys_only.text(named)
        if unmask_text(masked, self.redactor.passed) != text:
            self.lost.append(self.redactor.text(path))
        return masked

    def copy(self, archive: IO[bytes], sink: IO[bytes]) -> None:
        """Member by member, since a header holds a checksum, and only the start of a long name."""
        with tarfile.open(fileobj=archive, mode="r:") as members:
            for member in members:
                path, content = f"/{member.name}", _content(members, member)
                headers = {
                    name: self.text(value, path) if name != "mtime" else value
                    for name, value in member.pax_headers.items()
                    if name == "mtime" or name.startswith(ATTRIBUTE)
                }
                if (masked := self.redactor.content(content)) != content:
                    headers[_PLACES] = json.dumps(places := self._places(content))
                    if _filled(masked, places, self.redactor.passed) != content:
                        self.lost.append(self.redactor.text(path))
                member.name, member.linkname = (
                    self.text(n, path) for n in (member.name, member.linkname)
                )
                member.pax_headers = headers
                _write(member, masked, sink)
        sink.write(bytes(2 * tarfile.BLOCKSIZE))

    def checks(self, salt: str) -> dict[str, str]:
        """For each variable that was masked, a slow hash by which to know its value again."""
        return {name: check(self.redactor.passed[name], salt) for name in sorted(self._used)}

    def _places(self, content: bytes) -> dict[str, list[int]]:
        places = {}
        for name, value in self._longest_first:
            if found := [m.start() for m in re.finditer(re.escape(os.fsencode(value)), content)]:
                places[name] = found
                self._used.add(name)
        return places


def check(value: str, salt: str) -> str:
    return hashlib.pbkdf2_hmac("sha256", os.fsencode(value), salt.encode(), _ROUNDS).hex()


def unmask_text(text: str, values: Mapping[str, str]) -> str:
    for name, value in values.items():
        text = text.replace(_placeholder(name), value)
    return text


def unmask_archive(archive: bytes, values: Mapping[str, str]) -> bytes:
    sink = io.BytesIO()
    with tarfile.open(fileobj=io.BytesIO(archive), mode="r:") as members:
        for member in members:
            content, headers = _content(members, member), dict(member.pax_headers)
            places = json.loads(headers.pop(_PLACES, "{}"))
            member.pax_headers = {name: unmask_text(text, values) for name, text in headers.items()}
            member.name, member.linkname = (
                unmask_text(n, values) for n in (member.name, member.linkname)
            )
            _write(member, _filled(content, places, values), sink)
    return sink.getvalue() + bytes(2 * tarfile.BLOCKSIZE)


def _placeholder(name: str) -> str:
    return f"[redacted {name}]"


def _content(members: tarfile.TarFile, member: tarfile.TarInfo) -> bytes:
    file = members.extractfile(member) if member.isreg() else None
    return file.read() if file else b""


def _filled(masked: bytes, places: Mapping[str, list[int]], values: Mapping[str, str]) -> bytes:
    content = bytearray(masked)
    for name, starts in places.items():
        value = os.fsencode(values[name])
        for start in starts:
            content[start : start + len(value)] = value
    return bytes(content)


def _write(member: tarfile.TarInfo, content: bytes, sink: IO[bytes]) -> None:
    sink.writelines((member.tobuf(), content, bytes(-len(content) % tarfile.BLOCKSIZE)))
