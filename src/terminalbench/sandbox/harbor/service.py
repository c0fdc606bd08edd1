"""This wraps one of Harbor's environments, which is all that we call of Harbor's in a trial."""

import asyncio
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from terminalbench.core import timers
from terminalbench.core.errors import Fault, Party
from terminalbench.sandbox.harbor.definition import harbor_policy
from terminalbench.tasks.network import NetworkPolicy

log = logging.getLogger(__name__)

BEGUN = "<begun>"
# The image's variables may not steer our programs.
_PRELUDE = (
    f"echo '{BEGUN}'; unset LD_PRELOAD LD_AUDIT PERL5OPT PERLIO PERL_UNICODE; export LC_ALL=C"
)
_CANNOT_EXECUTE = (126, 127)
_CREATION_SECONDS = 30
_STOP_TIMEOUT = 300
_MAX_MESSAGE = 1000


class ServiceError(Exception):
    """The service failed, or a command of ours did not answer."""

    def __init__(self, message: str, *, is_from_inside: bool = False) -> None:
        super().__init__(message.strip()[-_MAX_MESSAGE:])
        self.is_from_inside = is_from_inside
        """The sandbox still runs, so what is in it is the cause."""


class HarborService:
    """This is one sandbox of a service. Harbor's classes raise anything, and this does not."""

    def __init__(self, environment: Any, folder: TemporaryDirectory[str]) -> None:
        """`folder` has the environment's files, and is removed with it."""
        self._environment, self._folder = environment, folder
        self._starting: asyncio.Task[None] | None = None

    async def start(self) -> None:
        from harbor.environments.base import SandboxBuildFailedError

        self._starting = asyncio.create_task(self._environment.start(force_build=False))
        try:
            with _translated():
                await asyncio.shield(self._starting)
        except ServiceError as error:
            is_build = isinstance(error.__cause__, SandboxBuildFailedError)
            party = Party.TASK if is_build else Party.SANDBOX
            raise Fault(party, f"The sandbox did not start: {error}") from None

    async def ask(self, line: str, answer: str, seconds: int, user: str | None = "root") -> str:
        """Run a line of shell, and return what it prints between angle brackets.

        `answer` is a pattern for that. Services add their own messages to the output. Without a
        `user`, it runs as the image says.
        """
        line, cwd = (f"{_PRELUDE}; {line}", "/") if user else (line, None)
        with _translated():
            async with timers.timeout(seconds):
                done = await self._environment.exec(line, cwd=cwd, user=user)
        said = f"{done.stdout or ''}{done.stderr or ''}"
        if found := re.search(f"<({answer})>", said):
            return found[1]
        is_from_inside = BEGUN in said or done.return_code in _CANNOT_EXECUTE
        said = said.replace(BEGUN, "").strip() or f"exit code {done.return_code}"
        raise ServiceError(said, is_from_inside=is_from_inside)

    async def upload(self, file: Path | str, path: str) -> None:
        with _translated():
            await self._environment.upload_file(file, path)

    async def set_network(self, policy: NetworkPolicy) -> None:
        with _translated():
            await self._environment.set_network_policy(harbor_policy(policy))

    async def remove(self) -> None:
        with self._folder:
            if self._starting:
                await self._stop(self._starting)

    async def _stop(self, starting: asyncio.Task[None]) -> None:
        # Cut short while it creates the sandbox, it would not know what to remove.
        await asyncio.wait([starting], timeout=_CREATION_SECONDS)
        starting.cancel()
        await asyncio.gather(starting, return_exceptions=True)
        try:
            with _translated():
                async with timers.timeout(_STOP_TIMEOUT):
                    await self._environment.stop(delete=True)
        except ServiceError as error:
            name = self._environment.session_id
            log.warning("The sandbox %s may be left running; remove it yourself. %s", name, error)


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ServiceError(str(error) or type(error).__name__) from error
