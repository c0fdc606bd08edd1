"""Writing small tasks, and running one attempt at them."""

from itertools import count

from support.images import BASE
from terminalbench.agents.protocol import attempt
from terminalbench.sandbox.protocol import Command
from terminalbench.tasks.load import load_task
from terminalbench.tasks.task import Keys, ShellLine
from terminalbench.trial.outcome import StopReason
from terminalbench.trial.settings import TrialSettings
from terminalbench.trial.trial import AgentInfo, Trial

SOLVE = "echo 42 > answer"
_numbers = count()


def reward_if(condition):
    return f"if {{ {condition}; }} >&2; then echo 1; else echo 0; fi > /logs/verifier/reward.txt\n"


ANSWERED = reward_if('[ "$(cat answer)" = 42 ]')


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def harbor_task(
    folder,
    *,
    test=ANSWERED,
    solve=SOLVE,
    image=BASE,
    dockerfile=None,
    environment='network_mode = "no-network"\nworkdir = "/app"',
    root="",
    tables="",
    instruction="Write 42 to the file answer.",
    files=None,
):
    """`root` is TOML for the top of task.toml, and `tables` for its end."""
    source = "" if dockerfile else f'docker_image = "{image}"'
    everything = {
        "task.toml": f"{root}\n[environment]\n{source}\n{environment}\n{tables}\n",
        "instruction.md": instruction,
        "tests/test.sh": f"#!/bin/bash\n{test}\n",
        "solution/solve.sh": f"#!/bin/bash\n{solve}\n",
    }
    if dockerfile:
        everything["environment/Dockerfile"] = f"FROM {image}\n{dockerfile}\n"
    return write_files(folder, everything | (files or {}))


class Typist:
    """An agent that types what it was given. A string is a command line that it waits for."""

    name, version = "typist", "1"

    def __init__(self, *items):
        self.items = [ShellLine(item, 60) if isinstance(item, str) else item for item in items]
        self.seen = []

    async def run(self, trial):
        for item in self.items:
            self.seen.append(await trial.step([item]))
            if self.seen[-1].shell_exited:
                return StopReason.SHELL_EXITED
        return StopReason.COMPLETED

    @property
    def text(self):
        return "\n".join(seen.new_output or seen.screen for seen in self.seen)


class Script:
    """An agent that runs one shell script, as the harness `command` does."""

    name, version = "script", "1"

    def __init__(self, script):
        self.script = script

    async def run(self, trial):
        self.result = await trial.run(Command(("bash", "-c", self.script)), spare_servers=True)
        return StopReason.COMPLETED


def put(path, text, mode=644):
    """Shell lines that write a file."""
    opening = f"mkdir -p $(dirname {path}); rm -f {path}; cat > {path} <<'END_OF_FILE'"
    return f"{opening}\n{text}\nEND_OF_FILE\nchmod {mode} {path}\n"


OVERRUN = Keys("sleep 100\n", pause=100)


def new_trial(backend, folder, environ=None, **settings):
    task = load_task(folder, environ=environ or {})
    directory = folder.with_name(f"{folder.name}-trial-{next(_numbers)}")
    return Trial(task, backend, directory, AgentInfo("test", "1"), TrialSettings(**settings))


async def attempt_task(backend, folder, agent, environ=None, **settings):
    return await attempt(agent, new_trial(backend, folder, environ, **settings))
