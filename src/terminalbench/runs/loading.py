"""This loads the tasks that a config names, with only the variables that the user passes."""

import glob
import logging
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from terminalbench.core.errors import UsageError, first_few
from terminalbench.core.variables import pass_env_flags
from terminalbench.runs.config import RunConfig
from terminalbench.runs.overrides import task_overrides, with_overrides
from terminalbench.runs.plan import Plan
from terminalbench.runs.shards import take_shard
from terminalbench.tasks.datasets.resolve import find_tasks, pinned_source, resolve_tasks
from terminalbench.tasks.load import TaskSet
from terminalbench.tasks.selection import Selection
from terminalbench.tasks.task import Task

log = logging.getLogger(__name__)

Ask = Callable[[str], bool]
"""Puts a question to the user."""

_TASKS_NAMED = 3
_MAX_LISTED = 20


def task_query(config: RunConfig) -> dict[str, Any]:
    """The arguments that choose tasks, for the functions of `tasks.datasets`."""
    return {
        "selection": Selection(
            config.sample_ids, config.category, config.difficulty, config.exclude, config.n_tasks
        ),
        "data_dir": Path(config.data_dir) if config.data_dir else None,
        "registry_url": config.registry_url,
        "repo_url": config.repo_url,
        "progress": log.info,
    }


def load_tasks(
    config: RunConfig, ask: Ask | None = None, *, has_agent: bool = True, **more: Any
) -> TaskSet:
    """`ask` is for a user at a terminal. `more` are further arguments of `find_tasks`."""
    query, names = task_query(config) | more, config.pass_env
    query["overrides"] = task_overrides(config)
    tasks = resolve_tasks(config.tasks, passed_variables(names), **query)
    solves = has_agent and config.harness == "oracle"
    if agreed := agreed_variables(tasks.tasks, ask, solves=solves):
        source = pinned_source(tasks) or config.tasks  # A tag may have moved since we asked.
        again = resolve_tasks(source, passed_variables((*names, *agreed)), **query)
        tasks = replace(tasks, tasks=again.tasks)
    tasks = take_shard(tasks, config.shard) if config.shard else tasks
    warnings = [*tasks.warnings, *(warning for task in tasks.tasks for warning in task.warnings)]
    for warning in warnings[:_MAX_LISTED]:
        log.warning("%s", warning)
    if len(warnings) > _MAX_LISTED:
        log.warning("%d more warnings about the tasks are not shown.", len(warnings) - _MAX_LISTED)
    return with_overrides(tasks, config)


def reload_tasks(
    plan: Plan, config: RunConfig, ask: Ask | None, *, has_agent: bool, only: str | None = None
) -> TaskSet:
    """Exactly the tasks of a stored run, or `only` one, whatever the dataset has gained since."""
    ids = [only] if only else [task.id for task in plan.tasks]
    exact = {"selection": Selection(tuple(map(glob.escape, ids)))} | _source(plan, config)
    try:
        return load_tasks(replace(config, shard=None), ask, has_agent=has_agent, **exact)
    except NoConsent:
        raise
    except UsageError as error:
        raise UsageError(
            f"{error}\nIf the run's tasks have moved, name them with --tasks."
        ) from None


def warn_of_added_tasks(plan: Plan, config: RunConfig) -> None:
    planned = plan.shard_of or {task.id for task in plan.tasks}
    with suppress(UsageError):  # A task that was edited may no longer fit the selection.
        found = find_tasks(config.tasks, **task_query(config), **_source(plan, config)).candidates
        if added := [task.id for task in found if task.id not in planned]:
            listed = first_few(added, _MAX_LISTED)
            log.warning("These tasks came after the run began, and are not part of it: %s.", listed)


def _source(plan: Plan, config: RunConfig) -> dict[str, Any]:
    """A plan stores every path whole, so anything else there names a dataset."""
    return {"is_dataset": config.tasks == plan.options["tasks"] and not os.path.isabs(config.tasks)}


class NoConsent(UsageError):
    """Tasks need variables that the user has not passed."""


def passed_variables(names: Iterable[str]) -> dict[str, str]:
    return {name: os.environ[name] for name in names if name in os.environ}


def agreed_variables(tasks: Sequence[Task], ask: Ask | None, *, solves: bool) -> tuple[str, ...]:
    """The further variables that the user now agrees to pass. `solves` is for the oracle.

    Raises `NoConsent` if a task would lack one that this machine has.
    """
    wanted: dict[str, list[str]] = defaultdict(list)
    needed: dict[str, list[str]] = defaultdict(list)
    for task in tasks:
        for name, lack in task.unpassed_variables.items():
            if solves or lack != "solution":
                wanted[name].append(task.id)
                if lack != "default":
                    needed[name].append(task.id)
    withheld = {name: users for name, users in wanted.items() if name in os.environ}
    opening = (
        "Tasks ask for variables of this machine, which their scripts and the agent could read"
    )
    if withheld and ask and ask(f"{opening}:\n{_listing(withheld)}\nPass them?"):
        return tuple(withheld)
    if refused := {name: users for name, users in needed.items() if name in withheld}:
        raise NoConsent(
            f"{opening}:\n{_listing(refused)}\nNothing was run. If you trust the tasks, add "
            f"{pass_env_flags(sorted(refused))}. Otherwise leave them out with --exclude."
        )
    if defaulted := [name for name in wanted if name not in needed]:
        names = ", ".join(defaulted)
        log.warning(
            "Tasks take their own defaults for %s. To pass yours: %s",
            names,
            pass_env_flags(sorted(defaulted)),
        )
    return ()


def _listing(users: Mapping[str, Sequence[str]]) -> str:
    return "\n".join(f"  {name}: {first_few(users[name], _TASKS_NAMED)}" for name in sorted(users))
