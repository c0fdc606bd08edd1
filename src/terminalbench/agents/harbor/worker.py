"""This is the agent's side of its connection to the harness."""

import asyncio
import itertools
import os
import signal
import socket
import threading
import traceback
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import IO, Any

from terminalbench.agents.harbor import messages
from terminalbench.agents.harbor.driver import Driver
from terminalbench.agents.harbor.messages import Call, CallResult, Cancel, ErrorText


def serve(channel: socket.socket, stream: IO[bytes]) -> None:
    """It never returns. The main thread is the agent's, as it is under Harbor."""
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    worker = _Worker(channel, loop)
    threading.Thread(target=worker.listen, args=(stream,), daemon=True).start()
    loop.run_forever()


class _Worker:
    """This carries out the harness's calls, and makes the agent's."""

    def __init__(self, channel: socket.socket, loop: asyncio.AbstractEventLoop) -> None:
        self._channel, self._loop = channel, loop
        self._sending = threading.Lock()
        self._numbers = itertools.count()
        self._awaited: dict[int, Future[CallResult]] = {}
        self._tasks: dict[int, asyncio.Task[CallResult]] = {}
        self._driver = Driver(self._call)

    def listen(self, stream: IO[bytes]) -> None:
        """Read messages, in a thread of its own so that a blocked agent ends with its trial."""
        try:
            while message := messages.read(stream):
                if isinstance(message, CallResult):
                    with suppress(InvalidStateError):
                        self._awaited.pop(message.number).set_result(message)
                else:
                    self._loop.call_soon_threadsafe(self._dispatch, message)
        finally:
            os.killpg(0, signal.SIGKILL)

    def _dispatch(self, message: Call | Cancel) -> None:
        number = message.number
        if isinstance(message, Cancel):
            self._tasks[number].cancel()
            return
        cancelled = CallResult(number, error=ErrorText("CancelledError", "it was cancelled"))
        task = self._tasks[number] = self._loop.create_task(self._answer(message))
        task.add_done_callback(lambda t: self._send(cancelled if t.cancelled() else t.result()))

    async def _answer(self, call: Call) -> CallResult:
        try:
            return CallResult(call.number, await getattr(self._driver, call.method)(*call.args))
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            return CallResult(call.number, error=ErrorText(type(error).__name__, str(error)))

    async def _call(self, method: str, *args: Any) -> Any:
        """An agent may make it from any thread's loop."""
        number = next(self._numbers)
        answered = self._awaited[number] = Future()
        self._send(Call(number, method, args))
        try:
            answer = await asyncio.wrap_future(answered)
        except asyncio.CancelledError:
            self._send(Cancel(number))
            raise
        if answer.error:
            raise RuntimeError(answer.error.message)
        return answer.value

    def _send(self, message: object) -> None:
        with self._sending:
            self._channel.sendall(messages.encode(message))
