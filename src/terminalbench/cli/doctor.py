"""`tbench doctor`: each finding comes from trying the thing."""

import argparse
import asyncio
import shutil
import tempfile
import textwrap
from collections.abc import AsyncIterator
from pathlib import Path
from typing import NamedTuple

from terminalbench.cli.process import run_interruptibly
from terminalbench.core import programs
from terminalbench.core.console import harmless
from terminalbench.core.errors import Fault, UsageError
from terminalbench.core.paths import cache_dir
from terminalbench.sandbox.protocol import Backend
from terminalbench.sandbox.registry import open_isolating
from terminalbench.tasks.network import NO_NETWORK
from terminalbench.tasks.task import HOST_IMAGE, Environment, Resources

_LOW_DISK = 5 * 2**30
_LIMITS_FIX = (
    "Tasks run without them, and results record that. To have them, run as root, or with "
    "control groups version 2 under `systemd-run --user --scope tbench ...`."
)


class Diagnosis(NamedTuple):
    works: bool
    subject: str
    text: str


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It exits with 1 if neither the native sandbox nor Docker works."


def main(args: argparse.Namespace) -> int:
    return run_interruptibly(_report())


async def _report() -> int:
    usable = False
    width = max(shutil.get_terminal_size((200, 0)).columns, 60)
    for findings in (_native(), _docker(), _machine()):
        async for works, subject, text in findings:
            usable |= works and subject in ("native", "docker")
            label = f"{'ok' if works else 'no':<4}{subject:<10}"
            print(
                textwrap.fill(
                    harmless(text), width, initial_indent=label, subsequent_indent=" " * 14
                )
            )
    return 0 if usable else 1


async def _native() -> AsyncIterator[Diagnosis]:
    try:
        backend = await open_isolating("native")
    except UsageError as error:
        yield Diagnosis(False, "native", str(error))
        return
    from terminalbench.sandbox.native.identity import ONE_USER_FIX, Identity

    try:
        if problem := await _try_trial(backend):
            yield Diagnosis(False, "native", problem)
            return
        yield Diagnosis(True, "native", f"a demo task passed, with {backend.description}")
        if Identity.discover().one_user:
            text = (
                f"sandboxes have only root, so apt and tasks with other users fail: {ONE_USER_FIX}"
            )
            yield Diagnosis(False, "users", text)
        else:
            yield Diagnosis(True, "users", "sandboxes can have any user")
        yield await _limits(backend)
        obstacle = await _try_start(backend)
        yield Diagnosis(not obstacle, "network", obstacle or "sandboxes can have a private network")
        found = programs.installed(programs.BUILDAH)
        yield Diagnosis(True, "images", f"buildah is {found or 'fetched when first needed'}")
    finally:
        await backend.close()


async def _try_trial(backend: Backend) -> str | None:
    from terminalbench.tasks.datasets.resolve import DEMO_DIR
    from terminalbench.tasks.load import load_task
    from terminalbench.tasks.task import ShellLine
    from terminalbench.trial.outcome import StopReason
    from terminalbench.trial.trial import AgentInfo, Trial

    task = load_task(DEMO_DIR / "hello-file")
    with tempfile.TemporaryDirectory() as folder:
        async with Trial(task, backend, Path(folder), AgentInfo("doctor", "1")) as trial:
            try:
                await trial.reset()
                await trial.step([ShellLine("echo 'Hello, terminal!' > hello.txt", 30)])
            except Fault as fault:
                return fault.message
            return (await trial.finish(StopReason.COMPLETED)).reason


async def _try_start(backend: Backend) -> str | None:
    try:
        await (await backend.start(Environment(HOST_IMAGE))).close()
    except (Fault, UsageError) as error:
        return str(error)
    return None


async def _limits(backend: Backend) -> Diagnosis:
    wanted = Resources(cpus=1, memory_mb=256)
    try:
        sandbox = await backend.start(Environment(HOST_IMAGE, network=NO_NETWORK, resources=wanted))
    except Fault as fault:
        return Diagnosis(False, "limits", fault.message)
    await sandbox.close()
    limits = sandbox.facts.limits
    granted = {"CPU": limits.cpus, "memory": limits.memory_mb, "process": limits.processes}
    if lacking := [name for name, value in granted.items() if value is None]:
        return Diagnosis(False, "limits", f"no {', '.join(lacking)} limits. {_LIMITS_FIX}")
    return Diagnosis(True, "limits", "CPU, memory, processes and storage are limited")


async def _docker() -> AsyncIterator[Diagnosis]:
    try:
        backend = await open_isolating("docker")
    except UsageError as error:
        yield Diagnosis(False, "docker", f"{error} Where native works, only Compose tasks need it.")
        return
    await backend.close()
    yield Diagnosis(True, "docker", backend.description)


async def _machine() -> AsyncIterator[Diagnosis]:
    git = shutil.which("git")
    yield Diagnosis(bool(git), "git", git or "install it, to fetch datasets")
    cache_dir().mkdir(parents=True, exist_ok=True)
    free = (await asyncio.to_thread(shutil.disk_usage, cache_dir())).free
    fix = "" if free >= _LOW_DISK else "; run `tbench image prune`, or set TBENCH_CACHE_DIR"
    yield Diagnosis(not fix, "cache", f"{cache_dir()} has {free / 2**30:.0f} GB free{fix}")
