"""This starts the process in which one of Harbor's agents lives, and talks to it.

Such an agent reads its model's address and key from `os.environ`, so each trial needs its own.
"""

import asyncio
import atexit
import itertools
import os
import pickle
import socket
import subprocess
import sys
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from terminalbench.agents.harbor import messages
from terminalbench.agents.harbor.messages import (
    HEADER,
    Call,
    CallResult,
    Cancel,
    ErrorText,
    ProcessSettings,
)
from terminalbench.agents.harbor.routing import inherited_variables

DIED = ErrorText("Crash", "the agent's process ended without a word")

_servers: list[tuple[subprocess.Popen[bytes], socket.socket]] = []


def fork(environ: Mapping[str, str], log: Path, modules: Sequence[str]) -> socket.socket:
    """The process ends when this socket closes. `modules` are imported once for all."""
    ours, theirs = socket.socketpair()
    with theirs:
        socket.send_fds(_fork_server(), [b"."], [theirs.fileno()])
    ours.sendall(messages.encode((ProcessSettings(environ, os.getcwd(), sys.path, log), modules)))
    return ours


def call_once(channel: socket.socket, method: str, *args: Any) -> CallResult:
    """Make one call that needs no sandbox. The process ends after it."""
    with channel, channel.makefile("rb") as stream:
        channel.sendall(messages.encode(Call(0, method, args)))
        answer = messages.read(stream)
    return answer if isinstance(answer, CallResult) else CallResult(0, error=DIED)


class AgentProcess:
    """This is the harness's side of the connection."""

    def __init__(
        self,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        serve: Callable[[str, tuple[Any, ...]], Awaitable[Any]],
    ) -> None:
        """`serve` carries out the agent's calls. It hears of whatever that raises."""
        self._writer, self._serve = writer, serve
        self._numbers = itertools.count()
        self._awaited: dict[int, asyncio.Future[CallResult]] = {}
        self._serving: dict[int, asyncio.Task[CallResult]] = {}
        self._listening = asyncio.create_task(self._listen(reader))

    @property
    def is_alive(self) -> bool:
        return not self._listening.done()

    async def call(self, method: str, *args: Any) -> CallResult:
        if not self.is_alive:
            return CallResult(0, error=DIED)
        number = next(self._numbers)
        self._awaited[number] = asyncio.get_running_loop().create_future()
        self._send(Call(number, method, args))
        try:
            return await asyncio.shield(self._awaited[number])
        except asyncio.CancelledError:
            self._send(Cancel(number))
            raise

    async def settle(self, seconds: float) -> bool:
        """Wait for cancelled calls to end, and say whether they did."""
        if self._awaited:
            await asyncio.wait(self._awaited.values(), timeout=seconds)
        return not self._awaited

    async def stop_serving(self) -> None:
        for task in self._serving.values():
            task.cancel()
        await asyncio.gather(*self._serving.values(), return_exceptions=True)

    async def close(self) -> None:
        self._writer.transport.abort()
        await asyncio.wait([self._listening])
        await self.stop_serving()

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        try:
            with suppress(asyncio.IncompleteReadError, ConnectionError):
                while True:
                    size = int.from_bytes(await reader.readexactly(HEADER))
                    self._receive(pickle.loads(await reader.readexactly(size)))
        finally:
            while self._awaited:
                number, answered = self._awaited.popitem()
                answered.set_result(CallResult(number, error=DIED))

    def _receive(self, message: CallResult | Call | Cancel) -> None:
        number = message.number
        if isinstance(message, CallResult):
            self._awaited.pop(number).set_result(message)
        elif isinstance(message, Call):
            task = self._serving[number] = asyncio.create_task(self._answer(message))
            task.add_done_callback(lambda _: self._reply(number))
        elif number in self._serving:
            self._serving[number].cancel()

    async def _answer(self, call: Call) -> CallResult:
        try:
            return CallResult(call.number, await self._serve(call.method, call.args))
        except Exception as error:
            return CallResult(call.number, error=ErrorText(type(error).__name__, str(error)))

    def _reply(self, number: int) -> None:
        task = self._serving.pop(number)
        stopped = CallResult(number, error=ErrorText("RuntimeError", "The command was stopped."))
        self._send(stopped if task.cancelled() else task.result())

    def _send(self, message: object) -> None:
        if not self._writer.is_closing():
            self._writer.write(messages.encode(message))


def _fork_server() -> socket.socket:
    """One serves all of this process's runs."""
    if not _servers or _servers[-1][0].poll() is not None:
        ours, theirs = socket.socketpair()
        with theirs:
            program = (sys.executable, "-P", "-m", "terminalbench.agents.harbor.fork_server")
            server = subprocess.Popen(
                [*program, str(theirs.fileno())],
                env=inherited_variables() | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the harness to answer.
            )
        _servers.append((server, ours))
    return _servers[-1][1]


@atexit.register
def _end_servers() -> None:
    for server, control in _servers:
        control.close()
        server.kill()
        server.wait()
