"""A user's agent acts on its trial through the context that is defined here."""

import asyncio
import json
import os
import posixpath
from collections.abc import Coroutine, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from terminalbench.agents import shell_tools
from terminalbench.agents.inputs.accepts import servers_of
from terminalbench.agents.inputs.skills import Skill
from terminalbench.agents.logs import SANDBOX_LOGS
from terminalbench.core.errors import Fault
from terminalbench.sandbox.commands import MAX_OUTPUT, BoundedOutput, Result
from terminalbench.tasks.task import Keys
from terminalbench.tasks.tree import Entry, Tree
from terminalbench.tasks.walk import portable_mode, walk
from terminalbench.trial.artifacts import MAX_DOWNLOAD, write_files
from terminalbench.trial.outcome import BudgetSpent
from terminalbench.trial.terminal.terminal import Observation
from terminalbench.trial.trajectory import bash_command
from terminalbench.trial.trial import Trial

T = TypeVar("T")


@dataclass(frozen=True)
class ModelAccess:
    """This is how an agent reaches one of its extra models."""

    model: str
    base_url: str
    api_key: str


class AgentContext:
    """This is one step of one task. With no model, `model`, `base_url` and `api_key` are empty."""

    def __init__(
        self,
        trial: Trial,
        model: str = "",
        base_url: str = "",
        api_key: str = "",
        skills: Sequence[Skill] = (),
        extra_models: Mapping[str, ModelAccess] | None = None,
    ) -> None:
        self.task_id = trial.task.id
        self.instruction = trial.instruction
        self.model = model
        self.base_url = base_url
        """Of this trial's gateway. The SDKs of both OpenAI and Anthropic take it as it is."""
        self.api_key = api_key
        """A token that dies with the trial."""
        self.extra_models = dict(extra_models or {})
        """By the names that `--harness-params` give them."""
        self.logs_dir = SANDBOX_LOGS
        """A folder in the sandbox whose files are kept with the trial."""
        self.mcp_servers = servers_of(trial.task, trial.settings.inputs)
        self.skills = list(skills)
        history = trial.current.history
        self.history: dict[str, Any] | None = json.loads(history) if history else None
        """An earlier conversation to continue, as an ATIF trajectory."""
        self._trial = trial
        self._loop = asyncio.get_running_loop()
        self._ending: asyncio.Future[Exception] = self._loop.create_future()

    async def run(
        self,
        command: str,
        *,
        timeout: float | None = None,
        user: str | int | None = None,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
    ) -> Result:
        """Run a bash command in a new shell, and wait for it."""

        async def work() -> Result:
            step = self._note(command + "\n")
            place = (cwd, None if user is None else str(user), env)
            result = await shell_tools.run_command(
                self._trial, command, timeout, MAX_OUTPUT, *place
            )
            self._observe(result.output, step)
            return result

        return await self._in_trial(work())

    async def type(self, keys: str, *, wait: float = 1) -> Observation:
        """Type into the terminal, wait that many seconds, and look."""

        async def work() -> Observation:
            step = self._note(keys, wait)
            seen = await self._trial.step([Keys(keys, wait)])
            self._observe(seen.new_output or seen.screen, step)
            return seen

        return await self._in_trial(work())

    async def read(self, path: str) -> str:
        output = BoundedOutput()
        result = await self._in_trial(shell_tools.read_file(self._trial, path, output))
        if output.dropped:  # Its middle is gone, and an agent may write back what it read.
            raise OSError(f"{path}: is larger than the limit of {MAX_OUTPUT >> 20} MiB")
        if result.exit_code:
            raise OSError(result.output.strip())
        return result.output

    async def write(self, path: str, content: str | bytes) -> None:
        data = content.encode() if isinstance(content, str) else content
        result = await self._in_trial(shell_tools.write_file(self._trial, path, data))
        if result.exit_code:
            raise OSError(result.output.strip())

    async def upload(self, source: str | os.PathLike[str], target: str) -> None:
        """Copy a file or folder of this machine to that path, for the sandbox's user."""
        path = Path(source).absolute()
        folder, name = posixpath.split(target)
        if path.is_dir():
            folder, entries = target, walk(path, warn=lambda _: None)
        else:
            entries = [Entry(name or path.name, path, portable_mode(path.stat().st_mode))]

        async def work() -> None:
            self._trial.check_time()
            self._trial.note_action()
            await self._trial.sandbox.upload(Tree(tuple(entries)), folder or ".")

        await self._in_trial(work())

    async def download(self, source: str, target: str | os.PathLike[str]) -> None:
        """Copy a file or folder of the sandbox to that path on this machine."""
        found = await self._in_trial(self._trial.sandbox.download(source, MAX_DOWNLOAD))
        if found is None:
            raise FileNotFoundError(f"{source}: is neither a file nor a folder in the sandbox")
        if not found.complete:
            raise OSError(f"{source}: has special files, or is over {MAX_DOWNLOAD >> 30} GiB")
        files, folder = found.files, Path(target)
        if not found.is_folder:
            [entry] = files.entries
            files, folder = Tree((Entry(folder.name, entry.content, entry.mode),)), folder.parent
        await asyncio.to_thread(write_files, files, folder)

    def _note(self, keys: str, wait: float = 0) -> int | None:
        """Add keys to the trajectory, unless a model's requests already show what the agent did."""
        if self.model or self._trial.is_setting_up:
            return None
        return self._trial.trajectory.add_agent("", [bash_command(keys, wait)])

    def _observe(self, text: str, step: int | None) -> None:
        if step:
            self._trial.trajectory.observe(text[-100_000:], step)

    async def _in_trial(self, work: Coroutine[Any, Any, T]) -> T:
        async def guarded() -> T:
            if self._ending.done():
                work.close()
                raise asyncio.CancelledError
            try:
                return await work
            except (Fault, BudgetSpent) as ending:  # Not the agent's to catch.
                if not self._ending.done():
                    self._ending.set_result(ending)
                raise asyncio.CancelledError from None

        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(guarded(), self._loop))
