"""A back end's sandboxes, none of which outlives a failed start or the back end."""

import asyncio
import weakref
from collections.abc import Awaitable

from terminalbench.core.errors import Fault, Party
from terminalbench.sandbox.protocol import Sandbox


class OpenSandboxes:
    def __init__(self) -> None:
        self._sandboxes: weakref.WeakSet[Sandbox] = weakref.WeakSet()

    async def admit(self, sandbox: Sandbox, starting: Awaitable[None]) -> None:
        self._sandboxes.add(sandbox)
        try:
            await starting
        except BaseException as error:
            await sandbox.close()
            if isinstance(error, OSError):
                what = "The sandbox did not start"
                raise Fault.from_os_error(Party.SANDBOX, what, error) from error
            raise

    async def close(self) -> None:
        await asyncio.gather(*(sandbox.close() for sandbox in self._sandboxes))
