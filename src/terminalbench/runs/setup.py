"""From options to all that a run needs. Whatever can be refused is refused here, up front."""

import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from terminalbench.agents.harness import Configured, Harness
from terminalbench.agents.protocol import Agent
from terminalbench.agents.registry import find_harness
from terminalbench.core.errors import UsageError
from terminalbench.core.redaction import Redactor
from terminalbench.core.variables import expand_variable
from terminalbench.models.meter import Meter
from terminalbench.runs.consent import Ask, agreed_variables, passed_variables
from terminalbench.runs.images import on_chosen_images
from terminalbench.runs.networks import with_opened_hosts
from terminalbench.runs.options import Options
from terminalbench.sandbox.registry import Choice, choose_backends
from terminalbench.tasks.datasets.resolve import resolve_tasks
from terminalbench.tasks.load import TaskSet
from terminalbench.tasks.selection import Selection
from terminalbench.tasks.task import Task
from terminalbench.trial.settings import TrialSettings
from terminalbench.trial.trial import AgentInfo, Trial

if TYPE_CHECKING:
    from terminalbench.models.client import Model
    from terminalbench.models.settings import ModelSettings

    _EarlierModel = ModelSettings | dict[str, Any] | None
    """As the driver of a cluster resolved it, or as a stored run recorded it."""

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
    access: "Model | None"

    @property
    def model(self) -> dict[str, Any] | None:
        """What is recorded of it."""
        return self.access.settings.model_dump(mode="json") if self.access else None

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


def load_tasks(options: Options, ask: Ask | None = None) -> TaskSet:
    """This blocks, so call it before the event loop starts. `ask` is for a user at a terminal."""
    query, names = task_query(options), options.pass_env
    tasks = resolve_tasks(options.tasks, passed_variables(names), **query)
    if agreed := agreed_variables(tasks.tasks, ask, solves=options.harness == "oracle"):
        tasks = resolve_tasks(options.tasks, passed_variables((*names, *agreed)), **query)
    warnings = [*tasks.warnings, *(warning for task in tasks.tasks for warning in task.warnings)]
    for warning in warnings[:_MAX_WARNINGS]:
        log.warning("%s", warning)
    if len(warnings) > _MAX_WARNINGS:
        log.warning(
            "%d more warnings about the tasks are not shown.", len(warnings) - _MAX_WARNINGS
        )
    return with_options(tasks, options)


def with_options(tasks: TaskSet, options: Options) -> TaskSet:
    return with_opened_hosts(on_chosen_images(tasks, options), options)


def reload_tasks(options: Options, ask: Ask | None = None) -> TaskSet:
    """The tasks of a stored run."""
    try:
        return load_tasks(options, ask)
    except UsageError as error:
        if "--pass-env" in str(error):
            raise
        raise UsageError(
            f"{error}\nIf the run's tasks have moved, name them with --tasks."
        ) from None


@asynccontextmanager
async def set_up(
    options: Options,
    tasks: TaskSet,
    meter: Meter | None = None,
    run: Path | None = None,
    model: "_EarlierModel" = None,
) -> AsyncIterator[Setup]:
    """Runs that are given one `meter` share its cost limit. `run` is a stored one's folder."""
    harness = find_harness(options.harness)
    if harness.model == "required" and not options.model:
        raise UsageError(f"{harness.name} needs a model. Name one after it.")
    if harness.model == "none" and options.model:
        raise UsageError(f"{harness.name} uses no model. Remove {options.model!r}.")
    meter = meter or Meter(options.max_cost)
    secrets = []
    used = (name for task in tasks.tasks for name in task.host_variables)
    passed = passed_variables([*options.pass_env, *used])
    async with AsyncExitStack() as stack:
        access = None
        if options.model:
            access = _open_model(options, options.model, harness, meter, model)
            stack.push_async_callback(access.aclose)
            if key := access.settings.api_key:
                secrets.append(key.get_secret_value())
        configured = harness.configure(options.harness_params, access)
        folders = (options.tasks, options.results_dir, options.data_dir, run)
        backends = await choose_backends(
            options.env,
            tasks.tasks,
            allow_host_access=options.allow_host_access,
            private=[Path(folder).expanduser() for folder in folders if folder],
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
            redactor=Redactor([*secrets, *configured.secrets], passed),
        )
        stack.push_async_callback(settings.controls.cancel)
        yield Setup(options, tasks, backends, settings, configured, meter, access)


def _open_model(
    options: Options, name: str, harness: Harness, meter: Meter, earlier: "_EarlierModel"
) -> "Model":
    from terminalbench.models.client import Model
    from terminalbench.models.settings import ModelSettings, resolve_model

    if isinstance(earlier, ModelSettings):
        return Model(earlier, meter)
    url, key, protocol = options.model_base_url, options.model_api_key, options.model_api_protocol
    if earlier:  # Not whatever this shell's variables would now lead to.
        url = url or earlier["base_url"]
        protocol = earlier["protocol"] if earlier.get("other_protocols") == [] else protocol
    settings = resolve_model(
        name,
        protocol=protocol,
        agent_protocol=earlier["protocol"] if earlier else harness.protocol,
        base_url=url and expand_variable(url, "--model-base-url"),
        api_key=key and expand_variable(key, "--model-api-key"),
        params=options.model_params,
    )
    return Model(settings, meter)


async def _require_price(access: "Model") -> None:
    if not (await access.endpoint()).prices.priced:
        example = """--model-params '{"prices": {"input": 1, "output": 5}}'"""
        raise UsageError(
            f"A cost limit needs a price, and none is known for {access.settings.name}. "
            f"Give it in dollars for a million tokens: {example}"
        )
