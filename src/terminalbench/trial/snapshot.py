"""This keeps the files that an agent changed, and puts them back exactly or not at all."""

import asyncio
import gzip
import json
import mmap
import os
import zlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import IO, cast

from terminalbench.core.errors import Fault, Party
from terminalbench.core.publish import publish
from terminalbench.core.redaction import Redactor
from terminalbench.sandbox.commands import run
from terminalbench.sandbox.protocol import Changes, Command, Sandbox
from terminalbench.tasks.task import Task
from terminalbench.trial.masking import ATTRIBUTE, Masker, check, unmask_archive, unmask_text
from terminalbench.trial.originals import given_files

ARCHIVE = "changes.tar.gz"
LISTING = "changes.json"
FORMAT = "terminalbench.changes.v1"

_RESTORE_TIMEOUT = 600
_PATHS_AT_ONCE = 200
_MEMBER, _COMPRESSING = 2**23, 4
"""A gzip file may have several members, which that many threads compress at once."""


class NotRestored(Fault):
    """The agent's files cannot be put back as they were."""

    def __init__(self, reason: str) -> None:
        super().__init__(Party.SANDBOX, f"The agent's files cannot be put back exactly: {reason}")


@dataclass(frozen=True)
class ChangedFiles:
    """These changes turn a new sandbox into a copy of the agent's."""

    deleted: tuple[str, ...]
    archive: bytes
    began: float | None
    """When the agent's sandbox was started, by the wall clock."""

    @classmethod
    async def of(cls, changes: Changes, archive: IO[bytes], began: float) -> "ChangedFiles":
        archive.seek(0)
        content = await asyncio.to_thread(archive.read) if changes.files else b""
        return cls(tuple(c.path for c in changes.files if c.kind == "deleted"), content, began)

    @classmethod
    async def stored_in(cls, directory: Path, passed: Mapping[str, str]) -> "ChangedFiles":
        """`passed` has the variables that may have been masked in them."""
        name = LISTING
        try:
            listing = json.loads((directory / name).read_bytes())
            files, name, archive = listing["files"], ARCHIVE, b""
            if files:
                archive = await asyncio.to_thread(gzip.decompress, (directory / name).read_bytes())
                if not archive:
                    raise EOFError("it is empty")
            deleted = tuple(path for kind, path in files if kind == "deleted")
        except (OSError, EOFError, zlib.error, ValueError, LookupError, TypeError) as error:
            raise NotRestored(f"{directory / name} is missing or damaged ({error}).") from None
        if masked := listing.get("masked"):
            raise NotRestored(f"a key was masked in {', '.join(masked[:3])}.")
        began, checks = listing.get("began"), listing.get("variables", {})
        for name, expected in checks.items():
            if check(passed.get(name, ""), repr(began)) != expected:
                raise NotRestored(f"they held the value of {name}. Export it as it was then.")
        if checks:
            deleted = tuple(unmask_text(path, passed) for path in deleted)
            archive = await asyncio.to_thread(unmask_archive, archive, passed)
        return cls(deleted, archive, began)

    async def restore(self, sandbox: Sandbox, task: Task, *, in_place: bool = False) -> None:
        """Our tar unpacks it inside the sandbox, where a hostile archive can reach nothing.

        With `in_place`, a process that has one of the files open sees its new content.
        """
        if self.began and self.archive:  # Or the task's files would be newer than the agent's.
            given = [path for path, _ in given_files(task, sandbox.facts.workdir)]
            for start in range(0, len(given), _PATHS_AT_ONCE):
                some = given[start : start + _PATHS_AT_ONCE]
                await _run(sandbox, "touch", "-c", "-d", f"@{self.began:.3f}", "--", *some)
        if self.deleted:
            # The image may have no `rm`, but tar can remove what it has archived.
            removal = ("-cf", "/dev/null", "--remove-files", "--ignore-failed-read", "--null")
            names = b"".join(os.fsencode(f"./{path.lstrip('/')}\0") for path in self.deleted)
            await _run(sandbox, "tar", *removal, "-T", "-", stdin=names)
        if self.archive:
            options = ["-xpf", "-", "--numeric-owner", "--read-full-records", "--record-size=256K"]
            options += ["--warning=no-timestamp", "--warning=no-unknown-keyword"]
            if in_place:
                options.append("--overwrite")
            if ATTRIBUTE.encode() in self.archive:
                options += ["--xattrs", "--xattrs-include=*"]
            # An attribute that cannot be set is only a warning to tar.
            if warnings := await _run(sandbox, "tar", *options, stdin=self.archive):
                raise NotRestored(warnings[-500:])


async def keep_changes(
    changes: Changes,
    archive: IO[bytes],
    began: float,
    directory: Path,
    limit: int,
    redactor: Redactor,
) -> bool:
    """Store the list, and the files if they fit `limit`. Says whether the files were stored."""
    fits = not changes.files or os.fstat(archive.fileno()).st_size <= limit
    masker = Masker(redactor)
    files = [(change.kind, change.path) for change in changes.files]
    paths = "\0".join(path for _, path in files)
    if is_named := redactor.text(paths) != paths:
        files = [(kind, masker.text(path, path)) for kind, path in files]
    if changes.archived and fits and files:
        await asyncio.to_thread(_compress, archive, directory / ARCHIVE, masker, is_named)
    else:
        (directory / ARCHIVE).unlink(missing_ok=True)  # An earlier step's.
    listing = {"format": FORMAT, "complete": changes.complete, "began": began, "files": files}
    listing |= {"masked": [*dict.fromkeys(masker.lost)], "variables": masker.checks(repr(began))}
    publish(directory / LISTING, json.dumps(listing))
    return changes.archived and fits


async def _run(sandbox: Sandbox, program: str, *args: str, stdin: bytes = b"") -> str:
    command = Command(sandbox.facts.tools.program(program, *args), cwd="/", user="0:0")
    result = await run(sandbox, command, stdin=stdin, timeout=_RESTORE_TIMEOUT, limit=2**16)
    if result.exit_code:
        raise NotRestored(result.output[-500:].strip())
    return result.output.strip()


def _compress(archive: IO[bytes], target: Path, masker: Masker, is_named: bool) -> None:
    """`is_named` if a path has something to mask."""
    archive.seek(0)  # This flushes it too.
    with mmap.mmap(archive.fileno(), 0, access=mmap.ACCESS_READ) as whole:
        if is_named or masker.redactor.occurs_in(whole):
            with gzip.open(target, "wb", compresslevel=1) as compressed:
                masker.copy(archive, cast(IO[bytes], compressed))
            return

        def member(start: int) -> bytes:
            return gzip.compress(whole[start : start + _MEMBER], compresslevel=1)

        starts = range(0, len(whole), _MEMBER)
        with target.open("wb") as file, ThreadPoolExecutor(_COMPRESSING) as threads:
            file.writelines((threads.map if len(starts) > 1 else map)(member, starts))
