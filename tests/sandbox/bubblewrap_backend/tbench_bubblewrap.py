"""An example back end, which runs each command under bubblewrap on this machine's programs.

It hides the tests, but shares this machine's processes and network, so it is not for real use.
"""

import os
import shutil
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path

from terminalbench.backend import (
    Backend,
    Diagnosis,
    Facts,
    Limits,
    LocalSandbox,
    Tools,
    Unsupported,
    UsageError,
    local_toolkit,
)

SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc")
TOOLKIT = "/.tbench"


@dataclass(frozen=True)
class BubblewrapSettings:
    hostname: str = "sandbox"
    folder: str = field(default=tempfile.gettempdir(), metadata={"changes_score": False})


class BubblewrapSandbox(LocalSandbox):
    def __init__(self, settings, toolkit, environment):
        self.home = Path(tempfile.mkdtemp(prefix=f"bubblewrap-{os.getpid()}-", dir=settings.folder))
        env = {"PATH": "/usr/bin:/bin", "HOME": "/root", **environment.env}
        tools = replace(Tools.at(TOOLKIT), scratch="/tmp")
        facts = Facts("host", environment.workdir or "/app", env, tools, Limits())
        super().__init__(self.home, facts)
        self.options = [
            *("--bind", self.root, "/", "--dev-bind", "/dev", "/dev", "--bind", "/proc", "/proc"),
            *("--ro-bind", str(toolkit), TOOLKIT, "--cap-drop", "ALL"),
            *("--unshare-uts", "--hostname", settings.hostname),
            *(word for path in SYSTEM for word in ("--ro-bind-try", path, path)),
        ]

    async def spawn(self, command, stdout, stderr=None):
        return self.wrap(command, Path(self.root), stdout, stderr)

    async def spawn_sealed(self, command, tests, output):
        private = Path(tempfile.mkdtemp(dir=self.home))
        tests.write_to(private / "tests")
        return self.wrap(command, private, output, None)

    def wrap(self, command, sealed, stdout, stderr):
        """The command sees the /tests and /logs that lie in `sealed`, and cannot move them."""
        mounts = []
        for path in ("tests", "logs", "logs/verifier"):
            source = Path(self.root, path) if path == "logs" else sealed / path
            source.mkdir(parents=True, exist_ok=True)
            mounts += ("--bind", str(source), f"/{path}")
        cwd = os.path.join(self.facts.workdir, command.cwd or ".")
        argv = ["bwrap", *self.options, *mounts, "--chdir", cwd, "env", "--", *command.argv]
        rewards = str(sealed / "logs/verifier")
        return self.launch(argv, command.env, stdout, stderr, reward_folder=rewards)


class BubblewrapBackend(Backend):
    name = "bubblewrap"
    Settings = BubblewrapSettings

    @classmethod
    async def open(cls, context):
        if not shutil.which("bwrap"):
            raise UsageError("bwrap is not installed. Install the package bubblewrap.")
        backend = cls(context)
        backend.toolkit = await local_toolkit()
        return backend

    async def refusals(self, task):
        refused = await super().refusals(task)
        if task.environment.image != "host":
            refused.append(Unsupported("its image", "bubblewrap has only this machine's programs"))
        return refused

    async def prepare(self, environment):
        return "host"

    async def start(self, environment, bundle=None, seconds=None):
        sandbox = BubblewrapSandbox(self.context.settings, self.toolkit, environment)
        await self.track(sandbox, sandbox.fill(environment))
        return sandbox

    async def diagnose(self, try_task):
        problem = await try_task()
        return [Diagnosis(not problem, self.name, problem or "a demo task passed")]

    async def remove_leftovers(self):
        folders = Path(self.context.settings.folder).glob("bubblewrap-*-*")
        dead = [one for one in folders if not Path("/proc", one.name.split("-")[1]).exists()]
        for folder in dead:
            shutil.rmtree(folder)
        return len(dead)
