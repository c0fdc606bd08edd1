"""Back ends ask these questions of a task, to decide whether they can run it."""

import platform
from collections.abc import Iterable
from dataclasses import replace

from terminalbench.sandbox.protocol import Unsupported
from terminalbench.tasks.task import Environment, Feature, Task

_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}

ANY_GPU_FIX = "--override-gpus N takes GPUs of any type"


def environments(task: Task) -> list[Environment]:
    separate = (step.verifier.environment for step in task.steps)
    return [task.environment, *filter(None, separate)]


def with_environments(task: Task, others: Iterable[Environment]) -> Task:
    """`others` take the places of `environments(task)`, in that order."""
    main, *separate = others
    steps = tuple(
        replace(step, verifier=replace(step.verifier, environment=separate.pop(0)))
        if step.verifier.environment
        else step
        for step in task.steps
    )
    return replace(task, environment=main, steps=steps)


def containers(task: Task) -> list[Environment]:
    """Its environments, and those of their Compose services."""
    projects = (one.compose for one in environments(task) if one.compose)
    return [*environments(task), *(s.environment for one in projects for s in one.services)]


def most_gpus(task: Task) -> int:
    return max(environment.gpus for environment in environments(task))


def needs_gpus(task: Task) -> bool:
    """Its Compose file may ask for them too."""
    return any(need.feature is Feature.GPU for need in task.requirements)


def gpu_types(task: Task, reason: str) -> list[Unsupported]:
    """A refusal if it names any, for a back end that cannot choose among GPUs."""
    named = dict.fromkeys(one.gpu_types for one in environments(task) if one.gpu_types)
    return [Unsupported(f"gpu_types = {[*some]}", f"{reason}; {ANY_GPU_FIX}") for some in named]


def without_gpus(task: Task) -> Task:
    others = tuple(one for one in task.requirements if one.feature is not Feature.GPU)
    plain = (replace(environment, gpus=0, gpu_types=()) for environment in environments(task))
    return replace(with_environments(task, plain), requirements=others)


def uses_network(task: Task) -> bool:
    return not all(policy.is_off for policy in task.networks)


def allowlists(task: Task, backend: str) -> list[Unsupported]:
    """A refusal if it has any, for a back end whose network is only on or off."""
    has_any = any(policy.mode == "allowlist" for policy in task.networks)
    return [Unsupported("its allow-list", f"{backend} cannot filter by host")] if has_any else []


def other_users(task: Task) -> list[str]:
    """Those that it names, apart from root."""
    named = {phase.user for step in task.steps for phase in (step.agent, step.verifier)}
    named |= {environment.user for environment in containers(task)}
    return sorted(user for user in named if user and not set(user.split(":")) <= {"root", "0"})


def foreign_platforms(task: Task) -> list[Unsupported]:
    """A refusal for each platform that the task names and this machine is not."""
    machine = platform.machine()
    ours = {f"linux/{machine}", f"linux/{_ARCHITECTURES.get(machine)}"}
    named = {environment.platform for environment in containers(task) if environment.platform}
    reason = f"this machine is {machine}, and emulation needs `--env docker`"
    return [
        Unsupported(f"platform {name}", reason)
        for name in sorted(named)
        if "/".join(name.split("/")[:2]) not in ours
    ]
