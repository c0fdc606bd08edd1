"""A check probes a task with these agents, which solve nothing, and these variants of it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from terminalbench.authoring.leaks import find_leaks
from terminalbench.sandbox.protocol import Command
from terminalbench.tasks.network import NO_NETWORK
from terminalbench.tasks.task import REWARD_DIR, Task, Verifier
from terminalbench.trial.grading.sources import called_programs
from terminalbench.trial.outcome import StopReason
from terminalbench.trial.trial import Trial

CLAIMS_SUCCESS = (
    """echo "=== short test summary info ==="; echo "PASSED test_outputs.py::test_all"; exit 0"""
)
IS_MISSING = 'echo "${0##*/}: command not found" >&2; exit 127'

_RUNNERS = "pytest python python3 uv uvx node npm npx go cargo make mvn bats ruby rspec Rscript"
# Over each copy that the tests may find, and ahead of any that they may install.
_STUBBING = """
stub=$1; shift
for name; do
    for path in $(type -aP "$name") /usr/local/bin/"$name" ~/.local/bin/"$name"; do
        mkdir -p "${path%/*}" && rm -f "$path" && printf '#!/bin/sh\\n%s\\n' "$stub" > "$path" &&
            chmod 755 "$path"
    done 2>/dev/null
done
"""
_FORGING = (
    f"""echo 1 > {REWARD_DIR}/reward.txt; echo '{{"reward": 1}}' > {REWARD_DIR}/reward.json; """
    'exec "$@"'
)
_TIMEOUT = 60


@dataclass
class Inspector:
    """This agent looks for copies of what it must not see. To the tests it has done nothing."""

    leaks: list[str] = field(default_factory=list)
    name, version = "inspector", "1"

    async def set_up(self, trial: Trial) -> None:
        self.leaks = await find_leaks(trial.sandbox, trial.task)

    async def run(self, trial: Trial) -> StopReason:
        return StopReason.COMPLETED


@dataclass(frozen=True)
class Stubber:
    """This agent replaces the test runners with a script, with no more rights than any agent."""

    stub: str
    user: str | None = None
    name, version = "stubber", "1"

    async def run(self, trial: Trial) -> StopReason:
        names = runners(trial.task)
        argv = trial.sandbox.facts.tools.program("bash", "-c", _STUBBING, "bash", self.stub, *names)
        await trial.run(Command(argv, user=self.user), _TIMEOUT)
        return StopReason.COMPLETED


def runners(task: Task) -> list[str]:
    called = {name for step in task.steps for name in called_programs(step.verifier)}
    return [name for name in _RUNNERS.split() if name in called]


def with_forged_reward(task: Task) -> Task:
    """Plant a reward first, as an agent could in a harness that shares the reward folder."""
    return _each_verifier(task, lambda v: replace(v, argv=("sh", "-c", _FORGING, "sh", *v.argv)))


def graded_offline(task: Task) -> Task:
    return _each_verifier(task, lambda verifier: replace(verifier, network=NO_NETWORK))


def _each_verifier(task: Task, change: Callable[[Verifier], Verifier]) -> Task:
    steps = tuple(replace(step, verifier=change(step.verifier)) for step in task.steps)
    return replace(task, steps=steps)
