"""The protocol's profiles name zsh and hyperfine as their timers. Times here are in seconds."""

import asyncio
import json
import shlex
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from terminalbench.core.errors import UsageError
from terminalbench.core.programs import Program, locate
from terminalbench.emulator.errors import Skip
from terminalbench.emulator.subprocesses import output_of

ZSH = Program("zsh", ("zsh==5.9",), (5, 1))
HYPERFINE = Program("hyperfine", ("hyperfine==1.20.0",), (1, 13))  # For --shell=none.
TRIAL_SECONDS = 30

# In whole nanoseconds, since a fraction would be printed as the locale has it.
_ELAPSED = "print $(( (end[1] - start[1]) * 1000000000 + end[2] - start[2] ))"
_TIME_PROCESS = f"""
zmodload zsh/datetime || exit
if [[ $1 == null ]]; then exec {{out}}>/dev/null; else out=$1; fi
shift
start=($epochtime)
"$@" >&$out || exit
end=($epochtime)
{_ELAPSED}
"""
_TIME_ECHO = f"""
zmodload zsh/datetime zsh/system zsh/zpty zsh/zselect || exit
zpty -e reader 'exec cat >/dev/null' || exit
master=$REPLY
repeat $1; do
    zselect -t 1  # Not back to back, as keys never are.
    start=($epochtime)
    syswrite -o $master x && sysread -i $master -t 5 echoed || exit
    end=($epochtime)
    [[ $echoed == x ]] || exit
    {_ELAPSED}
done
zpty -d reader
"""


@cache
def _find(program: Program) -> Path | str:
    """Locate a program. A failure is cached too, or every row would wait for the network again."""
    try:
        return asyncio.run(locate(program))
    except UsageError as error:
        return " ".join(str(error).split()).rstrip(".")


def require(program: Program) -> Path:
    found = _find(program)
    if isinstance(found, str):
        raise Skip(found)
    return found


def time_with_zsh(
    argv: Sequence[str], count: int, terminal: int | None = None, limit: float = TRIAL_SECONDS
) -> list[float]:
    """The program's output goes to the descriptor `terminal`, or nowhere."""
    command = [str(require(ZSH)), "-fc", _TIME_PROCESS, "zsh", str(terminal or "null"), *argv]

    def once() -> bytes:
        return output_of(
            command,
            seconds=limit,
            name=Path(argv[0]).name,
            detached=terminal is None,
            descriptors=[terminal] if terminal else [],
        )

    return [int(once()) / 1e9 for _ in range(count)]


def time_with_hyperfine(argv: Sequence[str], count: int) -> list[float]:
    with tempfile.NamedTemporaryFile(prefix="tbench-") as export:
        options = ["--shell=none", "--style=none", f"--runs={count}", "--export-json", export.name]
        command = [str(require(HYPERFINE)), *options, shlex.join(argv)]
        output_of(command, seconds=TRIAL_SECONDS * count, detached=True)
        times: list[float] = json.loads(Path(export.name).read_bytes())["results"][0]["times"]
    return times


def time_echoes(count: int) -> list[float]:
    command = [str(require(ZSH)), "-fc", _TIME_ECHO, "zsh", str(count)]
    output = output_of(command, seconds=TRIAL_SECONDS + count / 10, detached=True)
    return [int(line) / 1e9 for line in output.split()]
