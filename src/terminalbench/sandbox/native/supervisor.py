"""The harness runs functions in its supervisor process (see `supervisor_main`)."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

from terminalbench.core.aio import uninterrupted
from terminalbench.core.errors import Fault, Party
from terminalbench.sandbox.native import children, wire
from terminalbench.sandbox.native.children import Child
from terminalbench.sandbox.native.identity import Identity
from terminalbench.sandbox.native.supervisor_launch import launch
from terminalbench.sandbox.pipes import Pipes

T = TypeVar("T")


class Supervisor:
    """This handle starts a supervisor, sends it calls and awaits their results."""

    def __init__(self, identity: Identity) -> None:
        self.directory, self._channel, self._process = launch(identity)
        self.alive = True
        self._loop = asyncio.get_running_loop()
        self._numbers = itertools.count(1)
        self._started: asyncio.Future[None] = self._loop.create_future()
        self._waiting: dict[int, asyncio.Future[Any]] = {0: self._started}
        self._loop.add_reader(self._channel, self._receive)
        self._channel.setblocking(True)  # uvloop has just changed that, and messages go whole.

    async def started(self) -> None:
        """Raises OSError if the kernel refused a namespace."""
        await self._started

    def call(
        self,
        function: Callable[..., T],
        *args: object,
        descriptors: Sequence[int] = (),
        after: Sequence[Callable[[], object]] = (),
    ) -> asyncio.Future[T]:
        """Run `function` in the supervisor. Its copies of `descriptors` follow `args`.

        The steps in `after` are taken first, which saves a round trip for each.
        """
        number = next(self._numbers)
        result = self._waiting[number] = self._loop.create_future()
        try:
            wire.send(self._channel, (number, after, function, args), descriptors)
        except OSError:
            self._disconnect()
        return result

    async def run(
        self,
        start: Callable[..., asyncio.Future[Any]],
        pipes: Pipes,
        stop: Callable[[Child], Awaitable[object]],
    ) -> int | None:
        """Run a child with no input to its end. Gives its exit code, or None if it did not start.

        `start` is a `call` that lacks its `descriptors`. `stop` ends the child if we are cancelled.
        """
        pipes.close_input()
        started = start(descriptors=pipes.child_ends)
        pipes.handed_over()
        try:
            child = await uninterrupted(started)
            code = await self.call(children.wait, child) if child else None
            pipes.drain()
            return code
        except asyncio.CancelledError:
            if not started.exception() and (child := started.result()):
                await uninterrupted(stop(child))
            raise
        finally:
            pipes.close()

    async def close(self) -> None:
        self._disconnect()
        await uninterrupted(asyncio.to_thread(self._process.wait))

    def _receive(self) -> None:
        try:
            (number, error, value), _ = wire.receive(self._channel)
        except (EOFError, OSError):
            self._disconnect()
            return
        result = self._waiting.pop(number, None)
        if result is None or result.done():
            return
        if error:
            result.set_exception(error)
        else:
            result.set_result(value)

    def _disconnect(self) -> None:
        if self.alive:
            self.alive = False
            self._loop.remove_reader(self._channel)
            self._channel.close()
        while self._waiting:
            _, result = self._waiting.popitem()
            if not result.done():
                result.set_exception(
                    Fault(Party.SANDBOX, "The sandboxes' supervisor process ended.")
                )
                result.exception()  # Nobody may be waiting, and that is not worth a warning.
