"""`tbench doctor` says what works on this machine. Each finding comes from trying the thing."""

import argparse
import asyncio
import shutil
import tempfile
import textwrap
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from terminalbench.cli.process import run_interruptibly
from terminalbench.core.console import harmless
from terminalbench.core.errors import Fault, UsageError
from terminalbench.core.paths import cache_dir
from terminalbench.core.settings import checked_value, json_object
from terminalbench.sandbox.protocol import Backend, Diagnosis
from terminalbench.sandbox.registry import AUTOMATIC, backend_name, installed_backends, open_backend

_LOW_DISK = 5 * 2**30


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It exits with 1 if no back end works."
    parser.add_argument(
        "--env", metavar="NAME", help="try only this back end, such as harbor:modal"
    )
    parser.add_argument("--env-params", metavar="JSON", default="{}", help="its own settings")


def main(args: argparse.Namespace) -> int:
    params = checked_value(json_object, args.env_params, "--env-params", is_secret=True)
    if args.env in (None, "auto"):
        if params:
            raise UsageError("--env-params: is for one back end. Name that with --env.")
        return run_interruptibly(_report([*AUTOMATIC, *installed_backends()], {}))
    return run_interruptibly(_report([backend_name(args.env)], params))


async def _report(names: list[str], params: Mapping[str, Any]) -> int:
    usable = False
    for name in names:
        findings = await _of_backend(name, params)
        usable |= findings[0].works
        _print(findings)
    _print(await _of_machine())
    return 0 if usable else 1


def _print(findings: list[Diagnosis]) -> None:
    width = max(shutil.get_terminal_size((200, 0)).columns, 60)
    for works, subject, text in findings:
        label = f"{'ok' if works else 'no':<4}{subject:<9} "
        print(
            textwrap.fill(harmless(text), width, initial_indent=label, subsequent_indent=" " * 14)
        )


async def _of_backend(name: str, params: Mapping[str, Any]) -> list[Diagnosis]:
    try:
        backend = await open_backend(name, params)
    except UsageError as error:
        note = " Where native works, only Compose tasks need it." if name == "docker" else ""
        return [Diagnosis(False, name, f"{error}{note}")]
    try:
        return await backend.diagnose(partial(_try_task, backend))
    finally:
        await backend.close()


async def _try_task(backend: Backend) -> str | None:
    from terminalbench.tasks.datasets.resolve import DEMO_DIR
    from terminalbench.tasks.load import load_task
    from terminalbench.tasks.network import PUBLIC
    from terminalbench.tasks.task import ShellLine
    from terminalbench.trial.outcome import StopReason
    from terminalbench.trial.trial import AgentInfo, Trial

    task = load_task(DEMO_DIR / "hello-file")
    try:
        if await backend.refusals(task):  # Not every service can close the network.
            task = replace(task, environment=replace(task.environment, network=PUBLIC))
        if refused := await backend.refusals(task):
            return f"it refuses {refused[0]}"
    except UsageError as error:
        return str(error)
    with tempfile.TemporaryDirectory() as folder:
        async with Trial(task, backend, Path(folder), AgentInfo("doctor", "1")) as trial:
            try:
                await trial.reset()
                await trial.step([ShellLine("echo 'Hello, terminal!' > hello.txt", 30)])
            except Fault as fault:
                return fault.message
            return (await trial.finish(StopReason.COMPLETED)).reason


async def _of_machine() -> list[Diagnosis]:
    git = shutil.which("git")
    cache_dir().mkdir(parents=True, exist_ok=True)
    free = (await asyncio.to_thread(shutil.disk_usage, cache_dir())).free
    fix = "" if free >= _LOW_DISK else "; run `tbench image prune`, or set TBENCH_CACHE_DIR"
    return [
        Diagnosis(bool(git), "git", git or "install it, to fetch datasets"),
        Diagnosis(not fix, "cache", f"{cache_dir()} has {free / 2**30:.0f} GB free{fix}"),
    ]
