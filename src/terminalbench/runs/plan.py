"""A plan says what a run is to do. It is stored before the first trial, and checked on resume."""

import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from terminalbench import __version__
from terminalbench.core.errors import UsageError
from terminalbench.core.paths import absolute_path
from terminalbench.core.redaction import Redactor
from terminalbench.core.variables import referenced_variable
from terminalbench.runs.config import NO_KEY, SETTINGS, RunConfig, make_config
from terminalbench.runs.task_digests import agent_digest, tests_digest
from terminalbench.sandbox.image_names import full_name
from terminalbench.tasks.datasets.resolve import pinned_source
from terminalbench.tasks.load import TaskSet
from terminalbench.tasks.task import Task
from terminalbench.trial.log import now

_UNSAFE = re.compile(r'[\x00-\x1f\x7f/\\:*?"<>|]|^\.|[. ]$')
_LONGEST_NAME = 120


@dataclass(frozen=True)
class PlannedTask:
    """This names one task of a run, in the version that was run."""

    id: str
    digest: str
    setup_digest: str
    """Of what the agent meets: the instructions and the environment, but not the tests."""
    category: str | None
    difficulty: str | None
    agent_digest: str | None = None
    """Of all that the agent is given, limits and variables too. 0.1.0 has no such two digests."""
    tests_digest: str | None = None


@dataclass(frozen=True)
class Plan:
    """This is the content of `run.json`."""

    created: str
    version: str
    """Of terminalbench."""
    dataset: dict[str, Any]
    """`name`, `origin`, `commit` and `single_spec`."""
    agent: dict[str, Any]
    """`name`, `version` and `prompt_digest`."""
    model: dict[str, Any] | None
    """`name`, `protocol`, `base_url` and `params`."""
    options: dict[str, Any]
    """The config, as it is stored."""
    tasks: tuple[PlannedTask, ...]
    retry: dict[str, Any] | None = None
    """The `run`, `task`, `attempt` and `turn` that it goes on from. Such a run is no score."""
    uid: str | None = None
    """It tells the run from every other, wherever it is moved. 0.1.0 gave none."""
    shard_of: dict[str, str] | None = None
    """If it is a shard: the digest of every task that was shared out, by its id."""
    series: str | None = None
    """The file that lists the runs with which it shares a budget, from its own folder."""

    @property
    def k(self) -> int:
        return int(self.options["k"])

    @property
    def is_fixed_script(self) -> bool:
        """Whether its agent does the same in every attempt, and so gains nothing by a second."""
        return self.options["harness"].removeprefix("harbor:") in ("oracle", "nop")

    @property
    def config(self) -> RunConfig:
        return self.config_with({})

    def config_with(self, changes: Mapping[str, Any], tasks: str | None = None) -> RunConfig:
        stored = self.options
        settings = {name: value for name, value in stored.items() if name in SETTINGS}
        subject = (stored["harness"], stored["model"])
        return make_config(tasks or stored["tasks"], *subject, [settings, changes])


def make_plan(
    config: RunConfig,
    tasks: TaskSet,
    agent: dict[str, Any],
    model: dict[str, Any] | None,
    redactor: Redactor,
) -> Plan:
    planned = tuple(_with_digests(task, config, redactor) for task in tasks.tasks)
    # Also those that were agreed to at a terminal.
    passed = {*config.pass_env, *(name for task in tasks.tasks for name in task.host_variables)}
    config = replace(config, pass_env=tuple(sorted(passed)))
    options = stored_config(config, tasks)
    plan = Plan(now(), __version__, _dataset(tasks), agent, model, options, planned)
    return replace(plan, uid=new_uid(), shard_of=tasks.shard_of)


def new_uid() -> str:
    return os.urandom(16).hex()


def regraded_plan(plan: Plan, config: RunConfig, tasks: TaskSet, redactor: Redactor) -> Plan:
    """Return the plan with the corrected tasks in it.

    A fetched dataset's version is named only while the tasks are that version's.
    """
    by_id = {task.id: _with_digests(task, config, redactor) for task in tasks.tasks}
    # What the agent was given stays what it was.
    planned = tuple(replace(by_id[t.id], agent_digest=t.agent_digest) for t in plan.tasks)
    is_changed = any(task.digest != by_id[task.id].digest for task in plan.tasks)
    if is_changed and tasks.commit != plan.dataset["commit"]:
        source = {"tasks": stored_config(config, tasks)["tasks"]}
        plan = replace(plan, dataset=_dataset(tasks), options=plan.options | source)
    return replace(plan, tasks=planned)


def _dataset(tasks: TaskSet) -> dict[str, Any]:
    return {name: getattr(tasks, name) for name in ("name", "origin", "commit", "single_spec")}


def plan_task(task: Task) -> PlannedTask:
    environment = task.environment
    setup = [
        environment.image if isinstance(environment.image, str) else full_name(environment.image),
        [(path, tree.digest) for path, tree in sorted(environment.files.items())],
        [(step.instruction, step.files.digest) for step in task.steps],
    ]
    digest = hashlib.sha256(repr(setup).encode(errors="replace")).hexdigest()
    return PlannedTask(task.id, task.digest, digest, task.category, task.difficulty)


def _with_digests(task: Task, config: RunConfig, redactor: Redactor) -> PlannedTask:
    is_reference = config.harness.removeprefix("harbor:") == "oracle"
    return replace(
        plan_task(task),
        agent_digest=agent_digest(task, redactor, is_reference=is_reference),
        tests_digest=tests_digest(task, redactor),
    )


def stored_config(config: RunConfig, tasks: TaskSet) -> dict[str, Any]:
    """Return the config with no key or login, and with paths and names that always hold."""
    stored = asdict(config)
    key = config.model_api_key or ""
    if key != NO_KEY and not referenced_variable(key):
        stored["model_api_key"] = None
    # A folder may merely have the name of the dataset that was run.
    place = os.path.realpath(os.path.expanduser(config.tasks))
    is_local = any(task.path.resolve().is_relative_to(place) for task in tasks.tasks[:1])
    is_local |= "/" in config.tasks or os.path.isfile(place) or config.tasks.startswith((".", "~"))
    for name in ("tasks", "registry_url", "repo_url", "model_base_url", "data_dir"):
        if value := stored[name]:
            is_path = os.path.exists(os.path.expanduser(value)) and (name != "tasks" or is_local)
            stored[name] = (
                absolute_path(value) if is_path else re.sub(r"(https?://)[^/]*@", r"\1", value)
            )
    stored["tasks"] = pinned_source(tasks) or stored["tasks"]
    source, colon, attribute = stored["harness"].partition(":")
    if "." in source and os.path.isfile(os.path.expanduser(source)):
        stored["harness"] = absolute_path(source) + colon + attribute
    if template := stored["harness_params"].get("prompt_template"):
        stored["harness_params"]["prompt_template"] = absolute_path(str(template))
    return stored


def refuse_changed_tasks(plan: Plan, tasks: Sequence[Task], run: object) -> None:
    planned = {task.id: task for task in plan.tasks}
    changed = []
    for task in tasks:
        if task.digest != planned[task.id].digest:
            same_setup = plan_task(task).setup_digest == planned[task.id].setup_digest
            what = "tests, solution or settings" if same_setup else "instruction or environment"
            changed.append(f"  {task.id}: its {what}")
    if changed:
        raise UsageError(
            "\n".join(
                [
                    "These tasks have changed since the run began, so their scores would not mix:",
                    *changed,
                    f"Undo the changes, apply corrected tests with `tbench regrade {run}`, or "
                    "give this run to a new one with --from.",
                ]
            )
        )


def file_name(name: str) -> str:
    """`name` itself wherever a file can have it; otherwise a safe one that no other name gets."""
    encoded = name.encode(errors="surrogateescape")
    safe = _UNSAFE.sub("_", encoded[:_LONGEST_NAME].decode(errors="ignore"))
    return name if safe == name else f"{safe}-{hashlib.sha256(encoded).hexdigest()[:8]}"


def folder_label(name: str) -> str:
    """Name a folder after a dataset or a model, so that `org/model` stays easy to type."""
    return file_name(re.sub(r"[/:\\]+", "_", name))
