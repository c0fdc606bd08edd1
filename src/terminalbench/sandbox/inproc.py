"""Plain processes in a temporary folder. It isolates nothing, so it is used only when asked for."""

import asyncio
import os
import platform
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

import psutil

from terminalbench.core import programs
from terminalbench.core.aio import uninterrupted
from terminalbench.core.errors import Fault, Party
from terminalbench.sandbox import changes, files, toolkit
from terminalbench.sandbox.limits import free_memory_here_mb
from terminalbench.sandbox.pipes import Pipes
from terminalbench.sandbox.protocol import (
    CANNOT_START,
    MAX_COMMAND_LINE,
    Changes,
    Command,
    Download,
    Facts,
    Limits,
    Load,
    RefusedConnection,
    Sink,
    Stamp,
    Tools,
)
from terminalbench.sandbox.requirements import allowlists, environments, other_users
from terminalbench.tasks.network import NetworkPolicy
from terminalbench.tasks.task import HOST_IMAGE, REWARD_DIR, TESTS_DIR, Environment, Task
from terminalbench.tasks.tree import Entry, Tree

_IMAGE = f"inproc:{platform.machine()}"
_LOGS_VARIABLE = "TBENCH_LOGS"
_OUR_FOLDERS = ("/tests/", "/solution/", "/logs/")


class InprocProcess:
    def __init__(self, process: subprocess.Popen[bytes] | None, pipes: Pipes, root: str) -> None:
        self._process, self._pipes, self._root = process, pipes, root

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
            return files.read_private(self._root + REWARD_DIR, limit)
        return Tree()


class InprocSandbox:
    def __init__(self, environment: Environment, kit: Path, bundle: Path | None) -> None:
        self._root = root = os.path.realpath(tempfile.mkdtemp(prefix="tbench-"))
        self._started: list[tuple[InprocProcess, Pipes]] = []
        self._baseline: changes.Baseline = {}
        self._servers: list[asyncio.Server] = []
        self._closed = False
        self._inside = inside = f"{root}/root"
        env = {
            "PATH": os.pathsep.join(os.get_exec_path()),
            "HOME": f"{inside}/root",
            "TMPDIR": f"{inside}/tmp",
            "LANG": os.environ.get("LANG", "C.UTF-8"),
            # Also how `close` knows our processes from all others.
            _LOGS_VARIABLE: f"{inside}/logs",
            **environment.env,
        }
        tools = Tools(str(kit), loader=(), scratch=root, home=f"{root}/home")
        workdir = inside + (environment.workdir or "/app")
        self.facts = Facts(
            _IMAGE, workdir, env, tools, Limits(), bundle=str(bundle) if bundle else None
        )
        for folder in (workdir, env["HOME"], env["TMPDIR"], *environment.scratch):
            os.makedirs(self._path(folder), exist_ok=True)

    async def spawn(
        self, command: Command, stdout: Sink, stderr: Sink | None = None
    ) -> InprocProcess:
        if self._closed:
            raise Fault(Party.SANDBOX, "The sandbox is not running.")
        pipes = Pipes(stdout, stderr)
        reader, output, errors = pipes.child_ends
        child = None
        try:
            child = subprocess.Popen(
                [self._argument(word) for word in command.argv],
                cwd=self._path(command.cwd or "."),
                env={**self.facts.env, **command.env},
                stdin=reader,
                stdout=output,
                stderr=errors,
                start_new_session=True,
            )
        except OSError as error:
            (stderr or stdout)(f"The command cannot start: {error}\n".encode())
        pipes.handed_over()
        process = InprocProcess(child, pipes, self._inside)
        self._started.append((process, pipes))
        return process

    async def spawn_sealed(self, command: Command, tests: Tree, output: Sink) -> InprocProcess:
        # A file takes the place of whatever is there, and a fresh folder the file's.
        for content in (b"", None):
            folders = tuple(Entry(path[1:], content) for path in (TESTS_DIR, REWARD_DIR))
            await self.upload(Tree(folders), "/")
        await self.upload(tests, TESTS_DIR)
        return await self.spawn(command, output)

    async def upload(self, tree: Tree, directory: str) -> None:
        os.makedirs(self._path(directory), exist_ok=True)
        with files.closing(os.open(self._path(directory), os.O_RDONLY)) as folder:
            await asyncio.to_thread(files.write_tree, folder, tree, None)

    async def download(self, path: str, limit: int, service: str | None = None) -> Download | None:
        real = os.path.realpath(self._path(path))
        if not Path(real).is_relative_to(self._root):
            return None
        if os.path.isdir(real):
            with files.closing(os.open(real, os.O_RDONLY)) as folder:
                return await asyncio.to_thread(files.read_folder, folder, limit)
        if os.path.isfile(real):
            with open(real, "rb") as file:
                return files.read_file(file, os.path.basename(path), limit)
        return None

    async def set_network(self, policy: NetworkPolicy) -> None:
        """The machine's network cannot be taken away, and `start` has warned of that."""

    async def refusals(self) -> dict[RefusedConnection, int]:
        return {}

    async def listen(self, accept: Callable[[], asyncio.Protocol]) -> int:
        self._servers.append(await asyncio.get_running_loop().create_server(accept, "127.0.0.1", 0))
        return int(self._servers[-1].sockets[0].getsockname()[1])

    async def mark(self) -> None:
        self._baseline = await asyncio.to_thread(changes.take_baseline, self._inside, {})

    async def changes(self, archive: IO[bytes], limit: int) -> Changes:
        args = (self._baseline, (), archive, limit)
        return await asyncio.to_thread(changes.find_changes, self._inside, {}, *args)

    async def stamps(self, paths: Sequence[str], *, read: bool = False) -> dict[str, Stamp]:
        found = {}
        for path in paths:
            folder, name = os.path.split(self._inside + path)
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
        await asyncio.to_thread(shutil.rmtree, self._root, ignore_errors=True)

    def _ours(self) -> list[psutil.Process]:
        mark = self.facts.env[_LOGS_VARIABLE]
        return [
            process
            for process in psutil.process_iter(["environ", "cmdline"])
            if (process.info["environ"] or {}).get(_LOGS_VARIABLE) == mark
        ]

    def _argument(self, word: str) -> str:
        return self._path(word) if word.startswith(_OUR_FOLDERS) else word

    def _path(self, path: str) -> str:
        path = os.path.normpath(os.path.join(self.facts.workdir, path))
        return path if Path(path).is_relative_to(self._root) else self._inside + path


class InprocBackend:
    name = "inproc"

    def __init__(self, kit: Path) -> None:
        self._kit = kit

    @classmethod
    async def open(cls) -> "InprocBackend":
        found = {program.name: await programs.locate(program) for program in toolkit.PROGRAMS}
        kit = Path(tempfile.mkdtemp(prefix="tbench-"))
        (kit / "scripts").symlink_to(toolkit.SCRIPTS)
        (kit / "bin").mkdir()
        for name, path in found.items():
            (kit / "bin" / name).symlink_to(path)
        return cls(kit)

    async def refusals(self, task: Task) -> list[str]:
        refused = [f"{need.setting}: inproc has no such thing" for need in task.needs]
        refused += allowlists(task, self.name)
        if any(environment.image != HOST_IMAGE for environment in environments(task)):
            refused.append("its image: inproc has only this machine's programs")
        for step in task.steps:
            if step.verifier.shell != "none":
                refused.append(f"its tests expect {TESTS_DIR}, which on inproc is this machine's")
            scripts = (entry.content for entry in step.verifier.files.entries)
            if step.verifier.grader == "reward-file" and not any(map(_finds_logs, scripts)):
                refused.append(
                    f"its tests write to {REWARD_DIR}, which on inproc would be this machine's; "
                    f'they can use "${{{_LOGS_VARIABLE}:-/logs}}/verifier"'
                )
        return refused + [
            f"user {user}: inproc runs everything as you" for user in other_users(task)
        ]

    def free_memory_mb(self) -> int | None:
        return free_memory_here_mb()

    async def prepare(self, environment: Environment) -> str:
        return _IMAGE

    async def start(
        self, environment: Environment, bundle: Path | None = None, seconds: float | None = None
    ) -> InprocSandbox:
        sandbox = InprocSandbox(environment, self._kit, bundle)
        try:
            for directory, tree in environment.files.items():
                await sandbox.upload(tree, directory)
        except BaseException:
            await sandbox.close()
            raise
        return sandbox

    async def close(self) -> None:
        shutil.rmtree(self._kit, ignore_errors=True)


def _finds_logs(content: object) -> bool:
    data = content.read_bytes() if isinstance(content, Path) else content
    return isinstance(data, bytes) and _LOGS_VARIABLE.encode() in data


def _kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
