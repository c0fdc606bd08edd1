"""This ends the foreground work in terminals that an agent's set-up opened, as Terminus 2's does.

Their shells stay, so that the servers which they started keep their terminal.
"""

from collections.abc import Sequence

from terminalbench.core.errors import Fault, Party
from terminalbench.sandbox.commands import NOT_STOPPED, run
from terminalbench.sandbox.protocol import Command, Sandbox

_SECONDS = 20
_SCAN = """
declare -A parent group session terminal foreground controls_jobs
exec 2>&-
for path in /proc/[0-9]*/stat; do
    stat=
    read -rd '' stat <"$path"
    pid=${path//[^0-9]/} fields=(${stat##*) })
    ((fields[4])) || continue
    parent[$pid]=${fields[1]} group[$pid]=${fields[2]} session[$pid]=${fields[3]}
    terminal[$pid]=${fields[4]} foreground[$pid]=${fields[5]}
    [[ $stat == *'sh) '* ]] && controls_jobs[$pid]=$(((fields[30] | fields[31]) >> 21 & 1))
done
"""
# A terminal that only relays another, as asciinema's does, is left out.
_LIST = """
declare -A relays
for pid in "${!parent[@]}"; do
    ((pid == session[$pid])) && relays[${session[${parent[$pid]}]:-0}]=1
done
for pid in "${!parent[@]}"; do
    ((pid == session[$pid] && ! relays[$pid])) && echo "$pid"
done
exit 0
"""
# Like Ctrl-C, this drops the rest of the line and what was typed ahead, but no job can ignore it.
# A terminal's shell is its leader, or the child of an `sh -c` that leads it.
_STOP = """
for leader; do
    for shell in "${!parent[@]}"; do
        ((shell == leader || (parent[$shell] == leader && ! controls_jobs[$leader]))) || continue
        ((controls_jobs[$shell] && (front = foreground[$shell]) > 1)) || continue
        device=/dev/pts/$((terminal[$shell] - 136 * 256))
        while read -rs -t 0.02 -N 1024 _; do :; done <"$device"
        kill -INT "$shell"
        ((front == shell)) || kill -KILL -- "-$front"
    done
done
exit 0
"""


async def open_terminals(sandbox: Sandbox) -> set[str]:
    """List the sandbox's open terminals, each by the id of the process that leads it."""
    result = await run(sandbox, _script(sandbox, _LIST), timeout=_SECONDS, limit=2**16)
    return {word for word in result.output.split() if word.isdigit()}


async def stop_foreground(sandbox: Sandbox, leaders: Sequence[str]) -> None:
    command = _script(sandbox, _STOP, *leaders)
    if (await run(sandbox, command, timeout=_SECONDS, limit=2**16)).exit_code:
        raise Fault(Party.AGENT, NOT_STOPPED)


def _script(sandbox: Sandbox, text: str, *args: str) -> Command:
    argv = sandbox.facts.tools.program("bash", "-pc", _SCAN + text, "terminals", *args)
    return Command(argv, "/", "0:0")
