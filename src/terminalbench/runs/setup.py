"""This turns a config into all that its trials need. Whatever can be refused is refused here."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from terminalbench.agents.harness import ConfiguredAgent
from terminalbench.agents.inputs.accepts import TakesInputs, refuse_inputs
from terminalbench.agents.protocol import Agent
from terminalbench.agents.registry import find_harness
from terminalbench.core.errors import UsageError
from terminalbench.core.redaction import Redactor
from terminalbench.core.settings import settings_of
from terminalbench.core.variables import expand_variable
from terminalbench.models.usage import Meter
from terminalbench.runs.agent_inputs import read_inputs
from terminalbench.runs.config import RunConfig
from terminalbench.runs.loading import passed_variables
from terminalbench.sandbox.protocol import Backend
from terminalbench.sandbox.registry import choose_backends
from terminalbench.sandbox.requirements import without_gpus
from terminalbench.tasks.load import TaskSet
from terminalbench.tasks.task import Task
from terminalbench.trial.agent_inputs import AgentInputs
from terminalbench.trial.config import TrialConfig
from terminalbench.trial.settings import TrialSettings
from terminalbench.trial.trial import AgentInfo, Trial

if TYPE_CHECKING:
    from terminalbench.models.client import Model
    from terminalbench.models.providers import ApiProtocol
    from terminalbench.models.settings import ModelSettings

    _EarlierModel = ModelSettings | dict[str, Any] | None
    """As the driver of a cluster resolved it, or as a stored run recorded it."""


@dataclass(frozen=True)
class TrialSetup:
    """This makes trials of a set of tasks, for whoever will drive them."""

    config: RunConfig
    tasks: TaskSet
    backends: dict[str, Backend]
    """By task."""
    explanation: str
    """Which back ends run the tasks, and why."""
    settings: TrialSettings

    def trial(self, task: Task, folder: Path, agent: AgentInfo) -> Trial:
        return Trial(task, self.backends[task.id], folder, agent, self.settings)


@dataclass(frozen=True)
class RunSetup(TrialSetup):
    """This also has the agent that drives the trials, and its model."""

    configured: ConfiguredAgent
    meter: Meter
    model: "Model | None"

    @property
    def agent(self) -> Agent:
        return self.configured.agent

    @property
    def agent_info(self) -> AgentInfo:
        return AgentInfo(
            self.agent.name, self.agent.version, self.model.settings.name if self.model else None
        )

    async def prepare(self) -> None:
        if self.configured.prepare:
            await self.configured.prepare()


@asynccontextmanager
async def set_up_trials(
    config: RunConfig, tasks: TaskSet, run: Path | None = None, secrets: Sequence[str] = ()
) -> AsyncIterator[TrialSetup]:
    """`run` is a stored run's folder, which no sandbox may see."""
    used = (name for task in tasks.tasks for name in task.host_variables)
    passed = passed_variables([*config.pass_env, *used]) | config.secret_variables()
    settings = TrialSettings(
        **{name: getattr(config, name) for name in settings_of(TrialConfig)},
        redactor=Redactor(secrets, passed),
    )
    folders = (config.tasks, config.results_dir, config.data_dir, run)
    choosing = choose_backends(
        config.env,
        # The nodes have the GPUs, and check for them.
        [*map(without_gpus, tasks.tasks)] if config.executor == "ray" else tasks.tasks,
        config.env_params,
        allow_host_access=config.allow_host_access,
        private=[Path(folder).expanduser() for folder in folders if folder],
    )
    async with choosing as (backends, explanation):
        try:
            yield TrialSetup(config, tasks, backends, explanation, settings)
        finally:
            await settings.controls.cancel()


@asynccontextmanager
async def set_up_run(
    config: RunConfig,
    tasks: TaskSet,
    meter: Meter | None = None,
    run: Path | None = None,
    earlier: "_EarlierModel" = None,
    inputs: AgentInputs | None = None,
) -> AsyncIterator[RunSetup]:
    """Runs that are given one `meter` share its cost limit."""
    harness = find_harness(config.harness)
    if harness.model == "required" and not config.model:
        raise UsageError(f"{harness.name} needs a model. Name one after it.")
    if harness.model == "none" and config.model:
        raise UsageError(f"{harness.name} uses no model. Remove {config.model!r}.")
    meter = meter or Meter(config.max_cost)
    async with AsyncExitStack() as stack:
        model, secrets = None, []
        if config.model:
            model = open_model(config, config.model, meter, harness.protocol, earlier)
            stack.push_async_callback(model.aclose)
            secrets = [key.get_secret_value() for key in [model.settings.api_key] if key]
        inputs = inputs or read_inputs(config, is_new=run is None)
        harness = harness.with_env(inputs.env) if harness.with_env else harness
        configured = harness.configure(config.harness_params, model)
        agent = configured.agent
        accepts = agent.accepts if isinstance(agent, TakesInputs) else None
        refuse_inputs(agent.name, accepts, tasks.tasks, inputs)
        secrets += [*configured.secrets, *inputs.secrets]
        trials = await stack.enter_async_context(set_up_trials(config, tasks, run, secrets))
        if model and (config.max_cost or config.max_trial_cost):
            for each in (model, *model.others):
                await require_price(each)
        given = {"agent_timeout": config.agent_timeout} if config.agent_timeout else {}
        settings = replace(trials.settings, inputs=inputs, **{**configured.trial_settings, **given})
        yield RunSetup(
            config, tasks, trials.backends, trials.explanation, settings, configured, meter, model
        )


def open_model(
    config: RunConfig,
    name: str,
    meter: Meter,
    agent_protocol: "ApiProtocol | None" = None,
    earlier: "_EarlierModel" = None,
) -> "Model":
    from terminalbench.models.client import Model
    from terminalbench.models.settings import ModelSettings, resolve_model

    if isinstance(earlier, ModelSettings):
        return Model(earlier, meter)
    url, key, protocol = config.model_base_url, config.model_api_key, config.model_api_protocol
    if earlier:  # Not whatever this shell's variables would now lead to.
        url = url or earlier["base_url"]
        protocol = earlier["protocol"] if earlier.get("other_protocols") == [] else protocol
    settings = resolve_model(
        name,
        protocol=protocol,
        agent_protocol=earlier["protocol"] if earlier else agent_protocol,
        base_url=url and expand_variable(url, "--model-base-url"),
        api_key=key and expand_variable(key, "--model-api-key"),
        params=config.model_params,
    )
    return Model(settings, meter)


async def require_price(model: "Model") -> None:
    if not (await model.endpoint()).prices.priced:
        example = """--model-params '{"prices": {"input": 1, "output": 5}}'"""
        raise UsageError(
            f"A cost limit needs a price, and none is known for {model.settings.name}. "
            f"Give it in dollars for a million tokens: {example}"
        )
