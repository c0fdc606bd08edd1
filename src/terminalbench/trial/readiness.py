"""This starts a sandbox, and waits until it is fit to work in."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

from terminalbench.core import timers
from terminalbench.core.errors import Fault, Party
from terminalbench.core.variables import pass_env_flags
from terminalbench.sandbox.commands import Result, run, settle
from terminalbench.sandbox.protocol import Backend, Command, Sandbox
from terminalbench.tasks.task import Environment, Healthcheck, Step
from terminalbench.trial.folders import empty_folder

_SETUP_TIMEOUT = 600


async def start_sandbox(
    backend: Backend,
    environment: Environment,
    bundle: Callable[[str], Awaitable[Path]] | None = None,
    seconds: float | None = None,
) -> Sandbox:
    sandbox = folder = None
    longest = environment.start_timeout and environment.start_timeout + backend.start_allowance
    try:
        if bundle:
            async with timers.timeout(longest):
                architecture = await backend.architecture(environment)
            folder = await bundle(architecture)  # Installing it is no part of the task's time.
        async with timers.timeout(longest):
            sandbox = await backend.start(environment, folder, seconds)
            if environment.healthcheck:
                await _await_health(sandbox, environment.healthcheck)
            elif sandbox.facts.starts_service:
                await settle(sandbox)
        return sandbox
    except BaseException as error:
        if sandbox:
            await sandbox.close()
        if isinstance(error, TimeoutError):
            limit = f"its limit of {longest:g} s"
            advice = "`tbench image pull` prepares images ahead, with no limit"
            raise Fault(Party.TASK, f"The task was not ready within {limit}; {advice}.") from None
        raise


def require_variables(who: str, missing: Sequence[str]) -> None:
    if missing:
        flags = pass_env_flags(missing)
        message = f"{who} needs {', '.join(missing)}, which is not set. Export it, and add {flags}."
        raise Fault(Party.TASK, message)


async def prepare_step(sandbox: Sandbox, step: Step) -> None:
    for folder in step.emptied:
        await empty_folder(sandbox, folder)
    if step.files:
        await sandbox.upload(step.files, ".")
    if step.setup:
        result = await run(
            sandbox, Command(step.setup, user=step.agent.user), timeout=_SETUP_TIMEOUT
        )
        if result.exit_code:
            raise Fault(Party.TASK, f"The set-up of step {step.name} failed: {_ending(result)}")
    if step.healthcheck:
        await _await_health(sandbox, step.healthcheck)


async def _await_health(sandbox: Sandbox, check: Healthcheck) -> None:
    """A task's own check follows Harbor's rule, and a Compose service's follows Docker's.

    Harbor gives up after a count of failures. The native back end looks at a service more often
    than Docker does, so it gives up after a time instead, in `health_problem`.
    """
    grace_ends = timers.running_time() + check.start_period
    failures = 0
    while True:
        in_grace = timers.running_time() < grace_ends
        result = await run(sandbox, Command(check.argv), timeout=check.timeout, limit=2**16)
        if not result.exit_code:
            return
        failures += not in_grace
        if failures >= max(check.retries, 1):
            raise Fault(Party.TASK, f"The health check failed {failures} times: {_ending(result)}")
        await asyncio.sleep(check.start_interval if in_grace else check.interval)


def _ending(result: Result) -> str:
    how = "it timed out" if result.timed_out else f"exit code {result.exit_code}"
    return f"{how}. {result.output[-500:]}".strip()
