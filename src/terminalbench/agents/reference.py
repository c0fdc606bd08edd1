"""These two agents need no model, and show whether a task is sound."""

import logging
import shlex

from terminalbench import __version__
from terminalbench.core.errors import Fault, Party
from terminalbench.sandbox.protocol import Command
from terminalbench.tasks.task import Keys, Solution
from terminalbench.trial.grading.controls import solution_argv
from terminalbench.trial.outcome import StopReason
from terminalbench.trial.readiness import require_variables
from terminalbench.trial.trajectory import bash_command
from terminalbench.trial.trial import Trial

log = logging.getLogger(__name__)

_MAX_SHOWN = 100_000
_AS_IT_STANDS = "A TaskSpec has no solution, so the oracle leaves it as it stands."


class Nop:
    """This agent does nothing, and so should fail."""

    name = "nop"
    version = __version__

    async def run(self, trial: Trial) -> StopReason:
        trial.trajectory.add_user(trial.instruction)
        return StopReason.COMPLETED


class Oracle:
    """This agent runs the task's own solution, and so should pass."""

    name = "oracle"
    version = __version__

    async def run(self, trial: Trial) -> StopReason:
        trial.trajectory.add_user(trial.instruction)
        solution, trial.is_reference = trial.current.solution, True
        if solution is None:
            # A TaskSpec never has one, and to run it with no agent is to ask for its command.
            if trial.current.verifier.grader != "exit-code":
                whose = f"Its step {trial.current.name}" if trial.current.name else "The task"
                advice = "Add one, or name another agent."
                raise Fault(Party.TASK, f"{whose} has no solution for the oracle to run. {advice}")
            log.warning("%s: %s", trial.task.id, _AS_IT_STANDS)
            trial.trajectory.add_system(_AS_IT_STANDS)
            return StopReason.COMPLETED
        require_variables("The solution", solution.missing_variables)
        if solution.files:
            await trial.sandbox.upload(solution.files, solution.directory)
        if solution.argv:
            await _execute(trial, solution)
        for item in solution.typed:
            pause = item.pause if isinstance(item, Keys) else 0
            trial.trajectory.add_agent("", [bash_command(item.text, pause)])
            observation = await trial.step([item])
            trial.trajectory.observe((observation.new_output or observation.screen)[-_MAX_SHOWN:])
            if observation.shell_exited:
                return StopReason.SHELL_EXITED
        return StopReason.COMPLETED


async def _execute(trial: Trial, solution: Solution) -> None:
    trial.trajectory.add_agent("", [bash_command(shlex.join(solution.argv) + "\n")])
    result = await trial.run(Command(solution_argv(trial.sandbox, solution), env=solution.env))
    ending = f"\n[exit code {result.exit_code}]" if result.exit_code else ""
    trial.trajectory.observe(result.output[-_MAX_SHOWN:] + ending)
