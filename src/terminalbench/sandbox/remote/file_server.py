"""The file server reports and changes a container's files and processes for us.

It is scripts/file_server.sh, which stays running: a request takes a few milliseconds, and an exec
takes 70.
"""

import asyncio
import io
import os
import posixpath
import tempfile
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Literal

from terminalbench.core import timers
from terminalbench.core.errors import Fault, Party
from terminalbench.core.publish import publish
from terminalbench.sandbox.commands import BoundedOutput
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
from terminalbench.sandbox.remote.changes import MAX_LISTING, PathBaseline, compare
from terminalbench.sandbox.remote.framing import FrameReader, new_delimiter
from terminalbench.sandbox.remote.provider import RequestRefused, Stream
from terminalbench.sandbox.storage import Disk
from terminalbench.sandbox.toolkit import MOUNT
from terminalbench.sandbox.usage import FIND_FORMAT, MAX_FILE, DiskUsage, parse_load
from terminalbench.tasks.tree import Tree

Starter = Callable[[Mapping[str, str]], Awaitable[Stream]]
"""Starts the script with these variables."""

_REPLY_TIMEOUT = 120
_POLL_INTERVAL = 1
_UPLOAD_TIMEOUT = 600
_TRIES = 3

_STOP_TIMEOUT = 20
_CLOCK_TICK = 0.01  # A file's time may lag the clock by this much.
_PATHS_AT_ONCE = 200  # Of the longest, these still fit a command line.
_MAX_REPLY = 2**24
_NOT_ON_DISK = ("/dev", "/proc", "/sys", MOUNT, BUNDLE_MOUNT)
_UNLISTED = (*_NOT_ON_DISK, AGENT_HOME, f"{SHARED_MEMORY}/{SCRATCH_PREFIX}*")
# The daemon mounts these, and touches them when the network changes or gains a container.
_NETWORK_FILES = ("/etc/hostname", "/etc/hosts", "/etc/resolv.conf")
Moment = Literal["start", "mark"]
"""Changes are counted from one of these. Only a sandbox with an entrypoint has the first."""


class FileServerLost(Exception):
    """The file server cannot be started, or keeps being killed or stopped."""

    def __init__(self, symptom: str, is_outage: bool = False) -> None:
        self.symptom, self.is_outage = symptom, is_outage


class FileServer:
    """This client sends one request at a time, and restarts the server when it is lost."""

    def __init__(self, starter: Starter, is_stopped: Callable[[], Awaitable[bool]] | None) -> None:
        self._starter, self._is_stopped = starter, is_stopped
        self._turn = asyncio.Lock()
        self._stream: Stream | None = None
        self._delimiter = ""
        self._closed = False

    async def ask(
        self, *words: object, limit: int = 2**16, attachment: IO[bytes] | None = None
    ) -> tuple[int, bytes]:
        """The exit code, and at most `limit` bytes of output."""
        reply = bytearray()

        def restart() -> Sink:
            reply.clear()
            return lambda data: reply.extend(data[: limit - len(reply)])

        asking = asyncio.ensure_future(self.stream(words, restart, attachment))
        asking.add_done_callback(lambda done: done.cancelled() or done.exception())
        # Dropping it in mid-request would end the tests too, which run in its container.
        return await (asking if attachment else asyncio.shield(asking)), bytes(reply)

    async def stream(
        self, words: tuple[object, ...], new_sink: Callable[[], Sink], attachment: IO[bytes] | None
    ) -> int:
        """Make a request, and again if the agent kills the server. Each try gets a new sink."""
        request = b"".join(os.fsencode(str(word)) + b"\0" for word in (len(words), *words))
        async with self._turn:
            for _ in range(_TRIES):
                try:
                    stream = self._stream or await self._start()
                    stream.write(request)
                    code = await self._exchange(stream, new_sink(), attachment)
                except BaseException:  # Half a request would garble the next.
                    self._drop()
                    raise
                if code is not None:
                    return code
                self._drop()
        raise FileServerLost("our file work in it keeps being killed or stopped")

    def close(self) -> None:
        self._closed = True
        self._drop()

    async def _start(self) -> Stream:
        self._delimiter, said = new_delimiter(), BoundedOutput(2000)
        if self._closed:
            raise FileServerLost("it is closed")
        try:
            async with timers.timeout(_REPLY_TIMEOUT):
                self._stream = stream = await self._starter({"TBENCH_DELIMITER": self._delimiter})
        except RequestRefused as error:
            raise FileServerLost(str(error), error.is_outage) from None
        except TimeoutError:
            raise FileServerLost("no command starts in it") from None
        if await self._reply(stream, said, said) is None:
            raise FileServerLost(said.text().strip() or "no command starts in it")
        return stream

    async def _exchange(self, stream: Stream, sink: Sink, file: IO[bytes] | None) -> int | None:
        if file is None:
            return await self._reply(stream, sink)
        file.seek(0)
        sending = asyncio.create_task(stream.send(file))
        try:
            return await self._reply(stream, sink, timeout=_UPLOAD_TIMEOUT)
        finally:
            sending.cancel()

    async def _reply(
        self,
        stream: Stream,
        sink: Sink,
        errors: Sink | None = None,
        timeout: float = _REPLY_TIMEOUT,
    ) -> int | None:
        numbers: list[int] = []
        frames = FrameReader(self._delimiter, sink, numbers.append)
        while not numbers:
            try:
                async with timers.timeout(timeout):
                    piece = await self._read(stream)
            except TimeoutError:
                return None
            if piece is None:
                return None
            if piece[0] == 1:
                frames.feed(piece[1])
            elif errors:
                errors(piece[1])
        return numbers[0]

    async def _read(self, stream: Stream) -> tuple[int, bytes] | None:
        """The next piece. None at the end, and if the agent has stopped the file server."""
        reading = asyncio.ensure_future(stream.read())
        try:
            while not (await asyncio.wait([reading], timeout=_POLL_INTERVAL))[0]:
                if self._is_stopped and await self._is_stopped():
                    return None
            return reading.result()
        finally:
            reading.cancel()

    def _drop(self) -> None:
        if self._stream:
            self._stream.close()
            self._stream = None


class RemoteFiles:
    """These methods turn work on a container's files into requests to its file server."""

    def __init__(
        self,
        starter: Starter,
        diagnose: Callable[[str, bool], Awaitable[Fault]],
        foreign: Sequence[str] = (),
        is_stopped: Callable[[], Awaitable[bool]] | None = None,
    ) -> None:
        """`diagnose` gives the fault to raise when the file server cannot be reached."""
        self._file_server, self._diagnose = FileServer(starter, is_stopped), diagnose
        self._foreign = foreign
        self._skipped = (*_UNLISTED, *foreign)
        self._baselines: dict[Moment, PathBaseline] = {}
        self._network_changed: set[Moment] = set()

    async def ping(self) -> None:
        await self._ask("true")

    async def now(self) -> str:
        """The time by the container's clock."""
        return f"{float((await self._ask('now'))[1]):.6f}"

    async def stop(self, pid: int) -> None:
        """Kill that process's session and its descendants."""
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

    async def take_baseline(self, moment: Moment, known: Path | None = None) -> None:
        """`known` is where the list of this container's paths is kept, for others like it."""
        if known and known.exists():
            baseline = PathBaseline(await self.now(), known.read_bytes())
            await asyncio.sleep(_CLOCK_TICK)
        else:
            baseline = await asyncio.to_thread(PathBaseline.of, await self._list_paths(""))
            if known:
                known.parent.mkdir(parents=True, exist_ok=True)
                publish(known, baseline.packed)
        self._baselines[moment] = baseline
        self._network_changed.discard(moment)

    def forget_network_files(self) -> None:
        self._network_changed.update(self._baselines)

    async def changes(
        self, moment: Moment, archive: IO[bytes], limit: int, created: float
    ) -> Changes:
        """`created` is a time before the container was made, by the daemon's clock."""
        if (baseline := self._baselines.get(moment)) is None:
            raise RuntimeError("Call take_baseline() first.")
        words = ("list_overlay", created, baseline.time, MAX_LISTING, *self._skipped)
        failed, listing = await self._ask(*words, limit=MAX_LISTING)
        found = None if failed else await asyncio.to_thread(compare, baseline, listing)
        if found is None:
            listing = await self._list_paths(baseline.time)
            found = await asyncio.to_thread(compare, baseline, listing)
        assert found
        ignored = _NETWORK_FILES if moment in self._network_changed else ()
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

    async def stored_bytes(self, created: float, since: str) -> int:
        usages: list[DiskUsage] = []

        def restart() -> Sink:
            usages.append(DiskUsage())
            return usages[-1]

        words = ("stored", created, since, FIND_FORMAT, *_NOT_ON_DISK, *self._foreign)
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

    async def _list_paths(self, since: str) -> bytes:
        return (
            await self._ask("list_paths", since, MAX_LISTING, *self._skipped, limit=MAX_LISTING)
        )[1]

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
