"""This finds what runs in a sandbox, apart from our own processes."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from terminalbench.sandbox.commands import run
from terminalbench.sandbox.protocol import MAX_COMMAND_LINE, Command, Sandbox, Tools

SUBSHELL = "bash (a subshell)"
"""This stands for a job that an agent's command left, and that has our shell's command line."""

_TIMEOUT = 60
_MAX_OUTPUT = 2**22
_EPHEMERAL_PORTS = range(32768, 61000)


class RunningProcess(NamedTuple):
    """This is a process of the task or of the agent."""

    pid: int
    command_line: str
    serves: bool
    """It, or another of its process group, listens on a socket."""


@dataclass(frozen=True)
class Census:
    """These are the processes, and the ports that they chose to listen on."""

    processes: tuple[RunningProcess, ...]
    ports: frozenset[str]


def not_ours(command_lines: Iterable[str], tools: Tools, *, has_shell: bool) -> list[str]:
    """Each that is left of them without our scripts and the terminal, once.

    `has_shell` says whether the terminal's shell is among them.
    """
    counts = Counter(command_lines)
    theirs = (line for line, n in counts.items() if n > _our_count(line, tools, n, has_shell))
    return [SUBSHELL if _is_evaluating(line, tools) else line for line in theirs]


async def take_census(sandbox: Sandbox, *, has_shell: bool) -> Census:
    """See `scripts/census.sh`."""
    tools = sandbox.facts.tools
    command = Command(tools.script("census"), cwd="/", user="0:0")
    result = await run(sandbox, command, timeout=_TIMEOUT, limit=_MAX_OUTPUT)
    ports, listening, holders, found = set(), set(), [], []
    for line in result.output.split("\n"):
        with suppress(ValueError, IndexError):
            match line.split(" ", 3):
                case ["listens", table, port, inode]:
                    listening.add(f"socket:[{inode}]")
                    if int(port) and int(port) not in _EPHEMERAL_PORTS:
                        ports.add(f"{table[:3]} port {int(port)}")
                case ["socket", folder, socket]:
                    holders.append((int(folder.split("/")[2]), socket))
                case ["process", number, group, words]:
                    found.append((int(number), group, words[:MAX_COMMAND_LINE]))
    listeners = {pid for pid, socket in holders if socket in listening}
    serving = {group for pid, group, _ in found if pid in listeners}
    processes, seen = [], Counter[str]()
    for pid, group, words in sorted(found):
        seen[words] += 1
        if seen[words] > _our_count(words, tools, seen[words], has_shell):
            processes.append(RunningProcess(pid, words, group in serving))
    return Census(tuple(processes), frozenset(ports))


def _our_count(command_line: str, tools: Tools, count: int, has_shell: bool) -> int:
    if command_line.endswith(f"{tools.file('profile')} -i"):
        return int(has_shell)  # The others are that shell's background jobs.
    is_program_agent = command_line.startswith(" ".join(tools.program("bash", "-c", "")))
    if is_program_agent or _is_evaluating(command_line, tools):
        return 0
    if command_line.startswith(("tmux:", *tools.loader[:1])):
        return count
    ours = (tools.file("init").rpartition("/")[0], tools.program("cat")[-1])
    return count if any(mark in command_line for mark in ours) else 0


def _is_evaluating(command_line: str, tools: Tools) -> bool:
    """That script is ours, but what it runs is the agent's."""
    return command_line == " ".join(tools.script("evaluate"))
