"""Keeping the files that an agent changed, and putting them back into a fresh sandbox."""

import asyncio
import gzip
import json
import tarfile
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

from terminalbench.errors import Fault, Party
from terminalbench.publish import publish
from terminalbench.redaction import Redactor
from terminalbench.sandbox.commands import run
from terminalbench.sandbox.protocol import Changes, Command, Sandbox

ARCHIVE = "changes.tar.gz"
LISTING = "changes.json"
FORMAT = "terminalbench.changes.v1"

_LISTED_IN_DETAILS = 200
_RESTORE_TIMEOUT = 600


async def keep_changes(
    sandbox: Sandbox, directory: Path, limit: int, redactor: Redactor
) -> Changes:
    with tempfile.TemporaryFile(dir=directory) as archive:
        changes = await sandbox.changes(archive, limit)
        files = [[change.kind, change.path] for change in changes.files]
        listing = {"format": FORMAT, "complete": changes.complete, "files": files}
        publish(directory / LISTING, redactor.json(listing))
        if changes.archived and changes.files:
            await asyncio.to_thread(_compress, archive, directory / ARCHIVE, redactor)
    return changes


def describe_changes(changes: Changes, running: list[str]) -> dict[str, Any]:
    """For the details file. `running` are the processes that the agent left alive."""
    counts = Counter(change.kind for change in changes.files)
    listed = changes.files[:_LISTED_IN_DETAILS]
    return {
        **{kind: counts[kind] for kind in ("added", "modified", "deleted")},
        "files": [{"path": change.path, "kind": change.kind} for change in listed],
        "kept": changes.archived,
        "processes": running[:_LISTED_IN_DETAILS],
    }


async def restore_changes(sandbox: Sandbox, directory: Path) -> None:
    files = json.loads((directory / LISTING).read_bytes())["files"]
    if not files:
        return
    deleted = [path for kind, path in files if kind == "deleted"]
    archive = await asyncio.to_thread(gzip.decompress, (directory / ARCHIVE).read_bytes())
    await apply_changes(sandbox, deleted, archive)


async def apply_changes(sandbox: Sandbox, deleted: Sequence[str], archive: bytes) -> None:
    """Our tar unpacks it inside the sandbox, where a hostile archive can reach nothing."""
    names = b"".join(f"./{path.lstrip('/')}\0".encode(errors="replace") for path in deleted)
    # The image may have no `rm`, but tar can remove what it has archived.
    removal = ("-cf", "/dev/null", "--remove-files", "--ignore-failed-read", "--null", "-T", "-")
    unpacking = ("-xpf", "-", "--numeric-owner", "--read-full-records", "--record-size=256K")
    for options, stdin in ((removal, names), (unpacking, archive)):
        if not stdin:
            continue
        command = Command(sandbox.facts.tools.program("tar", *options), cwd="/", user="0:0")
        result = await run(sandbox, command, stdin=stdin, timeout=_RESTORE_TIMEOUT, limit=2**16)
        if result.exit_code:
            raise Fault(
                Party.SANDBOX, f"The kept files could not be put back: {result.output[-500:]}"
            )


def _compress(archive: IO[bytes], target: Path, redactor: Redactor) -> None:
    """Member by member, since a header holds a checksum, and only the start of a long name."""
    archive.seek(0)
    with (
        tarfile.open(fileobj=archive, mode="r:") as members,
        gzip.open(target, "wb", compresslevel=1) as compressed,
    ):
        for member in members:
            member.name, member.linkname = map(redactor.text, (member.name, member.linkname))
            member.pax_headers = {}
            compressed.write(member.tobuf())
            if member.isreg() and (content := members.extractfile(member)):
                held = b""
                while piece := content.read(2**20):
                    ready, held = redactor.split(held + piece)
                    compressed.write(ready)
                compressed.write(held + bytes(-member.size % tarfile.BLOCKSIZE))
        compressed.write(bytes(2 * tarfile.BLOCKSIZE))
