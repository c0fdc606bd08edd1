"""A check probes a task with these agents, which solve nothing, and these variants of it."""

import posixpath
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from terminalbench.sandbox.commands import run
from terminalbench.sandbox.protocol import Command, Sandbox
from terminalbench.tasks.documents import as_saved_on_unix
from terminalbench.tasks.network import NO_NETWORK
from terminalbench.tasks.task import REWARD_DIR, TESTS_DIR, Task, Verifier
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
# Other files there are often the task's inputs, which the image is right to hold too.
_SECRET = re.compile(r"(?i)tests?[_.-]|[_.-](?:test|spec)\.|solve|solution|expected|answer|golden")
_SMALLEST, _LARGEST = 16, 16 * 2**20
_MAX_SIZES, _MAX_CANDIDATES = 500, 2000
_SEARCH_TIMEOUT = 300


@dataclass
class Inspector:
    """This agent looks for copies of what it must not see. To the tests it has done nothing."""

    leaks: list[str] = field(default_factory=list)
    name, version = "inspector", "1"

    async def set_up(self, trial: Trial) -> None:
        self.leaks = await _find_leaks(trial.sandbox, trial.task)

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


async def _find_leaks(sandbox: Sandbox, task: Task) -> list[str]:
    """Describe each leak. Line ends and the space around a file's text make no difference."""
    secrets = {_plain(content): (name, content) for name, content in _secrets(task)}
    sizes = {
        len(form)
        for plain, (_, content) in secrets.items()
        for form in (content, plain, plain + b"\n", (plain + b"\n").replace(b"\n", b"\r\n"))
    }
    if not sizes:
        return []
    tests = [word for size in sorted(sizes)[:_MAX_SIZES] for word in ("-o", "-size", f"{size}c")]
    places = ("/", TESTS_DIR, *task.environment.scratch)
    argv = sandbox.facts.tools.program(
        *("find", *places, "-xdev", "-type", "f", "(", *tests[1:], ")", "-printf", r"\0%p\0")
    )
    listing = await run(sandbox, Command(argv, "/", "0:0"), timeout=_SEARCH_TIMEOUT)
    candidates = dict.fromkeys(path for path in listing.output.split("\0") if path.startswith("/"))
    leaks = []
    # In a large image many files have the same size, and the likely ones are not deep.
    for path in sorted(candidates, key=lambda path: path.count("/"))[:_MAX_CANDIDATES]:
        found = await sandbox.download(path, 2 * _LARGEST)
        if secret := secrets.get(_plain((found and found.whole_file()) or b"")):
            leaks.append(f"The agent's sandbox has {secret[0]}, as {path}.")
    return leaks


def _secrets(task: Task) -> Iterator[tuple[str, bytes]]:
    for step in task.steps:
        trees = {"the tests'": step.verifier.files}
        trees |= {"the solution's": step.solution.files} if step.solution else {}
        for whose, tree in trees.items():
            for entry in tree.entries:
                content = entry.content
                if not _SECRET.search(posixpath.basename(entry.path)):
                    continue
                if isinstance(content, Path) and content.stat().st_size <= _LARGEST:
                    content = content.read_bytes()
                if isinstance(content, bytes) and len(_plain(content)) >= _SMALLEST:
                    yield f"{whose} {entry.path}", content


def _plain(content: bytes) -> bytes:
    return as_saved_on_unix(content).strip()
