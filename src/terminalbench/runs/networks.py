"""The options that open more hosts to tasks."""

from dataclasses import replace

from terminalbench.runs.options import Options
from terminalbench.tasks.load import TaskSet
from terminalbench.tasks.task import Step, Task

HOST_OPTIONS = ("allow_host", "allow_environment_host", "allow_agent_host", "allow_verifier_host")


def with_opened_hosts(tasks: TaskSet, options: Options) -> TaskSet:
    if not any(getattr(options, name) for name in HOST_OPTIONS):
        return tasks
    return replace(tasks, tasks=tuple(_opened(task, options) for task in tasks.tasks))


def _opened(task: Task, options: Options) -> Task:
    """As in Harbor, the environment's hosts hold in each phase that has no policy of its own."""
    everywhere = options.allow_host
    baseline = task.environment.network.opening([*everywhere, *options.allow_environment_host])
    for_tests = [*everywhere, *options.allow_verifier_host]

    def opened(step: Step) -> Step:
        agent, verifier, apart = step.agent, step.verifier, step.verifier.environment
        if apart:
            usual = baseline if apart == task.environment else apart.network
            apart = replace(apart, network=usual.opening(for_tests))
        tests = (verifier.network or (apart.network if apart else baseline)).opening(for_tests)
        work = (agent.network or baseline).opening([*everywhere, *options.allow_agent_host])
        return replace(
            step,
            agent=replace(agent, network=work),
            verifier=replace(verifier, network=tests, environment=apart),
        )

    environment = replace(task.environment, network=baseline)
    return replace(task, environment=environment, steps=tuple(map(opened, task.steps)))
