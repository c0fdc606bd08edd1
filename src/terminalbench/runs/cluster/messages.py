"""The driver of a run and its workers exchange these messages."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from terminalbench.agents.registry import DEFINITION_SUFFIXES
from terminalbench.core.redaction import Redactor
from terminalbench.core.variables import referenced_variable
from terminalbench.models.settings import ModelSettings
from terminalbench.runs.config import RunConfig
from terminalbench.runs.loading import passed_variables
from terminalbench.runs.setup import RunSetup
from terminalbench.tasks.documents import read_document
from terminalbench.tasks.tree import Tree
from terminalbench.trial.agent_inputs import AgentInputs
from terminalbench.trial.record import TrialRecord
from terminalbench.trial.trial import CAST, EVENTS

LIVE_FILES = (EVENTS, CAST)
"""These only grow, and the viewer reads them while the trial runs."""


@dataclass(frozen=True)
class WorkerSetup:
    """This is all that a worker needs to set the run's agent up."""

    config: RunConfig
    files: Mapping[str, bytes]
    """The agent's own, by their paths on the driver."""
    redactor: Redactor
    prompt_digest: str | None
    model: ModelSettings | None
    """As the driver's variables decided it."""
    inputs: AgentInputs
    variables: Mapping[str, str]
    """The driver's, which the agent's parameters or definition name."""
    cost_limit: float | None

    @classmethod
    def of(cls, setup: RunSetup) -> "WorkerSetup":
        config = replace(setup.config, executor="local")
        config = replace(config, mcp_config=(), skills=(), agent_env={})  # They go as `inputs`.
        named = (config.harness.partition(":")[0], config.harness_params.get("prompt_template"))
        paths = {str(name): Path(name).expanduser() for name in named if name and "." in str(name)}
        files = {name: path.read_bytes() for name, path in paths.items() if path.is_file()}
        model = setup.model.settings if setup.model else None
        settings, digest = setup.settings, setup.configured.prompt_digest
        variables = passed_variables(_named_variables(config))
        return cls(
            config,
            files,
            settings.redactor,
            digest,
            model,
            settings.inputs,
            variables,
            setup.meter.limit,
        )

    def unpacked(self, folder: Path) -> RunConfig:
        """The options, with copies of those files."""
        config = self.config
        for number, (name, content) in enumerate(self.files.items()):
            copy = folder / str(number) / Path(name).name
            copy.parent.mkdir(exist_ok=True)
            copy.write_bytes(content)
            if config.harness.partition(":")[0] == name:
                config = replace(config, harness=str(copy) + config.harness.removeprefix(name))
            else:
                params = {**config.harness_params, "prompt_template": str(copy)}
                config = replace(config, harness_params=params)
        return config


@dataclass(frozen=True)
class TrialResponse:
    """This tells the driver how a trial ended."""

    record: TrialRecord | None
    """Without the trajectory and the tests' output. None if the trial was cancelled."""
    files: Tree | None
    """None if the worker wrote them in the try's own folder."""
    spent: float
    """By all of the worker's trials so far."""


@dataclass(frozen=True)
class WorkerReport:
    """This is what has happened in a worker since the driver last asked."""

    spent: float
    under_way: float
    """What the replies that are still streaming have cost."""
    appended: list[tuple[Path, bytes]]
    """To `LIVE_FILES`, by their paths on the driver."""


def draft_of(folder: Path, name: str) -> Path:
    """A worker writes a try's result under this name. Only the driver gives it its own."""
    return folder / f".{name}.draft"


def _named_variables(config: RunConfig) -> Iterator[str]:
    def references(value: object) -> Iterator[str]:
        if isinstance(value, Mapping | list | tuple):
            for item in value.values() if isinstance(value, Mapping) else value:
                yield from references(item)
        elif name := referenced_variable(str(value)):
            yield name

    definition = Path(config.harness).expanduser()
    if definition.suffix in DEFINITION_SUFFIXES and definition.is_file():
        yield from references(read_document(definition))
    yield from references(config.harness_params)
    if isinstance(named := config.harness_params.get("host_env"), list | tuple):  # Harbor's agents.
        yield from map(str, named)
