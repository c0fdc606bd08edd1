"""This loads the tasks that a config names, as its settings change them. All of it blocks."""

import glob
import logging
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from terminalbench.core.errors import UsageError
from terminalbench.runs.config import RunConfig
from terminalbench.runs.consent import Ask, NoConsent, agreed_variables, passed_variables
from terminalbench.runs.overrides import with_overrides
from terminalbench.tasks.datasets.resolve import find_tasks, resolve_tasks
from terminalbench.tasks.load import TaskSet
from terminalbench.tasks.selection import Selection

log = logging.getLogger(__name__)

_MAX_LISTED = 20


def task_query(config: RunConfig) -> dict[str, Any]:
    """The arguments that choose tasks, for the functions of `tasks.datasets`."""
    return {
        "selection": Selection(
            config.sample_ids, config.category, config.difficulty, config.exclude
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
    tasks = resolve_tasks(config.tasks, passed_variables(names), **query)
    solves = has_agent and config.harness == "oracle"
    if agreed := agreed_variables(tasks.tasks, ask, solves=solves):
        tasks = resolve_tasks(config.tasks, passed_variables((*names, *agreed)), **query)
    warnings = [*tasks.warnings, *(warning for task in tasks.tasks for warning in task.warnings)]
    for warning in warnings[:_MAX_LISTED]:
        log.warning("%s", warning)
    if len(warnings) > _MAX_LISTED:
        log.warning("%d more warnings about the tasks are not shown.", len(warnings) - _MAX_LISTED)
    return with_overrides(tasks, config)


def reload_tasks(
    config: RunConfig, ids: Collection[str], ask: Ask | None, *, has_agent: bool = True
) -> TaskSet:
    """Exactly these tasks of a stored run, whatever the dataset has gained since."""
    exact = Selection(tuple(map(glob.escape, ids)))
    try:
        return load_tasks(config, ask, has_agent=has_agent, selection=exact)
    except NoConsent:
        raise
    except UsageError as error:
        raise UsageError(
            f"{error}\nIf the run's tasks have moved, name them with --tasks."
        ) from None


def warn_of_added_tasks(config: RunConfig, ids: Collection[str]) -> None:
    # The user's selection may name a task that has gone since. That is reported elsewhere.
    with suppress(UsageError):
        found = find_tasks(config.tasks, **task_query(config)).candidates
        if added := [task.id for task in found if task.id not in ids]:
            log.warning(
                "These tasks were added after the run began, and are not part of it: %s%s. "
                "A new run would have them.",
                ", ".join(added[:_MAX_LISTED]),
                " and more" * (len(added) > _MAX_LISTED),
            )
