"""What a run is to do: stored before its first trial, and checked before it is resumed."""

import hashlib
import os
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from terminalbench import __version__
from terminalbench.core.errors import UsageError
from terminalbench.runs.options import SETTABLE, Options
from terminalbench.sandbox.image_names import full_name
from terminalbench.tasks.load import TaskSet
from terminalbench.tasks.task import Task
from terminalbench.trial.log import now

_UNSAFE = re.compile(r'[\x00-\x1f\x7f/\\:*?"<>|]|^\.|[. ]$')
_LONGEST_NAME = 120


@dataclass(frozen=True)
class PlannedTask:
    id: str
    digest: str
    setup_digest: str
    """Of what the agent meets: the instructions and the environment, but not the tests."""
    category: str | None
    difficulty: str | None


@dataclass(frozen=True)
class Plan:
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
    tasks: tuple[PlannedTask, ...]

    @property
    def k(self) -> int:
        return int(self.options["k"])


def make_plan(
    options: Options, tasks: TaskSet, agent: dict[str, Any], model: dict[str, Any] | None
) -> Plan:
    dataset = {name: getattr(tasks, name) for name in ("name", "origin", "commit", "single_spec")}
    planned = tuple(map(plan_task, tasks.tasks))
    # Also those that were agreed to at a terminal.
    passed = {*options.pass_env, *(name for task in tasks.tasks for name in task.host_variables)}
    options = replace(options, pass_env=tuple(sorted(passed)))
    return Plan(now(), __version__, dataset, agent, model, stored_options(options), planned)


def plan_task(task: Task) -> PlannedTask:
    environment = task.environment
    setup = [
        environment.image if isinstance(environment.image, str) else full_name(environment.image),
        [(path, tree.digest) for path, tree in sorted(environment.files.items())],
        [(step.instruction, step.files.digest) for step in task.steps],
    ]
    digest = hashlib.sha256(repr(setup).encode(errors="replace")).hexdigest()
    return PlannedTask(task.id, task.digest, digest, task.category, task.difficulty)


def stored_options(options: Options) -> dict[str, Any]:
    """With no key or login, and with paths that hold from any working directory."""
    stored = asdict(options)
    if not re.fullmatch(r"\$\{\w+\}", options.model_api_key or ""):
        stored["model_api_key"] = None
    for name in ("tasks", "registry_url", "repo_url", "model_base_url", "data_dir"):
        if value := stored[name]:
            is_path = os.path.exists(os.path.expanduser(value))
            stored[name] = (
                _absolute(value) if is_path else re.sub(r"(https?://)[^/]*@", r"\1", value)
            )
    source, colon, attribute = stored["harness"].partition(":")
    if "." in source and os.path.isfile(os.path.expanduser(source)):
        stored["harness"] = _absolute(source) + colon + attribute
    if template := stored["harness_params"].get("prompt_template"):
        stored["harness_params"]["prompt_template"] = _absolute(str(template))
    return stored


def resumed_options(plan: Plan, changes: dict[str, Any]) -> Options:
    """Exactly the planned tasks, whatever the dataset has gained since."""
    known = {*SETTABLE, "tasks", "harness", "model"}
    options = Options(**{name: value for name, value in plan.options.items() if name in known})
    ids = tuple(re.sub(r"([*?[])", r"[\1]", task.id) for task in plan.tasks)
    return replace(options, sample_ids=ids, exclude=(), category=(), difficulty=(), **changes)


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
                    f"Undo the changes, or apply corrected tests with `tbench regrade {run}`.",
                ]
            )
        )


def file_name(name: str) -> str:
    """`name` itself wherever a file can have it; otherwise a safe one that no other name gets."""
    encoded = name.encode(errors="surrogateescape")
    safe = _UNSAFE.sub("_", encoded[:_LONGEST_NAME].decode(errors="ignore"))
    return name if safe == name else f"{safe}-{hashlib.sha256(encoded).hexdigest()[:8]}"


def folder_label(name: str) -> str:
    """For a dataset or a model, where a name such as `org/model` should stay easy to type."""
    return file_name(re.sub(r"[/:\\]+", "_", name))


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))
