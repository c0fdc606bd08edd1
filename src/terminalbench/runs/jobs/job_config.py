"""This describes a stored run's settings in the words of Harbor's job and trial configs."""

import glob
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from terminalbench.core.json_type import Json
from terminalbench.core.settings import Effect
from terminalbench.runs.config import SETTINGS, RunConfig
from terminalbench.runs.jobs.agents import AGENT_TIMEOUTS
from terminalbench.runs.jobs.job_file import OUR_ENVIRONMENT, RESOURCES, TIMEOUTS, VERIFIER_TIMEOUTS
from terminalbench.runs.plan import Plan


def job_config(plans: Sequence[Plan], first: Json, folder: Path) -> Json:
    """What a job has only once comes from `first`, the config of its first trial."""
    return {
        "job_name": folder.name,
        "jobs_dir": str(folder.parent),
        "n_attempts": plans[0].k,
        **{key: first[key] for key in (*TIMEOUTS, "environment", "verifier") if key in first},
        "agents": _distinct(map(_agent, plans)),
        "datasets": _distinct(map(_dataset, plans)),
    }


def trial_config(plan: Plan, task: str, backend: str | None) -> Json:
    """`backend` is the one that ran the trial, if any did."""
    config = plan.config
    return {
        "task": {"path": task, "source": plan.dataset["name"].partition("@")[0] or None},
        **_changed(config, TIMEOUTS),
        "agent": _agent(plan),
        "environment": _backend(backend or config.env) | _changed(config, RESOURCES),
        "verifier": _changed(config, VERIFIER_TIMEOUTS),
    }


def _agent(plan: Plan) -> Json:
    config = plan.config
    kwargs = {**config.harness_params} | (
        {"model_params": config.model_params} if config.model_params else {}
    )
    named = {"name": plan.agent["name"], "model_name": config.model, "kwargs": kwargs}
    return named | _changed(config, AGENT_TIMEOUTS)


def _dataset(plan: Plan) -> Json:
    config, dataset = plan.config, plan.dataset
    name, _, version = dataset["name"].partition("@")
    if os.path.isabs(config.tasks):
        source: Json = {"path": config.tasks}
    else:
        source = {
            "name": name,
            "ref" if "/" in name else "version": dataset["commit"] or version or None,
        }
    ids = [glob.escape(task.id) for task in plan.tasks]
    return source | ({"task_names": ids} if config.changed(Effect.SELECTION) else {})


def _backend(env: str) -> Json:
    name = "docker" if env == "harbor" else env.removeprefix("harbor:")
    if name == "docker" or (name != env and ":" not in name):
        return {"type": name}
    if name != env:
        return {"import_path": name}
    return {"import_path": OUR_ENVIRONMENT, "kwargs": {"backend": env}}


def _changed(config: RunConfig, names: Mapping[str, str]) -> Json:
    values = {key: getattr(config, name) for key, name in names.items()}
    return {key: value for key, value in values.items() if value != SETTINGS[names[key]].default}


def _distinct(items: Iterable[Json]) -> list[Json]:
    return list({repr(item): item for item in items}.values())
