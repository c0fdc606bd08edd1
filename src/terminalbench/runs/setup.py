"""From options to all that a run needs. Whatever can be refused is refused here, up front."""

import logging
import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from terminalbench.agents.protocol import Agent
from terminalbench.agents.registry import NEEDS_MODEL, agent_name, configure_agent
from terminalbench.errors import UsageError
from terminalbench.redaction import Redactor, is_secret_name
from terminalbench.runs.config import expand_variable
from terminalbench.runs.meter import MeteredModel
from terminalbench.runs.options import Options
from terminalbench.sandbox.backends import Choice, choose_backends
from terminalbench.sandbox.image_names import full_name
from terminalbench.tasks.datasets import resolve_tasks
from terminalbench.tasks.load import TaskSet
from terminalbench.tasks.selection import Selection
from terminalbench.tasks.task import Task
from terminalbench.trial.settings import TrialSettings
from terminalbench.trial.trial import AgentInfo

log = logging.getLogger(__name__)

_MAX_WARNINGS = 20


@dataclass(frozen=True)
class Setup:
    options: Options
    tasks: TaskSet
    backends: Choice
    settings: TrialSettings
    agent: Agent
    prompt_digest: str | None
    meter: MeteredModel | None
    model: dict[str, Any] | None
    """What is recorded of it."""

    @property
    def agent_info(self) -> AgentInfo:
        return AgentInfo(
            self.agent.name, self.agent.version, (self.model and self.model["name"]) or None
        )

    @property
    def concurrency(self) -> int:
        return self.options.task_concurrency or max(4, os.cpu_count() or 1)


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
    if options.image:
        try:
            full_name(options.image)
        except ValueError as error:
            raise UsageError(f"--image: {error}") from None
        tasks = replace(tasks, tasks=tuple(_on_image(task, options.image) for task in tasks.tasks))
    return tasks


def reload_tasks(options: Options) -> TaskSet:
    """The tasks of a stored run."""
    try:
        return load_tasks(options)
    except UsageError as error:
        raise UsageError(
            f"{error}\nIf the run's tasks have moved, name them with --tasks."
        ) from None


@asynccontextmanager
async def set_up(options: Options, tasks: TaskSet) -> AsyncIterator[Setup]:
    harness, env = agent_name(options.harness), options.env
    if NEEDS_MODEL[harness] != bool(options.model):
        fix = "Name one after it." if NEEDS_MODEL[harness] else f"Remove {options.model!r}."
        raise UsageError(
            f"{harness} {'needs a' if NEEDS_MODEL[harness] else 'uses no'} model. {fix}"
        )
    secrets = _host_secrets(tasks)
    async with AsyncExitStack() as stack:
        meter = described = None
        if options.model:
            meter, described, key = _open_model(options, options.model)
            secrets.append(key)
            stack.push_async_callback(meter.aclose)
        configured = configure_agent(harness, options.harness_params, meter)
        backends = await choose_backends(
            env, tasks.tasks, allow_host_access=options.allow_host_access
        )
        stack.push_async_callback(backends.close)
        if meter:
            await meter.load()
            if (options.max_cost or options.max_trial_cost) and not meter.priced:
                example = """--model-params '{"prices": {"input": 1, "output": 5}}'"""
                raise UsageError(
                    f"A cost limit needs a price, and none is known for {meter.name}. "
                    f"Give it in dollars for a million tokens: {example}"
                )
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
            redactor=Redactor(secrets),
        )
        agent, digest = configured.agent, configured.prompt_digest
        yield Setup(options, tasks, backends, settings, agent, digest, meter, described)


def _open_model(options: Options, name: str) -> tuple[MeteredModel, dict[str, Any], str]:
    from terminalbench.models.client import open_model
    from terminalbench.models.settings import resolve_model

    url, key = options.model_base_url, options.model_api_key
    settings = resolve_model(
        name,
        protocol=options.model_api_protocol,
        base_url=url and expand_variable(url, "--model-base-url"),
        api_key=key and expand_variable(key, "--model-api-key"),
        params=options.model_params,
    )
    secret = settings.api_key.get_secret_value() if settings.api_key else ""
    return MeteredModel(open_model(settings), options.max_cost), settings.model_dump(), secret


def _host_secrets(tasks: TaskSet) -> list[str]:
    """The values of this machine's variables that tasks take in, where the name says secret."""
    names = {name for task in tasks.tasks for name in task.host_variables}
    return [os.environ.get(name, "") for name in names if is_secret_name(name)]


def _on_image(task: Task, image: str) -> Task:
    return replace(task, environment=replace(task.environment, image=image, platform=None))
