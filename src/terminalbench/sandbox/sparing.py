"""A sparing process can be killed without the servers that it started in the background."""

from dataclasses import replace

from terminalbench.sandbox.commands import stop_processes
from terminalbench.sandbox.protocol import Command, Process, Sandbox, Sink

_LONGEST_PID = 10


class SparingProcess:
    """This wrapper learns the process's pid, so that `kill` can spare its background jobs."""

    def __init__(self, sandbox: Sandbox, output: Sink) -> None:
        self._sandbox, self._output = sandbox, output
        self._first_line: bytes | None = b""
        self._pid: int | None = None
        self._process: Process

    @classmethod
    async def spawn(cls, sandbox: Sandbox, command: Command, output: Sink) -> "SparingProcess":
        self = cls(sandbox, output)
        argv = sandbox.facts.tools.script("announce", *command.argv)
        self._process = await sandbox.spawn(replace(command, argv=argv), self._receive)
        return self

    def write(self, data: bytes) -> None:
        self._process.write(data)

    def close_input(self) -> None:
        self._process.close_input()

    async def wait(self) -> int:
        code = await self._process.wait()
        self._pid = None
        if self._first_line:
            self._receive(b"\n")
        return code

    async def kill(self) -> None:
        if not (self._pid and await stop_processes(self._sandbox, "agent", self._pid)):
            await self._process.kill()

    def _receive(self, data: bytes) -> None:
        if self._first_line is not None:
            line, ended, rest = (data := self._first_line + data).partition(b"\n")
            if not ended and len(line) <= _LONGEST_PID:
                self._first_line = line
                return
            self._first_line = None
            if line.isdigit():  # Otherwise this says why the command could not start.
                self._pid, data = int(line), rest
        self._output(data)
