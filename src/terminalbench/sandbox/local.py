"""This is most of a sandbox whose files are a folder here, and whose processes our children."""

import asyncio
import os
import shutil
import signal
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

import psutil

from terminalbench.core.aio import uninterrupted
from terminalbench.core.errors import Fault, Party
from terminalbench.sandbox import changes, files
from terminalbench.sandbox.pipes import Pipes
from terminalbench.sandbox.protocol import (
    CANNOT_START,
    MAX_COMMAND_LINE,
    Changes,
    Command,
    Download,
    Facts,
    Load,
    RefusedConnection,
    Sink,
    Stamp,
)
from terminalbench.tasks.network import NetworkPolicy
from terminalbench.tasks.task import REWARD_DIR, Environment
from terminalbench.tasks.tree import Tree

_OWNER_VARIABLE = "TBENCH_SANDBOX"
"""It tells a sandbox's processes from all others."""


class LocalProcess:
    """This is a child process of ours, with its streams."""

    def __init__(self, process: subprocess.Popen[bytes] | None, pipes: Pipes, rewards: str) -> None:
        self._process, self._pipes, self._rewards = process, pipes, rewards

    def write(self, data: bytes) -> None:
        self._pipes.write(data)

    def close_input(self) -> None:
        self._pipes.close_input()

    async def wait(self) -> int:
        pause = 0.001
        while self._process and self._process.poll() is None:
            await asyncio.sleep(pause := min(pause * 1.5, 0.05))
        self._pipes.drain()
        code = self._process.returncode if self._process else CANNOT_START
        return code if code >= 0 else 128 - code

    async def kill(self) -> None:
        if self._process and self._process.poll() is None:
            with suppress(psutil.Error, ProcessLookupError):
                descendants = psutil.Process(self._process.pid).children(recursive=True)
                os.killpg(self._process.pid, signal.SIGKILL)
                _kill(descendants)

    async def rewards(self, limit: int) -> Tree:
        with suppress(OSError):
            return files.read_private(self._rewards, limit)
        return Tree()


class LocalSandbox(ABC):
    """A subclass gives `spawn`, which starts a process through `launch`, and `spawn_sealed`."""

    def __init__(self, folder: Path, facts: Facts) -> None:
        """`folder` is this sandbox's alone, and goes with it. Its `root` stands for `/`."""
        self._folder, self.root, self.facts = str(folder), str(folder / "root"), facts
        self._started: list[tuple[LocalProcess, Pipes]] = []
        self._baseline: changes.Baseline = {}
        self._servers: list[asyncio.Server] = []
        self._closed = False

    @abstractmethod
    async def spawn(
        self, command: Command, stdout: Sink, stderr: Sink | None = None
    ) -> LocalProcess: ...

    @abstractmethod
    async def spawn_sealed(self, command: Command, tests: Tree, output: Sink) -> LocalProcess: ...

    async def fill(self, environment: Environment) -> None:
        """Make the folders and put in the files that the task starts with."""
        for folder in (".", "/root", "/tmp", *environment.scratch):
            os.makedirs(self.path(folder), exist_ok=True)
        for directory, tree in environment.files.items():
            await self.upload(tree, directory)

    def path(self, path: str) -> str:
        """Where a path of the sandbox lies on this machine."""
        path = os.path.normpath(os.path.join(self.facts.workdir, path))
        return path if Path(path).is_relative_to(self._folder) else self.root + path

    def launch(
        self,
        argv: Sequence[str],
        env: Mapping[str, str],
        stdout: Sink,
        stderr: Sink | None = None,
        *,
        cwd: str | None = None,
        reward_folder: str | None = None,
    ) -> LocalProcess:
        """Start a program of this machine. It and its descendants end with the sandbox."""
        if self._closed:
            raise Fault(Party.SANDBOX, "The sandbox is not running.")
        pipes = Pipes(stdout, stderr)
        reader, output, errors = pipes.child_ends
        child = None
        try:
            child = subprocess.Popen(
                argv,
                cwd=cwd,
                env={**self.facts.env, **env, _OWNER_VARIABLE: self._folder},
                stdin=reader,
                stdout=output,
                stderr=errors,
                start_new_session=True,
            )
        except OSError as error:
            (stderr or stdout)(f"The command cannot start: {error}\n".encode())
        pipes.handed_over()
        process = LocalProcess(child, pipes, reward_folder or self.path(REWARD_DIR))
        self._started.append((process, pipes))
        return process

    async def upload(self, tree: Tree, directory: str) -> None:
        os.makedirs(self.path(directory), exist_ok=True)
        with files.closing(os.open(self.path(directory), os.O_RDONLY)) as folder:
            await asyncio.to_thread(files.write_tree, folder, tree, None)

    async def download(self, path: str, limit: int, service: str | None = None) -> Download | None:
        real = os.path.realpath(self.path(path))
        if not Path(real).is_relative_to(self._folder):
            return None
        if os.path.isdir(real):
            with files.closing(os.open(real, os.O_RDONLY)) as folder:
                return await asyncio.to_thread(files.read_folder, folder, limit)
        if os.path.isfile(real):
            with open(real, "rb") as file:
                return files.read_file(file, os.path.basename(path), limit)
        return None

    async def set_network(self, policy: NetworkPolicy) -> None:  # noqa: B027
        """A subclass that can change its network does so here."""

    async def refusals(self) -> dict[RefusedConnection, int]:
        return {}

    async def listen(self, accept: Callable[[], asyncio.Protocol]) -> int:
        self._servers.append(await asyncio.get_running_loop().create_server(accept, "127.0.0.1", 0))
        return int(self._servers[-1].sockets[0].getsockname()[1])

    async def mark(self) -> None:
        everything = files.walk_path(self.root)
        self._baseline = await asyncio.to_thread(changes.take_baseline, everything, {})

    async def changes(self, archive: IO[bytes], limit: int) -> Changes:
        args = (self._baseline, (), archive, limit)
        return await asyncio.to_thread(changes.find_changes, files.walk_path(self.root), {}, *args)

    async def stamps(self, paths: Sequence[str], *, read: bool = False) -> dict[str, Stamp]:
        found = {}
        for path in paths:
            folder, name = os.path.split(self.root + path)
            with suppress(OSError), files.closing(os.open(folder, os.O_RDONLY)) as opened:
                found[path] = files.stamp(opened, name, read=read)
        return found

    async def original(self, path: str, limit: int) -> bytes | None:
        return None

    async def processes(self) -> list[str]:
        lines = (" ".join(process.info["cmdline"] or ()) for process in self._ours())
        return [line[:MAX_COMMAND_LINE] for line in lines]

    async def oom_kills(self) -> int:
        return 0

    async def load(self) -> Load:
        return Load()

    async def cause_of_failure(self) -> Fault | None:
        return None

    async def close(self) -> None:
        if not self._closed:
            self._closed = True
            await uninterrupted(self._tear_down())

    async def _tear_down(self) -> None:
        for server in self._servers:
            server.close()
        for process, pipes in self._started:
            await process.kill()
            await process.wait()
            pipes.close()
        _kill(self._ours())
        await asyncio.to_thread(shutil.rmtree, self._folder, ignore_errors=True)

    def _ours(self) -> list[psutil.Process]:
        return [
            process
            for process in psutil.process_iter(["environ", "cmdline"])
            if (process.info["environ"] or {}).get(_OWNER_VARIABLE) == self._folder
        ]


def _kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
