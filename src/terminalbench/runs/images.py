"""The options that put tasks on other images than their own."""

import re
from dataclasses import replace

from terminalbench.core.errors import UsageError
from terminalbench.runs.options import RECIPES, Options
from terminalbench.sandbox.image_names import full_name
from terminalbench.sandbox.requirements import environments, with_environments
from terminalbench.tasks.load import TaskSet
from terminalbench.tasks.task import Build, Environment, Task

_DIGEST_LENGTH = 12
_LONGEST_ID = 80


def on_chosen_images(tasks: TaskSet, options: Options) -> TaskSet:
    if options.image and options.recipe:
        raise UsageError("--image and --recipe both choose the image. Give one.")
    if options.push_to and options.env != "prime":
        raise UsageError("--push-to is for --env prime. Add that, or leave it out.")
    if options.image or options.recipe:
        tasks = replace(tasks, tasks=tuple(_on_chosen_image(task, options) for task in tasks.tasks))
    if options.push_to:
        tasks = replace(tasks, tasks=tuple(_pushed(task, options.push_to) for task in tasks.tasks))
    return tasks


def _on_chosen_image(task: Task, options: Options) -> Task:
    image = options.image or RECIPES[options.recipe or ""].format(task=task.id)
    _check(image, "--image" if options.image else "--recipe")
    return replace(task, environment=replace(task.environment, image=image, platform=None))


def _pushed(task: Task, target: str) -> Task:
    """`target` is a repository, or a whole name with `{task}` in it."""
    label = re.sub(r"(?a)[^\w.-]|^[.-]", "_", task.id)[:_LONGEST_ID]

    def named(environment: Environment, template: str) -> Environment:
        if not isinstance(build := environment.image, Build):
            return environment
        digest = full_name(build).rpartition(":")[2][:_DIGEST_LENGTH]
        name = template.replace("{task}", label).replace("{digest}", digest)
        _check(name, "--push-to")
        return replace(environment, image=replace(build, published_as=name))

    own = target if "{task}" in target else f"{target}:{{task}}-{{digest}}"
    main, *separate = environments(task)
    return with_environments(
        task, [named(main, own), *(named(each, f"{own}-{{digest}}") for each in separate)]
    )


def _check(image: str, flag: str) -> None:
    try:
        full_name(image)
    except ValueError as error:
        raise UsageError(f"{flag}: {error}") from None
