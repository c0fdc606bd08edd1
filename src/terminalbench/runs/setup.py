"""From options to all that a run needs. Whatever can be refused is refused here, up front."""

import logging
import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from terminalbench.agents.harness import Configured, Harness
from terminalbench.agents.protocol import Agent
from terminalbench.agents.registry import find_harness
from terminalbench.errors import UsageError
from terminalbench.models.meter import Meter
from terminalbench.redaction import Redactor, is_secret_name
from terminalbench.runs.images import on_chosen_images
from terminalbench.runs.options import Options
from terminalbench.sandbox.backends import Choice, choose_backends
from terminalbench.tasks.datasets import resolve_tasks
from terminalbench.tasks.load import TaskSet
from terminalbench.tasks.selection import Selection
from terminalbench.tasks.task import Task
from terminalbench.trial.settings import TrialSettings
from terminalbench.trial.trial import AgentInfo, Trial
from terminalbench.variables import expand_variable

if TYPE_CHECKING:
    from terminalbench.models.access import ModelAccess

log = logging.getLogger(__name__)

_MAX_WARNINGS = 20


@dataclass(frozen=True)
class Setup:
    options: Options
    tasks: TaskSet
    backends: Choice
    settings: TrialSettings
    configured: Configured
    meter: Meter
    access: "ModelAccess | None"

    @property
    def model(self) -> dict[str, Any] | None:
        """What is recorded of it."""
        return self.access.settings.model_dump() if self.access else None

    @property
    def agent(self) -> Agent:
        return self.configured.agent

    @property
    def prompt_digest(self) -> str | None:
        return self.configured.prompt_digest

    @property
    def agent_info(self) -> AgentInfo:
        return AgentInfo(
            self.agent.name, self.agent.version, (self.model and self.model["name"]) or None
        )

    def trial(self, task: Task, folder: Path) -> Trial:
        return Trial(task, self.backends.by_task[task.id], folder, self.agent_info, self.settings)

    async def prepare(self) -> None:
        if self.configured.prepare:
            await self.configured.prepare()


def task_query(options: Options) -> dict[str, Any]:
    """The arguments that choose tasks, for the functions of `tasks.datasets`."""
    return {
        "selection": Selection(
            options.sample_ids, options.category, options.difficulty, options.exclude
        ),
        "data_dir": Path(options.data_dir) if options.data_dir else None,
        "registry_url": options.registry_url,
        "repo_url": options.repo_url,
        "progress": log.info,
    }


def load_tasks(options: Options) -> TaskSet:
    """This blocks, so call it before the event loop starts."""
    tasks = resolve_tasks(options.tasks, **task_query(options))
    warnings = [*tasks.warnings, *(warning for task in tasks.tasks for warning in task.warnings)]
    for warning in warnings[:_MAX_WARNINGS]:
        log.warning("%s", warning)
    if len(warnings) > _MAX_WARNINGS:
        log.warning(
            "%d more warnings about the tasks are not shown.", len(warnings) - _MAX_WARNINGS
        )
    return on_chosen_images(tasks, options)


def reload_tasks(options: Options) -> TaskSet:
    """The tasks of a stored run."""
    try:
        return load_tasks(options)
    except UsageError as error:
        raise UsageError(
            f"{error}\nIf the run's tasks have moved, name them with --tasks."
        ) from None


@asynccontextmanager
async def set_up(
    options: Options, tasks: TaskSet, meter: Meter | None = None
) -> AsyncIterator[Setup]:
    """Runs that are given one `meter` share its cost limit."""
    harness = find_harness(options.harness)
    if harness.model == "required" and not options.model:
        raise UsageError(f"{harness.name} needs a model. Name one after it.")
    if harness.model == "none" and options.model:
        raise UsageError(f"{harness.name} uses no model. Remove {options.model!r}.")
    meter = meter or Meter(options.max_cost)
    secrets = _host_secrets(tasks)
    async with AsyncExitStack() as stack:
        access = None
        if options.model:
            access = _model_access(options, options.model, harness, meter)
            stack.push_async_callback(access.aclose)
            if key := access.settings.api_key:
                secrets.append(key.get_secret_value())
        configured = harness.configure(options.harness_params, access)
        backends = await choose_backends(
            options.env, tasks.tasks, allow_host_access=options.allow_host_access
        )
        stack.push_async_callback(backends.close)
        if access and (options.max_cost or options.max_trial_cost):
            await _require_price(access)
        given = {"agent_timeout": options.agent_timeout} if options.agent_timeout else {}
        settings = TrialSettings(
            **{**configured.trial_settings, **given},
            verifier_timeout=options.verifier_timeout,
            agent_timeout_multiplier=options.execute_timeout_multiplier
            or options.timeout_multiplier,
            verifier_timeout_multiplier=options.verifier_timeout_multiplier
            or options.timeout_multiplier,
            max_cost=options.max_trial_cost,
            keep_changes_mb=options.keep_changes_mb,
            fail_flagged=options.fail_flagged,
            redactor=Redactor([*secrets, *configured.secrets]),
        )
        stack.push_async_callback(settings.controls.cancel)
        yield Setup(options, tasks, backends, settings, configured, meter, access)


def _model_access(options: Options, name: str, harness: Harness, meter: Meter) -> "ModelAccess":
    from terminalbench.models.access import ModelAccess
    from terminalbench.models.settings import resolve_model

    url, key, protocol = options.model_base_url, options.model_api_key, options.model_api_protocol
    if protocol and harness.protocol not in (None, protocol):
        raise UsageError(
            f"--model-api-protocol {protocol}: {harness.name} speaks only {harness.protocol}. "
            "Remove the flag, and use a server that has that protocol."
        )
    settings = resolve_model(
        name,
        protocol=protocol or harness.protocol,
        base_url=url and expand_variable(url, "--model-base-url"),
        api_key=key and expand_variable(key, "--model-api-key"),
        params=options.model_params,
    )
    return ModelAccess(settings, meter)


async def _require_price(access: "ModelAccess") -> None:
    if not (await access.prices()).priced:
        example = """--model-params '{"prices": {"input": 1, "output": 5}}'"""
        raise UsageError(
            f"A cost limit needs a price, and none is known for {access.settings.name}. "
            f"Give it in dollars for a million tokens: {example}"
        )


def _host_secrets(tasks: TaskSet) -> list[str]:
    """The values of this machine's variables that tasks take in, where the name says secret."""
    names = {name for task in tasks.tasks for name in task.host_variables}
    return [os.environ.get(name, "") for name in names if is_secret_name(name)]
