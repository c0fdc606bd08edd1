"""This module unpacks a task's archive, which is not trusted, and computes a package's digest."""

import gzip
import hashlib
import os
import shutil
import tarfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import IO, cast

from terminalbench.tasks.walk import (
    MAX_FILES,
    MAX_FOLDER_DEPTH,
    MAX_TREE_BYTES,
    portable_mode,
    walk,
)

_PIECE = 1 << 16
_BYTES_FOR_A_HEADER = 4096
# Tools leave these in a folder that is only looked at.
_LITTER = {".DS_Store", "__pycache__"}


class BadArchive(Exception):
    """The text says what is wrong with the archive."""


def unpack(archive: Path, folder: Path) -> None:
    """Harbor packs only plain files, and its digest covers nothing else."""
    folder.mkdir()
    try:
        with gzip.open(archive) as compressed:
            stream = _BoundedReader(compressed)
            with tarfile.open(fileobj=cast(IO[bytes], stream), mode="r|", bufsize=_PIECE) as tar:
                _extract(tar, stream, folder)
    except (FileExistsError, NotADirectoryError):
        raise BadArchive("it has two files of one name, as this disk compares names") from None
    except (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError, ValueError) as error:
        raise BadArchive(f"it is damaged ({error})") from None
    except RecursionError:
        raise BadArchive("it is damaged") from None


def has_digest(folder: Path, digest: str) -> bool:
    hashes = {}
    for entry in walk(folder, warn=lambda message: None):
        if isinstance(entry.content, Path):
            with entry.content.open("rb") as file:
                hashes[entry.path] = hashlib.file_digest(file, "sha256").hexdigest()
        elif entry.content is not None:
            return False
    tidy = {path: hashed for path, hashed in hashes.items() if _LITTER.isdisjoint(path.split("/"))}
    return digest in (_digest(hashes), _digest(tidy))


def _digest(hashes: Mapping[str, str]) -> str:
    lines = "".join(f"{path}\0{hashed}\n" for path, hashed in sorted(hashes.items()))
    return hashlib.sha256(os.fsencode(lines)).hexdigest()


class _BoundedReader:
    """This reads no more than the files so far account for, as tarfile keeps headers in memory."""

    def __init__(self, stream: gzip.GzipFile) -> None:
        self._stream = stream
        self.allowance = 4 * _PIECE

    def read(self, size: int) -> bytes:
        piece = self._stream.read(size)
        self.allowance -= len(piece)
        if self.allowance < 0:
            raise BadArchive("its headers are larger than those of a task can be")
        return piece


def _extract(tar: tarfile.TarFile, stream: _BoundedReader, folder: Path) -> None:
    size = 0
    for count, member in enumerate(tar, 1):
        size += max(member.size, 0)
        if count > MAX_FILES or size > MAX_TREE_BYTES:
            raise BadArchive(
                f"it holds more than the limit of {MAX_FILES:,} files or {MAX_TREE_BYTES >> 30} GB"
            )
        stream.allowance += _BYTES_FOR_A_HEADER
        if member.isdir():
            continue
        shown, parts = repr(member.name[:200]), member.name.removeprefix("./").split("/")
        if not member.isreg() or member.issparse():
            raise BadArchive(f"{shown} is not a plain file")
        if {"", ".", ".."} & {*parts}:
            raise BadArchive(f"{shown} is not a path inside the task")
        if len(parts) > MAX_FOLDER_DEPTH:
            raise BadArchive(f"it has folders deeper than the limit of {MAX_FOLDER_DEPTH} levels")
        stream.allowance += member.size
        path, content = folder.joinpath(*parts), tar.extractfile(member)
        assert content
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("xb") as file:
            shutil.copyfileobj(content, file, _PIECE)
        path.chmod(portable_mode(member.mode))
