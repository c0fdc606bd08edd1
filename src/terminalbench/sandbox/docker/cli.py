"""We run the `docker` command for what only it can do: BuildKit and Compose."""

import asyncio
import os
import shutil
import signal
from collections.abc import Mapping, Sequence
from contextlib import suppress

from terminalbench.core.aio import Once, uninterrupted
from terminalbench.sandbox.commands import BoundedOutput
from terminalbench.sandbox.docker.endpoint import DaemonEndpoint
from terminalbench.sandbox.docker.owner import Owner
from terminalbench.sandbox.protocol import Sink

_MAX_SAID = 8000


class CliError(Exception):
    """A command failed. The text is the start and the end of its output."""


class Cli:
    """This class finds Docker's plug-ins, and runs them against our daemon."""

    def __init__(self, endpoint: DaemonEndpoint, environ: Mapping[str, str], owner: Owner) -> None:
        aimed = {} if endpoint.context else {"DOCKER_HOST": endpoint.url}
        self.environ = {**environ, **aimed, "COMPOSE_ANSI": "never", "BUILDKIT_PROGRESS": "plain"}
        self._owner = owner
        self._plugins: Once[tuple[str, ...]] = Once()

    async def plugin(self, name: str) -> tuple[str, ...]:
        """The words that start `compose` or `buildx`. Empty if it is not installed."""
        return await self._plugins.get(name, lambda: self._locate(name))

    async def run(
        self, argv: Sequence[str], stdin: bytes = b"", environ: Mapping[str, str] | None = None
    ) -> bytes:
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(
            *argv,
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            env=environ or self.environ,
            cwd=self._owner.folder,
            pass_fds=[self._owner.lock],
            start_new_session=True,
        )
        assert process.stdin and process.stdout and process.stderr
        output, said = bytearray(), BoundedOutput(_MAX_SAID)

        def keep(data: bytes) -> None:
            said(data)
            if len(output) < 2**26:
                output.extend(data)

        try:
            process.stdin.write(stdin)
            process.stdin.close()
            await asyncio.gather(_pump(process.stdout, keep), _pump(process.stderr, said))
            await process.wait()
        except asyncio.CancelledError:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            await uninterrupted(process.wait())
            raise
        if process.returncode:
            raise CliError(said.text().strip())
        return bytes(output)

    async def _locate(self, name: str) -> tuple[str, ...]:
        ways = [("docker", name)] + [("docker-compose",)] * (name == "compose")
        for program, *words in ways:
            if found := shutil.which(program, path=self.environ.get("PATH")):
                with suppress(CliError):
                    version = await self.run([found, *words, "version"])
                    if b"docker-compose version 1." not in version:
                        return (os.path.abspath(found), *words)
        return ()


async def _pump(reader: asyncio.StreamReader, sink: Sink) -> None:
    while data := await reader.read(2**16):
        sink(data)
