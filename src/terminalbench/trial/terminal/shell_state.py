"""This reads the state of a terminal's shell, and gives it to another. See `scripts/state.sh`."""

import asyncio
import posixpath
import re
import shlex
from dataclasses import dataclass

from terminalbench.sandbox.protocol import Sandbox
from terminalbench.tasks.tree import Entry, Tree
from terminalbench.trial.terminal.terminal import Contents, Terminal

# The shell runs what is bound to a key with no trace in its history or in `$?`.
_SAVE, _RUN = "\x1b[7770~", "\x1b[7771~"
_THEN_SAVE, _THEN_REPORT = "__tbench_next=$__tbench_save\n", "__tbench_next=__tbench_saved\n"
_END = "# end\n"
_LAST_ARGUMENT = re.compile(r"^__tbench_last=.*\n", re.MULTILINE)
_TIMEOUT = 10
_MAX_STATE = 8 * 2**20
_ENTER_AGAIN = """__tbench_old=${OLDPWD-}; builtin cd -- "$PWD"
if [[ $__tbench_old ]]; then OLDPWD=$__tbench_old; else builtin unset OLDPWD; export OLDPWD; fi
"""


@dataclass(frozen=True)
class ShellState:
    """This is a shell that waits at its prompt, and what its terminal shows."""

    script: str
    """It restores the folder, variables, functions, aliases, options, traps and umask."""
    last_argument: str
    """This command gives `$_` its value. A replay need not arrive at that itself."""
    history: bytes
    status: int
    contents: Contents
    prompt: str
    """The part of the cursor's line that the shell draws."""
    scratch: str
    """Where there is no isolation, the sandbox's own paths begin with this."""

    @property
    def unrestorable(self) -> list[str]:
        lines = self.script.partition("builtin cd")[0].splitlines()
        return [line.removeprefix("#! ") for line in lines]


async def save(terminal: Terminal, sandbox: Sandbox) -> ShellState | None:
    """None unless the shell is at its prompt, and answers."""
    if not terminal.can_save_state or not (before := await terminal.contents()):
        return None
    if not await terminal.send_unrecorded(_SAVE, _TIMEOUT):
        await terminal.send_unrecorded("\x15", 0)  # Whatever the key left on the line goes.
        return None
    (script, last), history, after = await asyncio.gather(
        _saved_script(terminal, sandbox),
        sandbox.download(f"{terminal.scratch}.history", _MAX_STATE),
        terminal.contents(),
    )
    if not (script and after):
        return None
    lines = (history and history.whole_file()) or b""
    scratch = sandbox.facts.tools.scratch
    state = ShellState(
        script, last, lines, terminal.last_status, before, after.cursor_line, scratch
    )
    if after != before:  # The shell has drawn its prompt over a line that did not end.
        await repaint(terminal, sandbox, state)
    return state


async def repaint(terminal: Terminal, sandbox: Sandbox, state: ShellState) -> None:
    await _run(terminal, sandbox, _painting(state))


async def enter_folder_again(terminal: Terminal, sandbox: Sandbox, state: ShellState) -> bool:
    """For a shell whose sandbox has been given another root file system."""
    return await _run(terminal, sandbox, _ENTER_AGAIN + _painting(state))


async def restore(terminal: Terminal, sandbox: Sandbox, state: ShellState) -> str | None:
    """Give a new shell that state, and say what differs if it then has another."""
    script = state.script.replace(state.scratch, sandbox.facts.tools.scratch)
    whole = (
        '__tbench_only_define=1 . "$__tbench_script"\n'
        'builtin history -c; HISTTIMEFORMAT= builtin history -r "$__tbench_scratch.earlier"\n'
        f"{script}builtin return {state.status}\n"
    )
    first = _painting(state) + _THEN_SAVE
    await _upload(terminal, sandbox, restore=whole, earlier=state.history, first=first)
    for keys in ('. "$__tbench_scratch.restore" 2>/dev/null && :\n', _RUN):
        if not await terminal.send_unrecorded(keys, _TIMEOUT):
            return "the new shell does not answer"
    found, _ = await _saved_script(terminal, sandbox)
    differing = sorted({*script.splitlines()} ^ {*found.splitlines()})
    return f"the shell differs in `{differing[0][:200]}`" if differing else None


async def _run(terminal: Terminal, sandbox: Sandbox, script: str) -> bool:
    await _upload(terminal, sandbox, first=script + _THEN_REPORT)
    return await terminal.send_unrecorded(_RUN, _TIMEOUT)


async def _saved_script(terminal: Terminal, sandbox: Sandbox) -> tuple[str, str]:
    """The script, which is empty if it is not whole, and apart from it the line that sets `$_`."""
    found = await sandbox.download(f"{terminal.scratch}.state", _MAX_STATE)
    script = ((found and found.whole_file()) or b"").decode(errors="surrogateescape")
    if not (script.endswith(_END) and (last := _LAST_ARGUMENT.search(script))):
        return "", ""
    return script[: last.start()] + script[last.end() :], last[0]


async def _upload(terminal: Terminal, sandbox: Sandbox, **files: str | bytes) -> None:
    folder, name = posixpath.split(terminal.scratch)
    entries = (
        Entry(f"{name}.{end}", t.encode(errors="surrogateescape") if isinstance(t, str) else t)
        for end, t in files.items()
    )
    await sandbox.upload(Tree(tuple(entries)), folder)


def _painting(state: ShellState) -> str:
    """A command that draws the terminal's contents, but for the prompt, and sets `$_`."""
    contents = state.contents
    lines, unended = "\n".join(contents.lines), contents.cursor_line.removesuffix(state.prompt)
    drawn = f"\x1b[H\x1b[2J\x1b[3J{lines}\x1b[{contents.row + 1}H\x1b[K{unended}"
    return f"builtin printf %s {shlex.quote(drawn)} >/dev/tty\n{state.last_argument}"
