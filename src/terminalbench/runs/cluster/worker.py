"""A worker is an actor of Ray's that holds many sandboxes on one node."""

import asyncio
import ctypes
import shutil
import signal
import socket
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from ray.exceptions import RayError

from terminalbench import __version__
from terminalbench.core.aio import Once
from terminalbench.core.errors import Fault, Party, UsageError
from terminalbench.runs.cluster.shipping import MissingImage, Shipment, unpack
from terminalbench.runs.setup import TrialSetup
from terminalbench.sandbox.protocol import Backend
from terminalbench.sandbox.registry import open_backend
from terminalbench.tasks.task import Task


@dataclass(frozen=True)
class ForwardedError:
    """This carries one of our errors to the driver, which Ray would log as a crash."""

    kind: type[Exception]
    args: tuple[object, ...]
    attributes: dict[str, Any]

    @classmethod
    def of(cls, error: Exception) -> "ForwardedError":
        return cls(type(error), error.args, vars(error))

    def error(self) -> Exception:
        error = self.kind.__new__(self.kind, *self.args)
        vars(error).update(self.attributes)
        return error


class Worker:
    """This receives tasks, and carries out calls that the driver can cancel.

    A subclass says how it is set up, and adds the methods that use the tasks.
    """

    setup: TrialSetup
    expected: ClassVar[tuple[type[Exception], ...]] = (Fault,)
    """These errors are raised again in the driver. Any other is a fault of ours."""

    def __init__(self) -> None:
        # With its subreaper on, Ray ignores this signal in workers, which loses exit codes. Python
        # would set it only from the main thread.
        ctypes.CDLL(None).signal(signal.SIGCHLD, None)
        self.stack = AsyncExitStack()
        self.scratch = Path(self.stack.enter_context(tempfile.TemporaryDirectory(prefix="tbench-")))
        self.tasks: dict[str, Task] = {}
        self._private = [self.scratch]
        self._backends: Once[Backend] = Once()
        self._opened = AsyncExitStack()
        self.stack.push_async_exit(self._opened)
        self._folders: dict[str, Path] = {}
        self._calls: dict[int, asyncio.Task[Any]] = {}
        self._cancelled: set[int] = set()

    async def call(self, number: int, method: str, *args: Any) -> Any:
        """A call that is cancelled still answers, once it has cleaned up."""
        work = self._calls[number] = asyncio.create_task(getattr(self, method)(*args))
        if number in self._cancelled:  # Ray keeps no order among an async actor's calls.
            work.cancel()
        await asyncio.wait([work])
        del self._calls[number]
        self._cancelled.discard(number)
        try:
            if work.cancelled():
                raise Fault(Party.HARNESS, "Its worker was told to stop.")
            return work.result()
        except self.expected as error:
            return ForwardedError.of(error)

    async def cancel(self, number: int) -> None:
        self._cancelled.add(number)
        if work := self._calls.get(number):
            work.cancel()

    async def open(self, version: str, private: Sequence[Path], briefing: Any) -> None:
        """No sandbox may see the `private` paths, which this node may share with the driver."""
        self._private += private
        with _on_this_node():
            if version != __version__:
                raise UsageError(f"terminalbench is {__version__}. Install {version} there.")
            self.setup = await self.set_up(briefing)

    async def set_up(self, briefing: Any) -> TrialSetup:
        """The setup has no tasks yet. Whatever must be closed goes on `stack`."""
        raise NotImplementedError

    async def receive(self, shipment: Shipment) -> MissingImage | None:
        task_id, name = shipment.task_id, shipment.backend
        with _on_this_node():
            backend = await self._backends.get(name, partial(self._open_backend, name))
            if task_id not in self._folders:
                self._folders[task_id] = Path(tempfile.mkdtemp(dir=self.scratch))
            task = await unpack(shipment, backend, self._folders[task_id])
            if isinstance(task, MissingImage):
                return task
            if refused := await backend.refusals(task):
                raise UsageError(f"{backend.name} refuses {refused[0]}")
        self.tasks[task_id], self.setup.backends[task_id] = task, backend
        return None

    async def forget(self, task_id: str) -> None:
        self.tasks.pop(task_id, None)
        if folder := self._folders.pop(task_id, None):
            await asyncio.to_thread(shutil.rmtree, folder)

    async def outlast(self) -> None:
        """This never answers, so the driver hears at once when the worker is lost."""
        await asyncio.Event().wait()

    async def close(self) -> None:
        others = [work for work in self._calls.values() if work is not asyncio.current_task()]
        for work in others:
            work.cancel()
        await asyncio.gather(*others, return_exceptions=True)
        await self._backends.cancel()
        await self.stack.aclose()

    async def _open_backend(self, name: str) -> Backend:
        config = self.setup.config
        backend = await open_backend(
            name,
            config.env_params,
            allow_host_access=config.allow_host_access,
            private=self._private,
        )
        self._opened.push_async_callback(backend.close)
        return backend


@contextmanager
def _on_this_node() -> Iterator[None]:
    where = f"On the node {socket.gethostname()}"
    try:
        yield
    except UsageError as error:
        raise Fault(Party.HARNESS, f"{where}: {error}", stops_run=True) from None
    except RayError as error:
        cause = f"Ray's object store failed ({type(error).__name__})."
        raise Fault(Party.SANDBOX, f"{where}: {cause}") from None
    except OSError as error:
        raise Fault.from_os_error(Party.HARNESS, where, error) from None
