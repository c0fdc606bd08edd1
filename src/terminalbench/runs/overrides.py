"""This applies the settings that change a task: its image, and the hosts that it may reach."""

from dataclasses import replace

from terminalbench.core.errors import UsageError
from terminalbench.runs.config import RECIPES, RunConfig
from terminalbench.sandbox.images import checked_name
from terminalbench.sandbox.registry import adapted_tasks
from terminalbench.tasks.load import TaskSet
from terminalbench.tasks.task import Environment, Step, Task


def with_overrides(tasks: TaskSet, config: RunConfig) -> TaskSet:
    if config.image and config.recipe:
        raise UsageError("--image and --recipe both choose the image. Give one.")
    changed = list(tasks.tasks)
    if config.image or config.recipe:
        changed = [_on_chosen_image(task, config) for task in changed]
    for_phases = (
        config.allow_environment_host,
        config.allow_agent_host,
        config.allow_verifier_host,
    )
    if config.allow_host or any(for_phases):
        changed = [_opened(task, config) for task in changed]
    return replace(tasks, tasks=adapted_tasks(config.env, config.env_params, changed))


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


def _opened(task: Task, config: RunConfig) -> Task:
    """As in Harbor, the environment's hosts hold in each phase that has no policy of its own."""
    everywhere = config.allow_host
    baseline = task.environment.network.opening([*everywhere, *config.allow_environment_host])
    for_tests = [*everywhere, *config.allow_verifier_host]

    def opened(step: Step) -> Step:
        agent, verifier, apart = step.agent, step.verifier, step.verifier.environment
        if apart:
            usual = baseline if apart == task.environment else apart.network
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
