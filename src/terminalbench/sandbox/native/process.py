"""The harness controls a process in a native sandbox through the supervisor."""

import asyncio
from collections.abc import Awaitable, Callable

from terminalbench.sandbox import files
from terminalbench.sandbox.commands import stop_processes
from terminalbench.sandbox.native import children
from terminalbench.sandbox.native.children import KILLED, Child
from terminalbench.sandbox.native.supervisor import Supervisor
from terminalbench.sandbox.pipes import Pipes
from terminalbench.sandbox.protocol import CANNOT_START, Sandbox
from terminalbench.tasks.tree import Tree


class NativeProcess:
    """This is a process that crun started in a native sandbox."""

    def __init__(
        self,
        sandbox: Sandbox,
        supervisor: Supervisor,
        child: Child | None,
        pipes: Pipes,
        check_sandbox: Callable[[], Awaitable[None]],
        rewards_folder: str | None = None,
    ) -> None:
        """`child` is None for a command that could not start."""
        self._sandbox, self._supervisor = sandbox, supervisor
        self._child, self._pipes = child, pipes
        self._check_sandbox = check_sandbox
        self._rewards_folder = rewards_folder
        self._ended = supervisor.call(children.wait, child) if child else None

    def write(self, data: bytes) -> None:
        self._pipes.write(data)

    def close_input(self) -> None:
        self._pipes.close_input()

    async def wait(self) -> int:
        code = await asyncio.shield(self._ended) if self._ended else CANNOT_START
        self._pipes.drain()
        if code in (KILLED, CANNOT_START):
            await self._check_sandbox()
        return code

    async def kill(self) -> None:
        if self._child is None:
            return
        if pid := await self._supervisor.call(children.sandbox_pid, self._child):
            await stop_processes(self._sandbox, "session", pid)
        # From outside too, in case the sandbox is too full to run the script.
        await self._supervisor.call(children.kill, self._child)

    async def rewards(self, limit: int) -> Tree:
        if self._rewards_folder is None:
            return Tree()
        return await self._supervisor.call(files.read_private, self._rewards_folder, limit)
