"""A container's files and processes, as its file server reports and changes them."""

import asyncio
import io
import os
import posixpath
import tempfile
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

from terminalbench.core import timers
from terminalbench.core.errors import Fault, Party
from terminalbench.core.publish import publish
from terminalbench.sandbox.load import MAX_FILE, parse_load
from terminalbench.sandbox.protocol import (
    AGENT_HOME,
    BUNDLE_MOUNT,
    MAX_COMMAND_LINE,
    SCRATCH_PREFIX,
    SHARED_MEMORY,
    Changes,
    Download,
    Load,
    Sink,
    Stamp,
)
from terminalbench.sandbox.remote import archives
from terminalbench.sandbox.remote.changes import MAX_SURVEY, Baseline, compare
from terminalbench.sandbox.remote.file_server import FileServer, FileServerLost, Starter
from terminalbench.sandbox.storage import Disk
from terminalbench.sandbox.toolkit import MOUNT
from terminalbench.sandbox.usage import FIND_FORMAT, DiskUsage
from terminalbench.tasks.tree import Tree

_STOP_TIMEOUT = 20
_CLOCK_TICK = 0.01  # A file's time may lag the clock by this much.
_PATHS_AT_ONCE = 200  # Of the longest, these still fit a command line.
_MAX_REPLY = 2**24
_NOT_ON_DISK = ("/dev", "/proc", "/sys", MOUNT, BUNDLE_MOUNT)
_UNSURVEYED = (*_NOT_ON_DISK, AGENT_HOME, f"{SHARED_MEMORY}/{SCRATCH_PREFIX}*")
# The daemon mounts these, and touches them when the network changes or gains a container.
_NETWORK_FILES = ("/etc/hostname", "/etc/hosts", "/etc/resolv.conf")


class RemoteFiles:
    def __init__(
        self,
        starter: Starter,
        diagnose: Callable[[str, bool], Awaitable[Fault]],
        foreign: Sequence[str] = (),
        is_stopped: Callable[[], Awaitable[bool]] | None = None,
    ) -> None:
        """`diagnose` gives the fault to raise when the file server cannot be had."""
        self._file_server, self._diagnose = FileServer(starter, is_stopped), diagnose
        self._foreign = foreign
        self._skipped = (*_UNSURVEYED, *foreign)
        self._baseline: Baseline | None = None
        self._network_changed = False

    async def ping(self) -> None:
        await self._ask("true")

    async def now(self) -> str:
        """The time by the container's clock."""
        return f"{float((await self._ask('now'))[1]):.6f}"

    async def stop(self, pid: int) -> None:
        """Kill its session and its descendants."""
        with suppress(TimeoutError):
            async with timers.timeout(_STOP_TIMEOUT):
                await self._ask("stop", pid)

    async def open_folders(self, paths: Sequence[str]) -> None:
        code, said = await self._ask("open", *paths) if paths else (0, b"")
        if code:
            raise Fault(Party.TASK, f"A folder could not be made: {said.decode(errors='replace')}")

    async def upload(self, files: Tree, folder: str, owner: tuple[int, int]) -> None:
        with tempfile.TemporaryFile() as both:
            sizes = [
                await asyncio.to_thread(archives.pack, entries, both, owner) if entries else 0
                for entries in (archives.folders_of(files), archives.leaves_of(files))
            ]
            words = ("upload", posixpath.normpath(folder), "+{}:+{}".format(*owner), *sizes)
            code, said = await self._ask(*words, attachment=both)
        if code:
            why = said.decode(errors="replace").strip()[-500:]
            raise Fault(Party.SANDBOX, f"Files could not be put in {folder}: {why}")

    async def download(self, path: str, limit: int, *, file_only: bool = False) -> Download | None:
        size = limit + archives.HEADROOM
        if "\0" in path:
            return None
        _, data = await self._ask("download", path, limit, size, file_only or "", limit=size)
        return await asyncio.to_thread(archives.unpack, data, posixpath.basename(path), limit)

    async def mark(self, known: Path | None = None) -> None:
        """`known` is where the list of this container's paths is kept, for others like it."""
        if known and known.exists():
            self._baseline = Baseline(await self.now(), known.read_bytes())
            await asyncio.sleep(_CLOCK_TICK)
        else:
            self._baseline = await asyncio.to_thread(Baseline.of, await self._survey(""))
            if known:
                known.parent.mkdir(parents=True, exist_ok=True)
                publish(known, self._baseline.packed)
        self._network_changed = False

    def forget_network_files(self) -> None:
        self._network_changed = True

    async def changes(self, archive: IO[bytes], limit: int, born: float) -> Changes:
        """`born` is a time before the container was made, by the daemon's clock."""
        if self._baseline is None:
            raise RuntimeError("Call mark() first.")
        words = ("skim", born, self._baseline.time, MAX_SURVEY, *self._skipped)
        failed, survey = await self._ask(*words, limit=MAX_SURVEY)
        found = None if failed else await asyncio.to_thread(compare, self._baseline, survey)
        if found is None:
            survey = await self._survey(self._baseline.time)
            found = await asyncio.to_thread(compare, self._baseline, survey)
        assert found
        ignored = _NETWORK_FILES if self._network_changed else ()
        files = tuple(change for change in found.changes if change.path not in ignored)
        # A mount cannot be put back from an archive.
        restorable = found.complete and not any(file.path in _NETWORK_FILES for file in files)
        paths = [path for path in found.to_archive if path.decode("latin-1") not in _NETWORK_FILES]
        archived = restorable and await self._archive(paths, archive, limit)
        return Changes(files, found.complete, archived)

    async def stamps(self, paths: Sequence[str], read: bool) -> dict[str, Stamp]:
        found = {}
        for start in range(0, len(paths), _PATHS_AT_ONCE):
            some = paths[start : start + _PATHS_AT_ONCE]
            _, said = await self._ask("stamps", read or "", *some, limit=_MAX_REPLY)
            for record in said.split(b"\0"):
                with suppress(ValueError):
                    mode, *times, path = record.split(b" ", 3)
                    accessed, changed = (int(time.replace(b".", b"")) for time in times)
                    found[os.fsdecode(path)] = Stamp(int(mode, 16), accessed, changed)
        return found

    async def load(self) -> Load:
        _, said = await self._ask("load", MAX_FILE, limit=_MAX_REPLY)
        words = said.decode(errors="replace").split("\0")
        return parse_load(dict(zip(words[::2], words[1::2], strict=False)))

    async def stored_bytes(self, born: float, since: str) -> int:
        usages: list[DiskUsage] = []

        def restart() -> Sink:
            usages.append(DiskUsage())
            return usages[-1]

        words = ("stored", born, since, FIND_FORMAT, *_NOT_ON_DISK, *self._foreign)
        await self._stream(words, restart)
        return usages[-1].bytes

    async def disk(self) -> Disk:
        try:
            free, blocks, files, size = map(int, (await self._ask("disk"))[1].split())
        except ValueError:
            raise Fault(Party.SANDBOX, "The disk's free space cannot be read.") from None
        return Disk(free * size, blocks * size, files)

    async def processes(self) -> list[str]:
        _, said = await self._ask("processes", MAX_COMMAND_LINE, limit=2**20)
        lines = (line.strip() for line in said.decode(errors="replace").split("\0"))
        return list(filter(None, lines))

    async def oom_kills(self) -> int:
        _, said = await self._ask("oom_kills", limit=100)
        return sum(int(count) for count in said.split() if count.isdigit())

    def close(self) -> None:
        self._file_server.close()

    async def _survey(self, since: str) -> bytes:
        return (await self._ask("survey", since, MAX_SURVEY, *self._skipped, limit=MAX_SURVEY))[1]

    async def _archive(self, paths: list[bytes], archive: IO[bytes], limit: int) -> bool:
        names = b"".join(path[1:] + b"\0" for path in paths)
        start = archive.tell()

        def restart() -> Sink:
            archive.seek(start)
            archive.truncate()
            return keep

        def keep(data: bytes) -> None:
            archive.write(data[: max(0, start + limit + 1 - archive.tell())])

        words = ("archive", len(names), limit + 1)
        code = await self._stream(words, restart, io.BytesIO(names))
        archive.flush()
        # 1 is a file that changed while it was read, as a server's log does.
        return code in (0, 1) and archive.tell() - start <= limit

    async def _stream(
        self, words: tuple[object, ...], new_sink: Callable[[], Sink], file: IO[bytes] | None = None
    ) -> int:
        try:
            return await self._file_server.stream(words, new_sink, file)
        except FileServerLost as lost:
            raise await self._diagnose(lost.symptom, lost.is_outage) from None

    async def _ask(
        self, *words: object, limit: int = 2**16, attachment: IO[bytes] | None = None
    ) -> tuple[int, bytes]:
        try:
            return await self._file_server.ask(*words, limit=limit, attachment=attachment)
        except FileServerLost as lost:
            raise await self._diagnose(lost.symptom, lost.is_outage) from None
