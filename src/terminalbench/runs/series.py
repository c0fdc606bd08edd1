"""A series is the runs of one command: each agent and model on each source of tasks."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import cycle, product
from pathlib import Path

from terminalbench.agents.registry import find_harness
from terminalbench.core.errors import UsageError, suggest
from terminalbench.core.settings import settings_of
from terminalbench.reports.reading import MAX_REPORTS
from terminalbench.runs.config import RunConfig, make_config, merge
from terminalbench.runs.config_files import ConfigFiles
from terminalbench.runs.experiment import Experiment, Settings, Source, Subject
from terminalbench.runs.experiment_file import ListEntry
from terminalbench.runs.loading import Ask, load_tasks, reload_tasks, warn_of_added_tasks
from terminalbench.runs.model_keys import refuse_stray_keys
from terminalbench.runs.plan import Plan, folder_label
from terminalbench.runs.store import read_plan
from terminalbench.tasks.load import TaskSet

_OF_THE_TASKS = [
    name for name, one in settings_of(RunConfig).items() if one.group in ("tasks", "sandbox")
]


@dataclass(frozen=True)
class PlannedRun:
    """This is one run of a series, with its tasks loaded."""

    config: RunConfig
    tasks: TaskSet
    name: str | None = None
    """The id that was chosen for the whole series."""


def choose_experiment(
    files: ConfigFiles, tasks: str | None, harness: str | None, model: str | None
) -> Experiment:
    """Combine the config files with what the command line names, which wins over them."""
    job = files.job or Experiment()
    datasets = _entries(files.named("datasets"), tasks, lambda given: [given])
    sources = [Source(one.name, one.settings) for one in datasets] or job.sources
    if not sources:
        raise UsageError(
            "No tasks were named. Give TASKS, such as demo, or a --config file that has them."
        )
    agents = _entries(files.named("agents"), harness, _harnesses)
    models = _entries(files.named("models"), model or None, lambda given: _listed(given, "MODEL"))
    if models and not agents:
        raise UsageError(
            f"--config: names the model {models[0].name}, but no harness. Add `harness`."
        )
    if harness and not model and all(find_harness(one.name).model == "none" for one in agents):
        models = []  # The file's are for the harness that it names.
    if not model:
        _refuse_unknown_models(agents, models)
    subjects = [*_pair_subjects(agents, models)] if agents else job.subjects or [Subject("oracle")]
    if not subjects:
        raise UsageError(f"--config: none of its agents runs with {model}. Name another model.")
    if len(sources) * len(subjects) > MAX_REPORTS:
        raise UsageError(
            f"That is {len(sources) * len(subjects)} runs, and at most {MAX_REPORTS} can be "
            "compared. Name fewer agents, models or datasets."
        )
    return Experiment(sources, subjects, job.settings)


def configure_series(
    experiment: Experiment, files: ConfigFiles, flags: Sequence[Settings]
) -> list[tuple[Source, RunConfig]]:
    for each in experiment.subjects:  # A mistyped name is told before any download.
        find_harness(each.harness)
    configured = []
    for source, each in product(experiment.sources, experiment.subjects):
        shared = merge([experiment.settings, files.defaults(source.tasks, each.harness)])
        later = [files.settings(source.tasks, each.harness), *flags]
        if any(layer.get("env", shared.get("env")) != shared.get("env") for layer in later):
            shared.pop("env_params", None)  # They belong to the back end that was replaced.
        layers = [shared, source.settings, each.settings, *later]
        configured.append((source, make_config(source.tasks, each.harness, each.model, layers)))
    refuse_stray_keys(zip(cycle(experiment.subjects), (config for _, config in configured)))
    return configured


def load_series(
    configured: Sequence[tuple[Source, RunConfig]], ask: Ask | None, *, goes_on: bool = False
) -> list[PlannedRun]:
    """Runs that choose and change their tasks alike share one `TaskSet`."""
    loaded: dict[str, TaskSet] = {}
    series = []
    for source, config in configured:
        if (key := _tasks_key(config)) not in loaded:
            loaded[key] = load_tasks(config, ask, is_dataset=source.is_dataset)
        series.append(PlannedRun(config, loaded[key], config.run_id))
    return _told_apart(series, goes_on)


def reload_series(stored: Sequence[tuple[Plan, RunConfig]], ask: Ask | None) -> list[PlannedRun]:
    loaded: dict[str, TaskSet] = {}
    series = []
    for plan, config in stored:
        if (key := _tasks_key(config) + repr([task.id for task in plan.tasks])) not in loaded:
            loaded[key] = reload_tasks(plan, config, ask, has_agent=True)
            warn_of_added_tasks(plan, config)
        series.append(PlannedRun(config, loaded[key]))
    return series


def subject(config: RunConfig) -> str:
    return " ".join(filter(None, (config.harness, config.model)))


def _tasks_key(config: RunConfig) -> str:
    return repr([config.tasks, *(getattr(config, name) for name in _OF_THE_TASKS)])


def _entries(
    in_files: str | list[ListEntry], given: str | None, split: Callable[[str], list[str]]
) -> list[ListEntry]:
    """A name on the command line keeps the settings that the files' list has for it."""
    if isinstance(in_files, str):
        return [*map(ListEntry, split(in_files if given is None else given))]
    if given is None:
        return in_files
    return [
        entry
        for name in split(given)
        for entry in [one for one in in_files if one.name == name] or [ListEntry(name)]
    ]


def _refuse_unknown_models(agents: Sequence[ListEntry], models: Sequence[ListEntry]) -> None:
    known = [model.name for model in models]
    for agent in agents:
        if unknown := [name for name in agent.models or () if name not in known]:
            name = unknown[0]
            hint = suggest(name, known) or " Add it there."
            raise UsageError(f"--config: {agent.name} has {name}, which `models` lacks.{hint}")


def _pair_subjects(agents: Sequence[ListEntry], models: Sequence[ListEntry]) -> Iterator[Subject]:
    """Each agent with each of its models. Among several, one that uses no model runs once."""
    modelless = [agent for agent in agents if find_harness(agent.name).model == "none"]
    for agent in agents:
        if not models or agent.models == () or (agent in modelless and modelless != agents):
            yield Subject(agent.name, None, agent.settings)
            continue
        for model in models:
            if agent.models is None or model.name in agent.models:
                yield Subject(agent.name, model.name, merge([agent.settings, model.settings]))


def _harnesses(given: str) -> list[str]:
    return [given] if os.path.isfile(given.partition(":")[0]) else _listed(given, "HARNESS")


def _told_apart(series: Sequence[PlannedRun], goes_on: bool) -> list[PlannedRun]:
    """Runs of one model share a folder, so a chosen id gains the harness's name, then a number."""
    subjects = {(run.config.harness, run.config.model) for run in series}
    sharing = Counter(model for _, model in subjects)
    taken: Counter[tuple[str, ...]] = Counter()
    adjusted = []
    for run in series:
        config, harness = run.config, find_harness(run.config.harness)
        if run_id := config.run_id:
            parent = [*map(folder_label, (run.tasks.name, config.model or harness.name))]
            ids = [run_id, f"{run_id}-{folder_label(harness.name)}"]
            run_id = ids[bool(config.model and sharing[config.model] > 1)]
            if goes_on:  # An agent that was added since must not rename another's run.
                folder = Path(config.results_dir, *parent).expanduser()
                run_id = next((one for one in ids if _is_of(folder / one, harness.name)), run_id)
            place = (*parent, run_id)
            taken[place] += 1
            if taken[place] > 1:
                run_id += f"-{taken[place]}"
            config = replace(config, run_id=run_id)
        if harness.model == "none" and any(sharing):  # The parameters are for the others.
            config = replace(config, harness_params={})
        adjusted.append(replace(run, config=config))
    return adjusted


def _is_of(run: Path, agent: str) -> bool:
    with suppress(UsageError):
        return bool(read_plan(run).agent["name"] == agent)
    return False


def _listed(given: str, what: str) -> list[str]:
    names = [name.strip() for name in given.split(",")]
    if not all(names) or len(set(names)) < len(names):
        raise UsageError(f"{what} {given!r}: has an empty or repeated name. Give each once.")
    return names
