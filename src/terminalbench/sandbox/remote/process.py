"""scripts/relay.sh runs each command of a remote sandbox, and reports its pid and exit code."""

import asyncio
import posixpath
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import IO, Any

from terminalbench.core import timers
from terminalbench.sandbox.protocol import CANNOT_START, Command, Sink
from terminalbench.sandbox.remote import archives
from terminalbench.sandbox.remote.framing import FrameReader
from terminalbench.sandbox.remote.provider import Container, Exec
from terminalbench.tasks.tree import Tree

KILLED = 137

_MAX_REWARDS = 64 * 2**20
_KILL_TIMEOUT = 5
_LAST_OUTPUT_TIMEOUT = 2


class RemoteProcess:
    """This class follows a command through the stream of its relay script."""

    def __init__(
        self,
        started: Exec,
        delimiter: str,
        sinks: tuple[Sink, Sink | None],
        check_sandbox: Callable[[], Awaitable[None]],
        stop: Callable[[int], Awaitable[object]],
        *,
        sealed: bool = False,
    ) -> None:
        self._exec, self._stream = started, started.stream
        self._check_sandbox, self._stop = check_sandbox, stop
        self._stdout, self._stderr = sinks[0], sinks[1] or sinks[0]
        self._sealed = sealed
        self._rewards = bytearray()
        self._pid: int | None = None
        self._code: int | None = None
        self._awaits_stderr = sealed or sinks[1] is not None
        self.began = asyncio.Event()
        """Its pid is known, or never will be."""
        self._ended = asyncio.Event()
        self._streams = {
            1: FrameReader(delimiter, self._output, self._output_number),
            2: FrameReader(delimiter, self._errors, self._errors_number),
        }
        self.reader = asyncio.create_task(self._read())

    @property
    def started(self) -> bool:
        return self._pid is not None

    def write(self, data: bytes) -> None:
        if not self._ended.is_set():
            self._stream.write(data)

    async def send(self, file: IO[bytes]) -> None:
        await self._stream.send(file)

    def close_input(self) -> None:
        self._stream.close_input()

    async def wait(self) -> int:
        await self._ended.wait()
        if self._code in (None, KILLED):
            await self._check_sandbox()
        if self._code is None:  # The relay was killed too, or it could not be started.
            code = await self._exec.exit_code()  # It raises if the service lost the stream.
            self._code = CANNOT_START if self._pid is None else code or KILLED
        return self._code

    async def kill(self) -> None:
        await self.began.wait()
        if self._pid is not None and not self._ended.is_set():
            await self._stop(self._pid)
            with suppress(TimeoutError):
                async with timers.timeout(_KILL_TIMEOUT):
                    await self._ended.wait()
            if not self._ended.is_set():  # The sandbox is too broken to kill it. Nobody must wait.
                self._code = KILLED
                self.close()

    async def rewards(self, limit: int) -> Tree:
        return archives.smallest_first(bytes(self._rewards), limit)

    def end_with(self, container_ending: Coroutine[Any, Any, None]) -> None:
        """The daemon may never close the stream of an exec that dies with its container."""

        def close_soon(_: object) -> None:
            asyncio.get_running_loop().call_later(_LAST_OUTPUT_TIMEOUT, self.close)

        watch = asyncio.create_task(container_ending)
        watch.add_done_callback(close_soon)
        self.reader.add_done_callback(lambda _: watch.cancel())

    def close(self) -> None:
        self.reader.cancel()
        self._stream.close()
        self.began.set()
        self._ended.set()

    async def _read(self) -> None:
        try:
            # To the very end: a server that the command left behind may go on writing.
            while piece := await self._stream.read():
                if frames := self._streams.get(piece[0]):
                    frames.feed(piece[1])
            if self._sealed and self._pid is None:
                self._stderr(bytes(self._rewards))
        finally:
            self.close()

    def _output(self, data: bytes) -> None:
        if self._code is None:
            self._stdout(data)

    def _output_number(self, number: int) -> None:
        if self._pid is None:
            self._pid = number
            self.began.set()
        elif self._code is None:
            self._code = number
            self._settle()

    def _errors(self, data: bytes) -> None:
        if self._sealed:  # Or why sealing failed: the daemon keeps no order between streams.
            self._rewards += data[: _MAX_REWARDS - len(self._rewards)]
        elif self._awaits_stderr or self._code is None:
            self._stderr(data)

    def _errors_number(self, _: int) -> None:
        self._awaits_stderr = False
        self._settle()

    def _settle(self) -> None:
        if self._code is not None and not self._awaits_stderr:
            self._ended.set()
            self._stream.close_input()


class Unstarted:
    """This stands for a command that could not start, and has said why."""

    def write(self, data: bytes) -> None:
        pass

    def close_input(self) -> None:
        pass

    async def wait(self) -> int:
        return CANNOT_START

    async def kill(self) -> None:
        pass

    async def rewards(self, limit: int) -> Tree:
        return Tree()


def for_relay(container: Container, command: Command) -> dict[str, str]:
    """The variables that tell scripts/relay.sh what to run."""
    env = {**container.env, **command.env}
    words = [*(f"{name}={value}" for name, value in env.items()), *command.argv]
    variables = {f"TBENCH_{number}": word for number, word in enumerate(words)}
    quoted = " ".join(f'"${{{name}}}"' for name in variables)
    return variables | {
        "TBENCH_WORDS": f'-i -- "HOME=${{HOME}}" {quoted}',
        "TBENCH_CWD": posixpath.join(container.workdir, command.cwd or ""),
    }
