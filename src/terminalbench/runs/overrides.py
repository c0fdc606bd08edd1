"""This applies the settings that change a task: its image, limits, variables, mounts and hosts."""

import logging
import os
from dataclasses import replace
from pathlib import Path

from terminalbench.core.errors import UsageError, first_few
from terminalbench.runs.config import RECIPES, RunConfig
from terminalbench.runs.mounts import refuse_bad_mounts
from terminalbench.runs.variables import filled_in
from terminalbench.sandbox.images import checked_name
from terminalbench.sandbox.registry import adapted_tasks
from terminalbench.tasks.load import TaskSet
from terminalbench.tasks.overrides import Overrides
from terminalbench.tasks.task import Artifact, Environment, Resources, Step, Task

log = logging.getLogger(__name__)

_TASKS_NAMED = 3


def task_overrides(config: RunConfig) -> Overrides:
    """Gather the overrides that are applied while a task is loaded."""
    return Overrides(
        Resources(config.override_cpus, config.override_memory_mb, config.override_storage_mb),
        config.override_gpus,
        config.force_build,
        env=filled_in(config.sandbox_env, "--sandbox-env"),
        verifier_env=filled_in(config.verifier_env, "--verifier-env"),
        mounts={target: Path(os.path.realpath(path)) for target, path in config.mounts.items()},
    )


def with_overrides(tasks: TaskSet, config: RunConfig) -> TaskSet:
    choices = ("image", "recipe", "force_build")
    given = [f"--{name.replace('_', '-')}" for name in choices if getattr(config, name)]
    if len(given) > 1:
        raise UsageError(f"{given[0]} and {given[1]} both choose the image. Give one.")
    changed = list(tasks.tasks)
    if config.mounts:
        results = Path(config.results_dir).expanduser()
        refuse_bad_mounts(config.mounts, [*(task.path for task in changed), results])
    _warn_of_own_limits(changed, config)
    if config.image or config.recipe:
        changed = [_on_chosen_image(task, config) for task in changed]
    if config.extra_instructions or config.artifacts:
        changed = [_with_additions(task, config) for task in changed]
    if config.environment_build_timeout_multiplier:
        changed = [
            _given_longer(task, config.environment_build_timeout_multiplier) for task in changed
        ]
    for_phases = (
        config.allow_environment_host,
        config.allow_agent_host,
        config.allow_verifier_host,
    )
    if config.allow_host or any(for_phases):
        changed = [_opened(task, config) for task in changed]
    return replace(tasks, tasks=adapted_tasks(config.env, config.env_params, changed))


def _warn_of_own_limits(tasks: list[Task], config: RunConfig) -> None:
    """As in Harbor, a limit in a task's Compose file wins."""
    for name in ("cpus", "memory_mb"):
        wanted = getattr(config, f"override_{name}")
        own = [t.id for t in tasks if wanted and getattr(t.environment.resources, name) != wanted]
        if own:
            listed = first_few(own, _TASKS_NAMED)
            flag = f"--override-{name.replace('_', '-')}"
            log.warning("%s does not change the limit in the Compose file of %s.", flag, listed)


def _on_chosen_image(task: Task, config: RunConfig) -> Task:
    image = config.image or RECIPES[config.recipe or ""].format(task=task.id)
    checked_name(image, "--image" if config.image else "--recipe")

    def moved(environment: Environment) -> Environment:
        return replace(environment, image=image, platform=None)

    def with_verifier_moved(step: Step) -> Step:
        """A separate verifier that is not given its tests has them in its own image."""
        verifier = step.verifier
        if not (verifier.environment and verifier.files.entries):
            return step
        return replace(step, verifier=replace(verifier, environment=moved(verifier.environment)))

    steps = tuple(map(with_verifier_moved, task.steps))
    return replace(task, environment=moved(task.environment), steps=steps)


def _with_additions(task: Task, config: RunConfig) -> Task:
    more = [Artifact(**{**one, "exclude": tuple(one["exclude"])}) for one in config.artifacts]
    if not task.environment.compose and (
        service := next((a.service for a in more if a.service), None)
    ):
        raise UsageError(f"--artifact: names the service {service}, and {task.id} has no services.")
    steps = (
        replace(
            step,
            instruction="\n\n".join([step.instruction, *config.extra_instructions]),
            artifacts=tuple(dict.fromkeys([*step.artifacts, *more])),
        )
        for step in task.steps
    )
    return replace(task, steps=tuple(steps))


def _given_longer(task: Task, multiplier: float) -> Task:
    def scaled(environment: Environment) -> Environment:
        seconds = environment.start_timeout
        return replace(environment, start_timeout=seconds and seconds * multiplier)

    def with_verifier_scaled(step: Step) -> Step:
        apart = step.verifier.environment
        return replace(step, verifier=replace(step.verifier, environment=apart and scaled(apart)))

    steps = tuple(map(with_verifier_scaled, task.steps))
    return replace(task, environment=scaled(task.environment), steps=steps)


def _opened(task: Task, config: RunConfig) -> Task:
    """As in Harbor, the environment's hosts hold in each phase that has no policy of its own."""
    everywhere = config.allow_host
    baseline = task.environment.network.opening([*everywhere, *config.allow_environment_host])
    for_tests = [*everywhere, *config.allow_verifier_host]

    def opened(step: Step) -> Step:
        agent, verifier, apart = step.agent, step.verifier, step.verifier.environment
        if apart:
            agents = replace(task.environment, mounts={}, compose=apart.compose)
            usual = baseline if apart == agents else apart.network
            apart = replace(apart, network=usual.opening(for_tests))
        tests = (verifier.network or (apart.network if apart else baseline)).opening(for_tests)
        work = (agent.network or baseline).opening([*everywhere, *config.allow_agent_host])
        return replace(
            step,
            agent=replace(agent, network=work),
            verifier=replace(verifier, network=tests, environment=apart),
        )

    environment = replace(task.environment, network=baseline)
    return replace(task, environment=environment, steps=tuple(map(opened, task.steps)))
