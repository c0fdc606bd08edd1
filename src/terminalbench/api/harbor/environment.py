"""This is our sandbox as one of Harbor's environments, for Harbor's own trials and trainers."""

import asyncio
import posixpath
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from harbor.environments.capabilities import (
    EnvironmentCapabilities,
    EnvironmentResourceCapabilities,
)
from harbor.environments.options import EnvironmentOptions
from harbor.utils.path_filter import filter_paths_by_patterns
from pydantic import Field, field_validator

from terminalbench.agents.harbor.environment import SandboxEnvironment
from terminalbench.api.gpu_reservation import GpuReservation
from terminalbench.api.harbor.backends import backend_for
from terminalbench.api.harbor.definition import network_policy, read_only_mounts, read_task
from terminalbench.core.errors import UsageError
from terminalbench.sandbox.clock import Clock
from terminalbench.sandbox.commands import BoundedOutput, Result, SparingProcess, complete, run
from terminalbench.sandbox.protocol import Command, Download, Process, Sandbox
from terminalbench.tasks.network import NetworkPolicy
from terminalbench.tasks.overrides import Overrides
from terminalbench.tasks.task import REWARD_DIR, TESTS_DIR, Resources, Task
from terminalbench.tasks.tree import Tree
from terminalbench.tasks.walk import overlay
from terminalbench.trial.artifacts import MAX_DOWNLOAD, write_files
from terminalbench.trial.readiness import start_sandbox

# Harbor tells an environment of its phases only by the commands that it sends.
_PREPARES_TESTS = re.compile(rf"chmod \+x {TESTS_DIR}/\S+")
_RUNS_TESTS = re.compile(rf"\(({TESTS_DIR}/\S+)\) > {REWARD_DIR}/\S+ 2>&1")
_READ_KEYS = {"docker_image", "workdir", "storage_mb", "gpus", "gpu_types", "os"}


class Options(EnvironmentOptions):  # type: ignore[misc]
    """These are the settings of `--ek`."""

    backend: str = Field("auto", description="auto, native or docker")
    allow_host: list[str] = Field([], description="Private hosts that sandboxes may reach")
    pass_env: list[str] = Field([], description="Variables of yours that Compose files may read")

    @field_validator("allow_host", "pass_env", mode="before")
    @classmethod
    def _split(cls, value: object) -> object:
        return value.split(",") if isinstance(value, str) else value


class Environment(SandboxEnvironment):
    """Harbor starts, uses and stops this. Its tests are sealed, as in our own trials."""

    options_model = Options
    options: Options

    _sandbox: Sandbox | None = None
    _gpus: GpuReservation | None = None
    _held: dict[str, Tree]
    """The tests and their results, by folder. They stay out of the sandbox unless it needs them."""

    @property
    def sandbox(self) -> Sandbox:
        if self._sandbox is None:
            raise RuntimeError("The environment is not running. Call start() first.")
        return self._sandbox

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        lists = (name for name in EnvironmentCapabilities.model_fields if "allowlist" in name)
        others = ("gpus", "disable_internet", "dynamic_network_policy", "docker_compose")
        return EnvironmentCapabilities(**dict.fromkeys((*lists, *others), True))

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        return EnvironmentResourceCapabilities(
            cpu_limit=True, memory_limit=True, fractional_cpus=True
        )

    async def start(self, force_build: bool) -> None:
        task = await asyncio.to_thread(self._task, force_build)
        backend = await backend_for(task, self.options.backend)
        self._held = {}
        self._gpus = gpus = GpuReservation()
        await gpus.take(backend, task)
        try:
            self._sandbox = await gpus.run(start_sandbox(backend, task.environment))
        except BaseException:
            await gpus.release()
            raise
        await self._upload_environment_dir_after_start()

    async def stop(self, delete: bool) -> None:
        sandbox, self._sandbox = self._sandbox, None
        try:
            if sandbox:
                await sandbox.close()
        finally:
            if self._gpus:
                await self._gpus.release()

    async def stop_service(self, service: str) -> None:
        """Harbor ends the agent's processes before it collects from the other services."""
        argv = self.sandbox.facts.tools.program("bash", "-pc", "kill -KILL -1")
        await run(self.sandbox, Command(argv, "/", "0:0", service=service))

    async def run(self, command: Command, timeout: float | None, output: BoundedOutput) -> Result:
        line = command.argv[-1]
        process: Process
        if command.service:
            process = await self.sandbox.spawn(command, output)
        elif _PREPARES_TESTS.fullmatch(line):
            return Result(0, "")
        elif script := _RUNS_TESTS.fullmatch(line):
            argv = (*command.argv[:-1], f"chmod +x {script[1]} 2>/dev/null; {line}")
            return await self._run_tests(replace(command, argv=argv), timeout, output)
        else:
            while self._held:  # For a verifier or an agent of the user's, which may need them.
                folder, files = self._held.popitem()
                await self.sandbox.upload(files, folder)
            process = await SparingProcess.spawn(self.sandbox, command, output)
        return await complete(process, output, Clock(self.sandbox, timeout))

    async def upload(self, files: Tree, folder: str) -> None:
        if posixpath.normpath(folder) == TESTS_DIR:
            read = await asyncio.to_thread(_in_memory, files)  # Harbor may now remove them.
            self._held[TESTS_DIR] = overlay(self._held.get(TESTS_DIR, Tree()), read)
        else:
            await super().upload(files, folder)

    async def download(self, path: str, service: str | None) -> Download | None:
        if (
            self.is_main_service(service)
            and (held := self._held.get(posixpath.normpath(path))) is not None
        ):
            return Download(held, is_folder=True, complete=True)
        return await super().download(path, service)

    async def download_dir_filtered(
        self, *, source_dir: str, target_dir: Path | str, protect: Any = None, **patterns: Any
    ) -> None:
        """Harbor's own way would read the reward from within the sandbox."""
        found = await self.download(source_dir, None)
        if found is None or not found.is_folder:
            raise RuntimeError(f"{source_dir} is missing, or is no folder.")
        files = {e.path: e for e in found.files.entries if isinstance(e.content, bytes)}
        wanted = {*filter_paths_by_patterns(list(files), **patterns), *(protect or ())}
        chosen = Tree(tuple(entry for path, entry in files.items() if path in wanted))
        await asyncio.to_thread(write_files, chosen, Path(target_dir))

    async def _run_tests(
        self, command: Command, timeout: float | None, output: BoundedOutput
    ) -> Result:
        process = await self.sandbox.spawn_sealed(
            command, self._held.pop(TESTS_DIR, Tree()), output
        )
        self._held[REWARD_DIR] = Tree()
        result = await complete(process, output, Clock(self.sandbox, timeout))
        self._held[REWARD_DIR] = await process.rewards(MAX_DOWNLOAD)
        return result

    async def _apply_network_policy(self, network_policy: Any) -> None:
        await self.sandbox.set_network(self._policy(network_policy))

    def _policy(self, theirs: Any) -> NetworkPolicy:
        return network_policy(theirs, self.options.allow_host)

    def _validate_definition(self) -> None:
        if self.extra_docker_compose_paths:
            raise UsageError("--extra-docker-compose: put its settings in the task's own file.")
        read_only_mounts(self._host_mounts)

    def _task(self, force_build: bool) -> Task:
        table = self.task_env_config.model_dump(mode="json", include=_READ_KEYS, exclude_none=True)
        overrides = Overrides(
            Resources(self._effective_cpus, self._effective_memory_mb),
            force_build=force_build,
            env=self._startup_env(),
            mounts=read_only_mounts(self._host_mounts),
        )
        policies = [*map(self._policy, (self.network_policy, *self._phase_network_policies))]
        place = (self.environment_name, self.environment_dir)
        return read_task(*place, table, overrides, policies, self.options.pass_env)


def _in_memory(files: Tree) -> Tree:
    return Tree(
        tuple(
            replace(e, content=e.content.read_bytes()) if isinstance(e.content, Path) else e
            for e in files.entries
        )
    )
