"""This lets us connect to an address as the sandbox does: with its names, network and policy."""

import asyncio
import logging
import tempfile
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from terminalbench.agents.mcp.transport import MAX_MESSAGE
from terminalbench.core.aio import BackgroundTasks, uninterrupted
from terminalbench.core.errors import Fault
from terminalbench.sandbox.commands import BoundedOutput
from terminalbench.sandbox.protocol import Command, Process, Sandbox

# The image's own bash, since ours may lack what its C library needs to look up a name.
_RELAY = 'exec 3<>"/dev/tcp/$1/$2" || exit; cat <&0 >&3 2>&- & cat <&3 2>&-; kill $! 2>&-; exit 0'


@asynccontextmanager
async def tunnel(
    sandbox: Sandbox, host: str, port: int, failed: Callable[[str], None]
) -> AsyncIterator[str]:
    """Gives the path of a socket that leads there. `failed` is told why a connection did not."""
    logging.getLogger("asyncio").addFilter(_is_no_late_wake_up)
    relays = BackgroundTasks()

    async def relay(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        def deliver(data: bytes) -> None:
            if writer.transport.get_write_buffer_size() > MAX_MESSAGE:
                writer.transport.abort()
            elif not writer.is_closing():
                writer.write(data)

        complaints = BoundedOutput(1000)
        command = Command(("bash", "-pc", _RELAY, "bash", host, str(port)), cwd="/")
        try:
            process = await sandbox.spawn(command, deliver, complaints)
            if await _feed(process, reader):
                failed(complaints.text().strip().rpartition(": ")[2])
        except Fault as fault:
            failed(fault.message)
        finally:
            writer.close()

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        relays.start(relay(reader, writer))

    with tempfile.TemporaryDirectory(prefix="tbench-") as folder:
        server = await asyncio.start_unix_server(accept, path := f"{folder}/socket")
        try:
            yield path
        finally:
            server.close()
            relays.cancel()
            if relays:
                await uninterrupted(asyncio.wait(relays))


def _is_no_late_wake_up(record: logging.LogRecord) -> bool:
    """anyio wakes a reader of a Unix socket even if it was just cancelled, which does no harm."""
    return not record.getMessage().startswith("Exception in callback Future.set_result(None)")


async def _feed(process: Process, reader: asyncio.StreamReader) -> int:
    """Pass on what is read until either side ends. Gives the exit code, if the process did."""

    async def copy() -> None:
        with suppress(ConnectionError):
            while data := await reader.read(2**16):
                process.write(data)

    copying, ending = asyncio.create_task(copy()), asyncio.create_task(process.wait())
    try:
        await asyncio.wait([copying, ending], return_when=asyncio.FIRST_COMPLETED)
        return ending.result() if ending.done() else 0
    finally:
        copying.cancel()
        if ending.cancel():
            await uninterrupted(process.kill())
