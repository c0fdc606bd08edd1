"""This module adapts Prime's SDK: its client, its errors and its processes' streams."""

import asyncio
import logging
import struct
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from typing import IO

import httpx
import prime_sandboxes as prime

from terminalbench.core.errors import Party, UsageError
from terminalbench.sandbox.lease import Lease
from terminalbench.sandbox.remote.provider import RequestRefused

log = logging.getLogger(__name__)

LABEL = "terminalbench"

_PAGE = 100
_ENDED = ("TERMINATED", "TIMEOUT", "ERROR")
# Other refusals may only mean that a process has ended, or does not read.
_OUTAGES = ("unavailable", "unauthenticated", "resource_exhausted")

_PIECE = 2**18
_SIZE = struct.Struct("!I")


@contextmanager
def translated() -> Iterator[None]:
    """The SDK's errors share no base class: several derive from RuntimeError alone."""
    try:
        yield
    except (prime.APIError, RuntimeError, httpx.HTTPError) as error:
        is_final = isinstance(error, prime.UnauthorizedError | prime.PaymentRequiredError)
        refused = RequestRefused(Party.SANDBOX, f"Prime: {error}", str(error), stops_run=is_final)
        # The SDK has tried again already. A call to a process leaves its code in the cause.
        code = getattr(error.__cause__, "code", None)
        refused.is_outage = getattr(code, "value", "unavailable") in _OUTAGES
        raise refused from None


class PrimeService:
    """This client gives all that a run creates one label, and deletes it by that label."""

    def __init__(self, client: prime.AsyncSandboxClient, lease: Lease) -> None:
        self.client, self._lease = client, lease
        self.labels = [LABEL, _label(lease)]

    @classmethod
    async def open(cls) -> "PrimeService":
        try:
            config = prime.Config()
        except ValueError as error:
            raise UsageError(f"Prime's settings cannot be used: {error}") from None
        if not config.api_key:
            raise UsageError("Prime needs a key. Set PRIME_API_KEY, or run `prime login`.")
        account = f"{config.base_url} {config.team_id} {config.api_key}"
        return cls(prime.AsyncSandboxClient(), await Lease.take("prime", account))

    async def sweep(self) -> int:
        """Delete the sandboxes of dead runs, and return how many there were."""
        return sum(await asyncio.gather(*map(self._release, await self._lease.abandoned())))

    async def close(self) -> None:
        try:
            await self._release(self._lease)
        finally:
            await self.client.aclose()

    async def _release(self, lease: Lease) -> int:
        """Delete by label, which also finds a sandbox whose creation was never answered."""
        deleted: set[str] = set()
        is_clean = False
        try:
            with translated():
                # Each deletion moves the pages, so the first is read until it has nothing new.
                while living := await self._living(_label(lease)) - deleted:
                    await asyncio.gather(*map(self.client.delete, living))
                    deleted |= living
            is_clean = True
        except RequestRefused as error:
            log.warning("Some sandboxes may be left; `tbench clean` deletes them. %s", error)
        finally:
            await lease.release(is_clean=is_clean)
        return len(deleted)

    async def _living(self, label: str) -> set[str]:
        page = await self.client.list(labels=[label], per_page=_PAGE, exclude_terminated=True)
        return {s.id for s in page.sandboxes if label in s.labels and s.status not in _ENDED}


def _label(lease: Lease) -> str:
    return f"{LABEL}-{lease.folder.name.rpartition('-')[2]}"


class PrimeStream:
    """This is a Prime process as a `Stream`. Its input goes through scripts/unframe.pl."""

    def __init__(self, process: prime.AsyncSandboxProcess) -> None:
        self._process = process
        self._output: asyncio.Queue[tuple[int, bytes] | None] = asyncio.Queue()
        self._unsent = bytearray()
        self._is_ending = self._is_closed = False
        self._breakage: RequestRefused | None = None
        self._due, self._sent = asyncio.Event(), asyncio.Event()
        self.running = asyncio.create_task(self._run())
        """Cancel it to let go of the process at once."""

    async def read(self) -> tuple[int, bytes] | None:
        if (piece := await self._output.get()) is None:
            self._output.put_nowait(None)
        return piece

    def write(self, data: bytes) -> None:
        if data and not self._is_ending:
            self._unsent += data
            self._sent.clear()
            self._due.set()

    async def send(self, file: IO[bytes]) -> None:
        while not self._is_ending and (piece := file.read(_PIECE)):
            self.write(piece)
            await self._sent.wait()

    def close_input(self) -> None:
        self._is_ending = True
        self._due.set()

    def close(self) -> None:
        self._is_closed = True
        self._output.put_nowait(None)
        self.close_input()

    async def exit_code(self) -> int | None:
        """Raises if the service lost input or output, for which the agent is not to blame."""
        if self._breakage:
            raise self._breakage
        return self._process.returncode

    async def _run(self) -> None:
        feeding = asyncio.create_task(self._feed())
        try:
            await asyncio.gather(
                self._pump(1, self._process.stdout), self._pump(2, self._process.stderr)
            )
        finally:
            feeding.cancel()
            self._output.put_nowait(None)
            await self._process.detach()

    async def _pump(self, number: int, pieces: AsyncIterator[bytes]) -> None:
        try:
            with translated():
                async for piece in pieces:
                    if not self._is_closed:
                        self._output.put_nowait((number, piece))
        except RequestRefused as error:
            self._breakage = error

    async def _feed(self) -> None:
        """One request at a time keeps the order, and whatever was typed meanwhile goes as one."""
        try:
            with translated():
                while await self._due.wait():
                    piece = bytes(self._unsent[:_PIECE])
                    del self._unsent[:_PIECE]
                    is_last = self._is_ending and not self._unsent
                    if not self._unsent:
                        self._due.clear()
                    frames = [piece] if piece else []
                    if is_last:
                        frames.append(b"")  # An empty frame ends the input.
                    await self._process.write_stdin(
                        b"".join(_SIZE.pack(len(f)) + f for f in frames)
                    )
                    if is_last:
                        return
                    if not self._unsent:
                        self._sent.set()
        except BrokenPipeError:
            pass
        except RequestRefused as error:
            if error.is_outage:  # It would wait for that input until its time ran out.
                self._breakage = error
                self.running.cancel()
        finally:
            self._is_ending = True
            self._sent.set()
